"""Models of `transformers` that are not edited give the same log-probs however they are run."""

import contextlib

import pytest
import torch
from language_models import pretrained, transformers
from support import assert_same_bits, name_of, threads

import torch_reduce_ops as redux

SIZES = {"vocab_size": 517, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {**SIZES, "num_key_value_heads": 2, "intermediate_size": 200, "head_dim": 24}
CONFIGS = {
    "llama": DECODERS,
    "qwen3": DECODERS,
    "mistral": {**DECODERS, "sliding_window": 23},  # Every way of running goes past the window.
    "gpt2": {**SIZES, "bos_token_id": 1, "eos_token_id": 2},
    "qwen3_moe": {**DECODERS, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
}
PROMPT, NEW = 61, 6


def small(name, device, dtype):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def log_probs(logits):
    return logits.float().log_softmax(-1)


def padded(tokens, left, right):
    """A batch of three, whose second row holds the tokens."""
    batch = torch.randint(3, 500, (3, left + tokens.shape[1] + right), device=tokens.device)
    mask, own = torch.ones_like(batch), slice(left, left + tokens.shape[1])
    mask[1], mask[1, own], batch[1, own] = 0, 1, tokens[0]
    return {"input_ids": batch, "attention_mask": mask}, own


def generated(model, **inputs):
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    actual = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return actual.sequences, log_probs(torch.stack(actual.logits, 1))


def check_every_way(model):
    prompt = torch.randint(3, 500, (1, PROMPT), device=model.device)
    tokens, decoded = generated(model, input_ids=prompt)
    expected = log_probs(model(tokens, labels=tokens).logits)
    assert expected.requires_grad
    assert_same_bits(decoded, expected[:, PROMPT - 1 : -1], "decoded")
    with torch.inference_mode():
        assert_same_bits(generated(model, **padded(prompt, 9, 0)[0])[1][1], decoded[0], "decoded in a batch")
        for left, right in ((0, 0), (13, 0), (0, 7)):
            inputs, own = padded(tokens, left, right)
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            actual = log_probs(model(**inputs, position_ids=positions).logits)
            assert_same_bits(actual[1, own], expected[0], f"padded by {left} and {right}")
        cache, chunks = transformers.DynamicCache(config=model.config), []
        for chunk in tokens.split([17, 48, 2], 1):
            chunks.append(log_probs(model(chunk, past_key_values=cache, use_cache=True).logits))
        assert_same_bits(torch.cat(chunks, 1), expected, "in chunks")
    return expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("name", CONFIGS)
def test_random_weights(device, name, dtype):
    model, actual = small(name, device, dtype), []
    with redux.invariant(strict=True):
        for count in (1, 2) if device == "cpu" else (1,):
            torch.manual_seed(1)
            with threads(count):
                actual.append(check_every_way(model))
    assert_same_bits(actual[0], actual[-1])


@pytest.mark.slow
def test_smollm2():
    model = pretrained(
        transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16
    )
    with redux.invariant(strict=True):
        check_every_way(model)


def test_minilm_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        pretrained(loader, name) for loader in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    sentences = ["Short.", "The same bits however it is run. " * 12, "A sentence of middling length, padded."]

    def embedded(batch):
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))

    with torch.no_grad(), redux.invariant(strict=True):
        assert_same_bits(embedded(sentences), torch.cat([embedded([sentence]) for sentence in sentences]))


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_compiled_llama(device, mode, fresh_compiler):
    if mode != "default" and device == "cpu":
        pytest.skip("it is for CUDA graphs")
    model = small("llama", device, torch.bfloat16)
    compiled, tokens = (
        torch.compile(model, dynamic=True, mode=mode),
        torch.randint(3, 500, (1, 70), device=device),
    )
    with torch.no_grad(), redux.invariant(strict=True):
        expected = model(tokens).logits[0]
        for left, right in ((0, 0), (13, 0), (0, 7)):
            inputs, own = padded(tokens, left, right)
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            actual = compiled(**inputs, position_ids=positions, use_cache=False).logits[1, own].clone()
            equals_eager = device == "cpu" and torch.__version__ >= (2, 14)
            expected = expected if equals_eager or left + right else actual
            assert_same_bits(actual, expected, f"padded by {left} and {right}")


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_two_training_runs_end_alike(device, name):
    def trained(count):
        torch.manual_seed(0)
        model = small(name, device, torch.float32).train()
        optimizer = torch.optim.AdamW(model.parameters())
        with threads(count):
            for tokens in torch.randint(500, (20 if device == "cuda" else 3, 4, 50), device=device):
                model(tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    with redux.invariant(strict=True):
        assert_same_bits(trained(1), trained(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@torch.no_grad()
def test_the_error_is_near_that_of_plain_torch(device, dtype):
    model, tokens = small("llama", device, dtype), torch.randint(500, (4, 200), device=device)
    actual = []
    for switch in (redux.invariant, contextlib.nullcontext):
        with switch():
            actual.append(model(tokens).logits)
    our_error, torch_error = ((logits - model.double()(tokens).logits).norm() for logits in actual)
    assert our_error <= 1.5 * torch_error
