"""`audit` reports the risks that show only in a call's values."""

import contextlib

import pytest
import torch
from support import assert_same_bits
from torch.nn.functional import scaled_dot_product_attention

import torch_reduce_ops as redux

SWITCHES = {"plain": contextlib.nullcontext, "invariant": lambda: redux.invariant(strict=True)}


def seen(pattern, device):
    return torch.tensor([mark == "x" for mark in pattern], device=device)


def audited(switch, function):
    with SWITCHES[switch]():
        with redux.audit() as report:
            result = function()
        assert_same_bits(result, function())
    return report


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
@pytest.mark.parametrize(
    ("pattern", "rank", "is_reported"),
    [
        ("..xxxx", 2, True),
        ("xx.xxx", 4, True),
        ("xxxx..", 4, False),
        ("....xx", 4, False),
        (".x.xx.", 2, False),
    ],
)
def test_a_softmax_over_left_padding(device, switch, hidden, pattern, rank, is_reported):
    scores = torch.randn((3,) * (rank - 1) + (6,), device=device).masked_fill(~seen(pattern, device), hidden)
    report = audited(switch, lambda: scores.softmax(-1))
    assert report.uncovered == ({"softmax over left padding"} if is_reported else set())
    assert not is_reported or f"1  {__file__}" in str(report)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode], ids=["autograd", "inference"]
)
@pytest.mark.parametrize("attend", [scaled_dot_product_attention, redux.scaled_dot_product_attention])
@pytest.mark.parametrize("pattern", ["xx..xx", "..xxx."])
def test_a_mask_with_gaps(switch, mode, attend, pattern):
    with mode():
        x, mask = torch.randn(2, 6, 8), seen(pattern, "cpu").expand(6, 6)
        for given in mask, torch.where(mask, 0.0, -torch.inf):
            report = audited(switch, lambda given=given: attend(x, x, x, attn_mask=given))
            assert report.uncovered == ({"attention mask with gaps"} if pattern[0] == "x" else set())
