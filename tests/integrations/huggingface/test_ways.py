"""Under `invariant`, an unedited model gives the same logits however it is run, and the right ones."""

import contextlib
import copy

import pytest
import torch
from language_models import (
    LENGTH,
    WINDOW,
    draw_tokens,
    generate_batch,
    packed_row,
    padded_batch,
    positions_of,
    tiny,
    transformers,
)
from support import assert_all_same_bits, assert_same_bits, peak_bytes

import torch_reduce_ops as redux
from benchmarks import census
from torch_reduce_ops._core.torch_private.eager import watching_calls
from torch_reduce_ops.huggingface import verify

FLAGSHIPS = "llama qwen3_moe gemma2 gemma3 gemma4_text gemma4_unified_text mistral gpt_oss deepseek_v3"
IS_5_17 = transformers.__version__.startswith("5.17.")
# `transformers` cannot page layers that share their keys, nor in 5.17 heads that differ in size.
WITHOUT_PAGES = ["gemma4_unified_text", *["gemma4_text", "deepseek_v3"] * IS_5_17]


@pytest.mark.parametrize("name", FLAGSHIPS.split())
def test_every_way_holds(device, name):
    with redux.invariant(strict=True):
        report = verify(tiny(name, device))
    assert set(report.unsupported) <= ({"generate_batch"} if name in WITHOUT_PAGES else set()), report
    assert len(report.mismatches) >= 10 and not any(report.mismatches.values()), report


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        *(
            (name, census.HOLDS)
            for name in (
                "gemma2",
                "gpt_oss",
                "granite_swa",
                "gpt2",
                "opt",
                "bart",
                "llama4_text",
                "bloom",
                "mamba",
            )
        ),
        ("deepseek_v32", census.HOLDS),
        *((name, census.WARNS) for name in ("mpt", "doge", "moshi", "rwkv")),
    ],
)
def test_the_census(name, verdict):
    outcome = census.examine(name, "cpu", torch.float32, "eager" if name == "gemma2" else None)
    assert outcome.verdict == verdict, outcome


@pytest.mark.parametrize("implementation", ["eager", "flex_attention", "flash_attention_2"])
@torch.no_grad()
def test_each_implementation_has_the_same_bits(device, implementation):
    """Gemma 2 has a window and a soft cap, which all three apply."""
    model = tiny("gemma2", device, implementation)
    tokens, mask = padded_batch(model)
    sequences, packed = packed_row(model)
    with redux.invariant(strict=True):
        batch = model(tokens, mask, position_ids=positions_of(mask)).logits
        row = model(**packed).logits
        model.config._attn_implementation = "eager"
        for logits, own, is_token in zip(batch, tokens, mask.bool(), strict=True):
            assert_same_bits(logits[is_token], model(own[is_token][None]).logits[0])
        assert_same_bits(row, torch.cat([model(sequence).logits for sequence in sequences], 1))


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("layout", ["alone", "packed", "with gaps"])
def test_gradients_are_those_of_float64(name, layout):
    model = tiny(name, implementation="eager")
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    sequences, inputs = packed_row(model, [LENGTH] if layout == "alone" else [40, 30])
    is_token = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
    if layout == "with gaps":
        is_token[0, 10:15] = False
        sequences = [inputs["input_ids"][is_token][None]]
        inputs |= {"attention_mask": is_token, "position_ids": positions_of(is_token)}
    model.gradient_checkpointing_enable()
    with redux.invariant(strict=True):
        model.train()(**inputs).logits[is_token].square().sum().backward()
    sum(exact(sequence).logits.square().sum() for sequence in sequences).backward()
    for (key, ours), theirs in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-4, key


