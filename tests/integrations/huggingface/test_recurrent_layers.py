"""Models with recurrent layers, and those whose attention is written by hand, hold in every way."""

import sys
from unittest import mock

import pytest
import torch
from language_models import draw_tokens, packed_row, padded_batch, positions_of, tiny
from support import assert_all_same_bits, assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops import huggingface
from torch_reduce_ops._integrations.huggingface.layers import (
    HANDWRITTEN_ATTENTION,
    RECURRENCES,
    is_known_mixer,
)

NAMED = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "kimi_linear", "nemotron_h", "granitemoehybrid"]
ONE_OF_EACH_RULE = ["qwen3_5_text", "kimi_linear", "nemotron_h", "jamba"]


def remembering(name, device="cpu", dtype=None):
    """Returns a model whose states decay slowly, and outweigh the skip connections around them."""
    model = tiny(name, device).to(dtype)
    for layer in filter(is_known_mixer, model.modules()):
        for part, parameter in layer.named_parameters():
            if part.endswith("A_log"):
                parameter.data.uniform_(-5, -2)
            elif part == "D":
                parameter.data *= 0.01
            elif part.endswith("conv1d.weight"):
                parameter.data.normal_(std=0.5)
    return model


def assert_holds(model):
    with redux.invariant(strict=True):
        report = huggingface.verify(model, length=60)
    assert not any(report.mismatches.values()) and not any(report.uncovered.values()), str(report)
    assert {"batched", "chunked", "decoded"} <= report.mismatches.keys(), str(report)
    return report


@pytest.mark.parametrize("name", [*NAMED, "jamba", "lfm2"])
def test_a_recurrent_model_holds_in_every_way(device, name):
    report = assert_holds(remembering(name, device))
    assert {
        "packed",
        "padded in the middle",
        "after a shared prefix",
        "static cache",
    } <= report.mismatches.keys()


