"""Attention that is repeated stays in C++, even if it copies, is empty or has several results."""

import torch
from support import ATTENTION, assert_same_bits, calls_in_python, randn

import torch_reduce_ops as redux

attend, backward = redux.scaled_dot_product_attention, torch.ops.redux._attention_backward


def test_repeated_calls_stay_in_cpp(kernel_target):
    kernel_target.require(ATTENTION)
    x, stepped = (randn(kernel_target, torch.float32, 2, 6, 5, size) for size in (8, 16))
    stepped, no_keys = stepped[..., ::2], x[:, :, :0]
    unmerged = randn(kernel_target, torch.float32, 3, 2, 6, 5, 8).transpose(0, 1)
    mask = randn(kernel_target, torch.float32, 2, 1, 1, 5, 5) > 0
    assert redux.explain(ATTENTION, x, stepped, x).kernel.endswith("with a copy of key")
    calls = {
        "three dims": lambda: [attend(x[0], x[1], x[1])],
        "a stepped last dim": lambda: [attend(x, stepped, x)],
        "batch dims that do not merge": lambda: [attend(unmerged, x[0], x[1], mask)],
        "unequal heads": lambda: [attend(x, x[:, :2], x[:, :3], enable_gqa=True)],
        "no keys": lambda: [attend(x, no_keys, no_keys)],
        "backward": lambda: backward(x, x, x, mask[:, 0], x, stepped, True, None),
        "backward with no keys": lambda: backward(x, no_keys, no_keys, None, x, x, False, None),
    }
    for name, call in calls.items():
        first, before = call(), calls_in_python()
        for repeated, expected in zip(call(), first, strict=True):
            assert_same_bits(repeated, expected, name)
        assert calls_in_python() == before, name