@pytest.mark.parametrize("extra", ["nothing", "no cache", "a mask of ones", "offsets", "padding"])
@torch.no_grad()
def test_packed_sequences_never_see_each_other(extra):
    model = tiny("mistral")
    sequences, inputs = packed_row(model)
    ones, offsets = (
        torch.ones_like(inputs["input_ids"]),
        torch.tensor([0, 37, 38, 108, 128], dtype=torch.int32),
    )
    inputs |= {
        "no cache": {"use_cache": False},
        "a mask of ones": {"attention_mask": ones},
        "offsets": {
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": 70,
            "max_length_k": 70,
        },
        "padding": {"attention_mask": ones.index_fill(1, torch.tensor([126, 127]), 0)},
    }.get(extra, {})
    with redux.invariant(strict=True):
        alone = torch.cat([model(sequence).logits for sequence in sequences], 1)
        assert_same_bits(model(**inputs).logits[:, :126], alone[:, :126])


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_a_packed_row_needs_no_dense_mask(implementation):
    model = tiny("mistral", implementation=implementation).model
    model.layers = model.layers[:1]
    _, inputs = packed_row(model, [300] * 40)
    with redux.invariant(strict=True):
        assert peak_bytes(lambda: model(**inputs, use_cache=False), "cpu") < 12_000**2 / 2


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("budget", [4, 7, 64, 300])
def test_generate_batch_at_any_budget(device, name, budget):
    model = tiny(name, device)
    prompts = [draw_tokens(model, length).tolist() for length in (37, 1, 270)]
    prompts.append([*prompts[-1][:260], 5, 6])  # It shares a page.
    options = {"max_new_tokens": WINDOW + 2, "do_sample": False, "eos_token_id": None}
    with redux.invariant(strict=True):
        batch = generate_batch(model, prompts, WINDOW + 2, max_batch_tokens=budget)
        alone = [model.generate(torch.tensor([prompt], device=device), **options) for prompt in prompts]
    assert batch == [sequence[0, -WINDOW - 2 :].tolist() for sequence in alone]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_generate_batch_in_cuda_graphs(name):
    model = tiny(name, "cuda")
    prompts = [draw_tokens(model, length).tolist() for length in (37, 1, 270)]
    with redux.invariant(strict=True):
        assert generate_batch(model, prompts, 30, use_cuda_graph=True) == generate_batch(model, prompts, 30)


def test_generate_batch_neither_masks_nor_copies_the_cache():
    model, calls = tiny("llama"), []
    attention, forward = model.model.layers[0].self_attn, model.model.layers[0].self_attn.forward

    def watched_forward(*args, **kwargs):
        if "read_index" not in kwargs:  # Later versions first run the model to size its cache.
            return forward(*args, **kwargs)
        with watching_calls(lambda operator, inputs, results: calls.append((operator.name(), inputs))):
            return forward(*args, **kwargs)

    attention.forward = watched_forward
    with redux.invariant(strict=True):
        generate_batch(model, [draw_tokens(model, length).tolist() for length in (90, 30)])
    keys = [args[1] for name, (args, _) in calls if name == "redux::_varlen_attn"]
    assert len(keys) > 3 and all(key.dim() == 4 for key in keys[1:])  # The first step has nothing cached.
    assert not {name for name, _ in calls} & {"aten::index_select", "redux::_scaled_dot_product_attention"}


@torch.no_grad()
def test_generate_after_a_shared_prefix(device):
    """The padding outlasts the window, so a cache of the window's size would lose tokens."""
    model = tiny("gemma3_text", device)
    prefix, suffixes = draw_tokens(model, 1, 40), draw_tokens(model, 2, 35)
    mask = torch.ones(2, 75, dtype=torch.int64, device=device)
    mask[1, 40:70] = 0
    options = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with redux.invariant(strict=True):
        cache = model(prefix.expand(2, -1), use_cache=True).past_key_values
        tokens = torch.cat([prefix.expand(2, -1), suffixes], 1)
        batch = model.generate(tokens, attention_mask=mask, past_key_values=cache, **options)
        alone = model.generate(tokens[1:, mask[1] == 1], **options)
    assert_all_same_bits([step[1:] for step in batch.logits], alone.logits)


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "flash_attention_2"])
def test_a_static_cache_with_padding_anywhere(device, implementation):
    model = tiny("llama", device, implementation)
    tokens, mask = padded_batch(model)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with redux.invariant(strict=True):
        batch = model.generate(tokens[3:], attention_mask=mask[3:], cache_implementation="static", **options)
        alone = model.generate(tokens[4:, mask[4] == 1], **options)
    assert_all_same_bits([step[1:] for step in batch.logits], alone.logits)