@pytest.mark.parametrize("name", HANDWRITTEN_ATTENTION)
def test_attention_by_hand_holds_in_every_way(device, name):
    assert_holds(tiny(name, device))


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", *HANDWRITTEN_ATTENTION])
def test_in_bfloat16_on_the_cpu(name):
    assert_holds(remembering(name, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", *HANDWRITTEN_ATTENTION])
def test_with_float32_weights_under_autocast(name):
    model = remembering(name)
    invariant = redux.invariant(strict=True, allow=["transformers::generate_batch"])
    with invariant, torch.autocast("cpu", torch.bfloat16):
        report = huggingface.verify(model, length=60)
    ways = report.mismatches.keys() - {"generate_batch"}  # Autocast does not reach its thread.
    assert "decoded" in ways, str(report)
    assert not any(report.mismatches[way] or report.uncovered[way] for way in ways), str(report)


@pytest.mark.parametrize("name", [*ONE_OF_EACH_RULE, "gptj"])
def test_values_and_gradients_are_those_of_transformers(name):
    model = remembering(name).train()
    tokens = draw_tokens(model, 1, 20 if name == "kimi_linear" else 70)  # Its own formula is very slow.

    def run():
        torch.manual_seed(0)
        output = model(tokens, labels=tokens, use_cache=False)
        return output.logits, *torch.autograd.grad(output.loss, model.parameters(), materialize_grads=True)

    expected = run()
    with redux.invariant(strict=True):
        for got, wanted in zip(run(), expected, strict=True):
            assert (got - wanted).norm() <= 2e-3 * wanted.norm() + 1e-7


@pytest.mark.parametrize("name", ONE_OF_EACH_RULE)
@torch.no_grad()
def test_the_recurrence_affects_the_logits(name):
    """If the state were lost between the steps, the tests above would notice."""
    model = remembering(name)
    tokens, logits = draw_tokens(model, 1, 40), []
    with redux.invariant(strict=True):
        for factor in (1, 0):
            cache = model(tokens[:, :-1], use_cache=True).past_key_values
            for layer in cache.layers:
                if getattr(layer, "recurrent_states", {0: None})[0] is not None:
                    layer.recurrent_states[0].mul_(factor)
            logits.append(model(tokens[:, -1:], past_key_values=cache).logits)
    assert (logits[0] - logits[1]).norm() > 0.05 * logits[0].norm()


@pytest.mark.parametrize("name", ["mamba", "mamba2", "bloom"])
@torch.no_grad()
def test_padding_in_a_model_that_takes_no_positions(device, name):
    model = remembering(name, device)
    tokens, mask = padded_batch(model)
    with redux.invariant(strict=True):
        logits = model(tokens, attention_mask=mask).logits
        for row in range(len(tokens)):
            assert_same_bits(
                logits[row, mask[row] == 1], model(tokens[row : row + 1, mask[row] == 1]).logits[0]
            )


@torch.no_grad()
def test_a_padded_batch_fed_one_column_at_a_time():
    model = remembering("qwen3_5_text")
    tokens, mask = padded_batch(model, length=35)
    positions, cache, steps = positions_of(mask), None, []
    with redux.invariant(strict=True):
        for end in range(1, tokens.shape[1] + 1):
            output = model(
                tokens[:, end - 1 : end], mask[:, :end], positions[:, end - 1 : end], cache, use_cache=True
            )
            cache, steps = output.past_key_values, [*steps, output.logits]
        assert_same_bits(torch.cat(steps, 1)[mask == 1], model(tokens, mask, positions).logits[mask == 1])


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_packed_training_with_checkpointing(device, name):
    model = remembering(name, device).train()
    sequences, packed = packed_row(model)

    def gradients(*calls):
        total = sum(model(**call, use_cache=False).logits.float().square().sum() for call in calls)
        return torch.autograd.grad(total, model.parameters(), materialize_grads=True)

    with redux.invariant(strict=True):
        alone, expected = gradients(*({"input_ids": sequence} for sequence in sequences)), gradients(packed)
        model.gradient_checkpointing_enable()
        assert_all_same_bits(gradients(packed), expected)
    for got, wanted in zip(expected, alone, strict=True):
        assert (got - wanted).float().norm() <= (
            0.05 if device == "cuda" else 1e-3
        ) * wanted.float().norm() + 1e-6


def test_a_checkpointed_backward_outside_invariant_raises():
    model = tiny("qwen3_5_text").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    tokens, positions = draw_tokens(model, 1, 12), (torch.arange(12) % 6)[None]
    with redux.invariant(strict=True):
        loss = model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
    with pytest.raises(RuntimeError, match="inside torch_reduce_ops"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "packing"),
    [("mamba2", {"position_ids": torch.arange(12) % 6}), ("nemotron_h", {"seq_idx": torch.arange(12) // 6})],
)
def test_packing_that_the_model_cannot_keep_apart_is_noticed(name, packing):
    model = tiny(name)
    with redux.invariant(strict=True), pytest.raises(RuntimeError, match="transformers::packing"):
        model(draw_tokens(model, 1, 12), use_cache=False, **{key: row[None] for key, row in packing.items()})


@torch.no_grad()
def test_an_installed_packages_kernels_are_not_called():
    """`transformers` binds those to the functions of a model's file when that is imported."""
    model = remembering("qwen3_5_text")
    file, tokens = sys.modules[type(model).__module__], draw_tokens(model, 1, 20)
    names = {"causal_conv1d_fn", *RECURRENCES} & vars(file).keys()
    kernels = {name: mock.Mock(side_effect=AssertionError(name)) for name in names}
    with mock.patch.multiple(file, **kernels):
        with redux.invariant(strict=True):
            model(tokens)
        assert all(vars(file)[name] is kernel for name, kernel in kernels.items())


@torch.no_grad()
def test_an_audit_changes_and_reports_nothing():
    model = remembering("qwen3_5_text")
    tokens = draw_tokens(model, 1, 20)
    with redux.audit() as report:
        audited = model(tokens).logits
    assert torch.equal(audited, model(tokens).logits) and not report.uncovered


@pytest.mark.parametrize("name", ["recurrent_gemma", "minimax", "gpt_neo"])
def test_other_ways_of_mixing_tokens_still_warn(name):
    model = tiny(name)
    with redux.invariant(strict=True), pytest.raises(RuntimeError, match="does not vouch for transformers::"):
        model(draw_tokens(model, 1, 20))


@pytest.mark.slow
@torch.no_grad()
def test_compiled(fresh_compiler):
    model = remembering("qwen3_5_text")
    tokens, mask = padded_batch(model, length=40)
    with redux.invariant(strict=True):
        logits = torch.compile(model, backend="aot_eager", fullgraph=True)(
            tokens, mask, positions_of(mask), use_cache=False
        ).logits
        torch.testing.assert_close(
            logits[mask == 1], model(tokens, mask, positions_of(mask)).logits[mask == 1], rtol=1e-4, atol=1e-4
        )
