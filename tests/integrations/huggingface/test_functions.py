"""`log_probs`, `SeededSampler`, `verify` and the command of that name."""

import json

import pytest
import torch
from language_models import draw_tokens, padded_batch, pretrained, tiny, transformers
from support import assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops.__main__ import main
from torch_reduce_ops.huggingface import SeededSampler, log_probs, verify

WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "bart"])
def test_log_probs_ignore_padding_anywhere(device, name):
    model = tiny(name, device)
    tokens, mask = padded_batch(model)
    mask[0] = 0  # A row may be all padding, and padding may be no valid token.
    with redux.invariant(strict=True):
        batch = log_probs(model, tokens.masked_fill(mask == 0, -100), mask)
        for scores, row, is_token in zip(batch[1:], tokens[1:], mask[1:].bool(), strict=True):
            own, is_scored = row[is_token], (is_token & (is_token.cumsum(0) > 1))[1:]
            expected = model(own[None]).logits[0, :-1].float().log_softmax(-1).gather(1, own[1:, None])[:, 0]
            assert_same_bits(scores[is_scored], expected)
            assert not scores[~is_scored].any()
        batch.sum().backward()
    assert batch.dtype == torch.float32 and not batch[0].any()
    assert all(each.grad is None or each.grad.isfinite().all() for each in model.parameters())
    assert model.get_input_embeddings().weight.grad.any()


def test_log_probs_refuse_bad_shapes():
    model, tokens = tiny("llama"), torch.ones(2, 3, dtype=torch.int64)
    assert log_probs(model, tokens[:, :1]).shape == (2, 0)
    for arguments in [tokens[0]], [tokens, tokens[:1]], [tokens[:, :0]]:
        with pytest.raises(ValueError, match="must have one shape"):
            log_probs(model, *arguments)
    with pytest.raises(TypeError, match="input_ids must be a tensor"):
        log_probs(model, [[1, 2]])


def check_sampling_and_scoring(model, tokens, mask, **options):
    """Returns the new tokens, after checking them alone, and their log-probs against a trainer's."""
    seeds, length = [7, 2**64 - 1, -5][: len(tokens)], tokens.shape[1]
    options |= {"max_new_tokens": 8, "eos_token_id": None, **WITH_LOGITS}
    with redux.invariant(strict=True):
        batch = model.generate(
            tokens, attention_mask=mask, logits_processor=[SeededSampler(seeds)], **options
        )
        new = batch.sequences[:, length:]
        for row, seed in enumerate(seeds):
            prompt = tokens[row : row + 1, mask[row] == 1]
            alone = model.generate(prompt, logits_processor=[SeededSampler([seed])], **options)
            assert_same_bits(alone.sequences[0, -8:], new[row])
        sampled = torch.stack(batch.logits, 1).log_softmax(-1).gather(2, new[..., None])[..., 0]
        scored = log_probs(model, batch.sequences, torch.cat([mask, torch.ones_like(new)], 1))
    assert_same_bits(scored[:, -8:], sampled)
    return new


@pytest.mark.parametrize(
    "options", [{"do_sample": False}, {"do_sample": True, "temperature": 0.8, "top_p": 0.9}]
)
def test_a_prompt_samples_the_same_tokens_in_any_batch(device, options):
    model = tiny("mistral", device)
    check_sampling_and_scoring(model, *(each[:2] for each in padded_batch(model)), **options)