@torch.no_grad()
def test_an_assistant_changes_nothing(device):
    model, assistant = tiny("gemma2", device, "eager"), tiny("llama", device)
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompt = draw_tokens(model, 1, LENGTH)
    with redux.invariant(strict=True):
        assisted = model.generate(prompt, assistant_model=assistant, **options)
        assert_all_same_bits(assisted.logits, model.generate(prompt, **options).logits)


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_the_ways_of_computing_experts_agree(device, autocast):
    model, results = tiny("qwen3_moe", device).float(), []
    tokens = draw_tokens(model, 1, 9)
    with redux.invariant(strict=True), torch.autocast(device, torch.bfloat16, enabled=autocast):
        for implementation in "grouped_mm", "batched_mm":
            model.set_experts_implementation(implementation)
            results.append(model(tokens).logits)
    assert_same_bits(*results)


@torch.no_grad()
def test_attention_weights_are_still_returned():
    model = tiny("gemma2", implementation="eager")
    tokens, outputs = draw_tokens(model, 2, LENGTH), []
    for switch in redux.invariant(strict=True), contextlib.nullcontext():
        with switch:
            outputs.append(model(tokens, output_attentions=True))
    torch.testing.assert_close(outputs[0].attentions, outputs[1].attentions, atol=1e-4, rtol=0)
    with redux.invariant(strict=True):
        assert_same_bits(outputs[0].logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["gpt_oss", "mistral"])
@pytest.mark.parametrize("scope", ["model", "layers"])
@torch.no_grad()
def test_compiled(name, scope, fresh_compiler):
    model = tiny(name).bfloat16()
    model.model.layers = model.model.layers[:2]
    (tokens, mask), (_, packed) = padded_batch(model), packed_row(model)
    padded = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions_of(mask)}
    compiled = copy.deepcopy(model)
    if scope == "model":
        compiled = torch.compile(compiled, fullgraph=True, backend="aot_eager")
    else:
        for layer in compiled.model.layers:
            layer.compile(backend="aot_eager")
    with redux.invariant(strict=True):
        for inputs, is_token in (padded, mask.bool()), (packed, ...):
            actual, expected = (
                each(**inputs, use_cache=False).logits[is_token] for each in (compiled, model)
            )
            assert_same_bits(actual, expected)


def test_compiled_decoding_keeps_a_window_of_tokens(fresh_compiler):
    model = tiny("mistral")
    model.model.layers = model.model.layers[:1]
    tokens, mask = (each[3:4, :40] for each in padded_batch(model))
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with redux.invariant(strict=True):
        alone = model.generate(tokens[mask == 1][None], **options)
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
        assert_all_same_bits(model.generate(tokens, attention_mask=mask, **options).logits, alone.logits)


@torch.no_grad()
def test_a_packed_encoder():
    config = transformers.BertConfig(
        hidden_size=48, num_hidden_layers=1, intermediate_size=64, vocab_size=200
    )
    model = transformers.BertModel(config).eval()
    sequences, packed = packed_row(model)
    with redux.invariant(strict=True):
        alone = torch.cat([model(sequence).last_hidden_state for sequence in sequences], 1)
        assert_same_bits(model(**packed).last_hidden_state, alone)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_repetition_penalty_spares_the_padding_token(beams):
    model = tiny("llama")
    tokens, mask = (each[:2] for each in padded_batch(model))
    options = {"max_new_tokens": 3, "repetition_penalty": 1.3, "num_beams": beams, "do_sample": False}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    with redux.invariant(strict=True):
        batch = model.generate(tokens * mask, attention_mask=mask, **options)
        alone = model.generate(tokens[1:, 9:], **options)
    assert_all_same_bits([step[beams:] for step in batch.scores], alone.scores)


@pytest.mark.gpu
def test_a_static_cache_that_generate_compiles(fresh_compiler):
    model = tiny("llama", "cuda")
    model.model.layers = model.model.layers[:1]
    tokens, mask = (each[:2] for each in padded_batch(model))
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "cache_implementation": "static",
        "eos_token_id": None,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with redux.invariant(strict=True):
        batch = model.generate(tokens, attention_mask=mask, **options)
        alone = model.generate(tokens[1:, 9:], attention_mask=mask[1:, 9:], **options)
    assert_all_same_bits([step[1:] for step in batch.logits], alone.logits)
