"""`first_difference` names a leak that is planted in one layer of a model that is otherwise invariant."""

import inspect

import pytest
import torch
from language_models import LENGTH, draw_tokens, packed_row, padded_batch, positions_of, tiny
from torch import nn

import torch_reduce_ops as redux

# Each leak has its own line, and takes and returns hidden states of shape (rows, length, width).
LEAKS = {
    "batch mean": (lambda x: x - 0.1 * x.mean(0), "mean"),
    "batch scale": (lambda x: x * (1 + len(x) / 64), "mul"),
    "another formula": (lambda x: x / 3 if len(x) == 1 else x * 0.34, "div"),
    "an extra call": (lambda x: x if len(x) == 1 else x + 0.01, "add"),
    "one bit": (lambda x: torch.nextafter(x, x.new_tensor(9.0 if len(x) == 1 else -9.0)), "nextafter"),
    "sequence mean": (lambda x: x - 0.1 * x.mean(1, keepdim=True), "mean"),
    "running sum": (lambda x: x + 0.1 * x.cumsum(1), "cumsum"),
    "in place": (lambda x: x.clone().mul_(1 + x.shape[1] / 64), "mul_"),
    "in a step": (lambda x: x.tanh() if x.shape[1] > 1 else x.sin(), "tanh"),
}


class Leak(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def runs_of(model, way):
    """Returns a function that runs one sequence alone, and one that runs it in this way."""
    (tokens, mask), (sequences, packed) = padded_batch(model), packed_row(model, (9, LENGTH))

    def decode():
        output = model(tokens[:1, :-3], use_cache=True)
        return [output.logits] + [
            model(token, past_key_values=output.past_key_values).logits
            for token in tokens[:1, -3:].split(1, 1)
        ]

    alone, other = {
        "batched": (tokens[:1], lambda: model(tokens).logits),
        "padded": (tokens[1:2, 9:], lambda: model(tokens[1:2], mask[1:2], positions_of(mask[1:2])).logits),
        "packed": (sequences[1], lambda: model(**packed).logits),
        "decoded": (tokens[:1], decode),
    }[way]
    return lambda: model(alone).logits, other


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("way", "leak"),
    [
        *(("batched", leak) for leak in list(LEAKS)[:5]),
        ("padded", "sequence mean"),
        ("padded", "in place"),
        ("packed", "running sum"),
        ("packed", "sequence mean"),
        ("decoded", "running sum"),
        ("decoded", "in a step"),
    ],
)
@torch.no_grad()
def test_a_planted_leak(way, leak, dtype):
    model, (function, operator) = tiny("mistral").to(dtype), LEAKS[leak]
    model.model.layers[2].mlp = nn.Sequential(model.model.layers[2].mlp, Leak(function))
    with redux.invariant(strict=True):
        difference = redux.first_difference(*runs_of(model, way))
    assert difference.operator.partition("::")[2] == operator, difference
    assert difference.module == "model.layers.2.mlp.1"
    assert difference.location == f"{__file__}:{inspect.getsourcelines(function)[1]}"
    assert all(
        part in str(difference) for part in (difference.operator, difference.module, difference.location)
    )


@pytest.mark.parametrize("way", ["batched", "padded", "packed", "decoded"])
@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_no_leak_is_none(device, name, way):
    with redux.invariant(strict=True):
        assert redux.first_difference(*runs_of(tiny(name, device), way)) is None


@pytest.mark.parametrize("padding", [(5, 0), (0, 5)], ids=["left", "right"])
def test_a_hand_written_softmax_is_blamed_only_over_left_padding(padding):
    """The scores and the bias before it differ by their layout alone."""
    x = torch.randn(40, 16)

    def attend(x, is_token):
        bias = is_token.cumsum(0).float().expand(len(x), -1).sin()
        scores = (x @ x.T / 4 + bias).masked_fill(~is_token, -torch.inf)
        return scores.softmax(-1) @ x

    is_token = nn.functional.pad(torch.ones(40, dtype=torch.bool), padding)
    padded = nn.functional.pad(x, (0, 0, *padding), value=1.0)
    with redux.invariant(strict=True):
        difference = redux.first_difference(
            lambda: attend(x, is_token[is_token]), lambda: attend(padded, is_token)
        )
    assert (difference and (difference.operator, difference.module)) == (
        ("redux::softmax", "") if padding[0] else None
    )


def test_callables_that_return_tokens():
    model = tiny("llama")
    model.model.norm = nn.Sequential(model.model.norm, Leak(LEAKS["one bit"][0]))
    prompts, options = draw_tokens(model, 2, 9), {"max_new_tokens": 3, "do_sample": False}
    with redux.invariant(strict=True):
        runs = lambda: model.generate(prompts[:1], **options), lambda: model.generate(prompts, **options)
        assert redux.first_difference(*runs).module == "model.norm.1"
        del model.model.norm[1]
        assert redux.first_difference(*runs) is None


def test_plain_torch_and_transposed_layers():
    layers, x = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(6), nn.Tanh()), torch.randn(8, 6, 30)
    difference = redux.first_difference(lambda: layers(x[:2]), lambda: layers(x))
    assert "batch_norm" in difference.operator and difference.module == "1"
    assert redux.first_difference(lambda: x[:, :, :9].relu() * 3, lambda: x.relu() * 3) is None


def test_a_change_after_the_last_shared_call():
    x = torch.randn(4, 9)
    assert redux.first_difference(lambda: x[:1].relu(), lambda: x.relu() * 1.5).operator == "aten::mul"
    assert redux.first_difference(lambda: x.relu(), lambda: x.relu()[-1]) is None


def test_bad_input_leaves_no_hook():
    with pytest.raises(TypeError, match="other must be a function"):
        redux.first_difference(lambda: torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match="other computed no floats"):
        redux.first_difference(lambda: torch.ones(2), lambda: None)
    with pytest.raises(RuntimeError, match="shapes"):
        redux.first_difference(lambda: nn.Linear(2, 2)(torch.ones(3)), lambda: None)
    assert not nn.modules.module._global_forward_pre_hooks and not nn.modules.module._global_forward_hooks