@pytest.mark.slow
def test_smollm2_samples_the_same_text_in_any_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = pretrained(transformers.AutoModelForCausalLM, name)
    tokenizer = pretrained(transformers.AutoTokenizer, name, padding_side="left")
    prompts = ["Once upon a time", "The order in which floating-point numbers are added", "Once upon a time"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    new = check_sampling_and_scoring(model, inputs.input_ids, inputs.attention_mask, do_sample=True)
    assert tokenizer.decode(new[0]) != tokenizer.decode(new[2])


def test_the_sampler_draws_after_the_temperature_and_top_k():
    model, seeds = tiny("llama"), torch.arange(40)
    options = {"do_sample": True, "temperature": 0.3, "top_k": 5, "max_new_tokens": 2, "output_scores": True}
    prompts = draw_tokens(model, 40, 3)
    output = model.generate(prompts, logits_processor=[SeededSampler(seeds)], **options, **WITH_LOGITS)
    for step, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        logits = (logits / 0.3).masked_fill(logits < logits.topk(5).values[:, -1:], -torch.inf)
        drawn = redux.sample(logits, seeds, torch.full((40,), step))
        assert_same_bits(output.sequences[:, 3 + step], drawn)
        assert_same_bits(scores.amax(1), logits.log_softmax(1).gather(1, drawn[:, None])[:, 0])


def test_a_sampler_may_be_reused_and_assisted():
    model, sampler = tiny("llama"), SeededSampler([3])
    prompt, options = draw_tokens(model, 1, 9), {"do_sample": True, "max_new_tokens": 8, "eos_token_id": None}
    with redux.invariant(strict=True):
        expected = model.generate(prompt, logits_processor=[SeededSampler([3])], **options)
        model.generate(prompt[:, :4], logits_processor=[sampler], **options)
        for extra in {}, {"assistant_model": tiny("mistral")}, {"assistant_model": tiny("llama")}:
            assert_same_bits(model.generate(prompt, logits_processor=[sampler], **options, **extra), expected)
        several = model.generate(prompt, logits_processor=[sampler], num_return_sequences=3, **options)
    assert_same_bits(several[:1], expected)
    assert len(several.unique(dim=0)) == 3


def test_the_sampler_refuses_bad_input():
    model = tiny("llama")
    prompts = draw_tokens(model, 2, 3)
    with pytest.raises(ValueError, match="1 seeds for 2 prompts"):
        model.generate(prompts, max_new_tokens=1, logits_processor=[SeededSampler([1])])
    with pytest.raises(ValueError, match="num_beams=1"):
        model.generate(prompts, max_new_tokens=1, num_beams=2, logits_processor=[SeededSampler([1, 2])])
    for seeds in 3, [0.5], [[1, 2]]:
        with pytest.raises(TypeError, match="one integer for each prompt"):
            SeededSampler(seeds)
    with pytest.raises(ValueError, match="64 bits"):
        SeededSampler([2**64])


def test_verify_counts_a_planted_leak_and_leaves_the_model_as_it_was():
    model = tiny("llama").train()
    model.model.norm.register_forward_hook(lambda layer, inputs, output: output * len(output))
    state = torch.get_rng_state()
    with redux.invariant(strict=True):
        report = verify(model, length=40)
    assert (report.mismatches["batched"], report.mismatches["packed"]) == (40, 0)
    assert "batched                40 of 40" in str(report)
    assert model.training and model.config._attn_implementation == "sdpa" and "forward" not in vars(model)
    assert torch.equal(state, torch.get_rng_state())


def test_verify_says_what_it_cannot_do():
    with redux.invariant(strict=True):
        assert verify(tiny("bart")).unsupported["packed"] == "it takes no position_ids"
        with pytest.raises(RuntimeError, match="MptAttention"):
            verify(tiny("mpt"))
    with pytest.raises(TypeError, match="causal language model"):
        verify(tiny("llama").model)


def run_command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", ["torch_reduce_ops", "verify", *map(str, arguments), "--device", "cpu"])
    return main(), *capsys.readouterr()


@pytest.mark.parametrize(("name", "status"), [("gpt_oss", 0), ("mpt", 1)])
def test_the_command(tmp_path, monkeypatch, capsys, name, status):
    tiny(name).save_pretrained(tmp_path)
    actual, out, err = run_command(monkeypatch, capsys, tmp_path)
    assert actual == status and "in plain torch" in out and "under invariant" in out
    assert ("does not vouch for transformers::MptAttention" in out) == (name == "mpt")
    assert "[2/11] padded on the right" in err and "Traceback" not in err


def test_the_command_runs_no_remote_code_and_prints_no_traceback(tmp_path, monkeypatch, capsys):
    status, _, err = run_command(monkeypatch, capsys, tmp_path)
    assert status == 2 and "cannot load" in err and err.count("\n") == 1
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    status, _, err = run_command(monkeypatch, capsys, tmp_path)
    assert status == 2 and "--trust-remote-code" in err and not (tmp_path / "ran").exists()
