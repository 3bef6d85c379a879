"""Attention that is repeated stays in C++, even if it copies, is empty or has several results."""

from functools import partial

import torch
from attention_cases import CAUSAL, EVERYTHING, in_a_cache, in_pages, packed_case, padded_case
from support import ATTENTION, assert_all_same_bits, calls_in_python, randn

import torch_reduce_ops as redux

attend = redux.scaled_dot_product_attention


def assert_repeats_in_cpp(calls):
    for name, call in calls.items():
        first, before = call(), calls_in_python()
        assert_all_same_bits(call(), first, name)
        assert calls_in_python() == before, name


def test_calls_that_copy_or_are_empty(kernel_target):
    kernel_target.require(ATTENTION)
    x, stepped = (randn(kernel_target, torch.float32, 2, 6, 5, size) for size in (16, 32))
    stepped, no_keys = stepped[..., ::2], x[:, :, :0]
    unmerged = randn(kernel_target, torch.float32, 3, 2, 6, 5, 16).transpose(0, 1)
    mask = randn(kernel_target, torch.float32, 2, 1, 1, 5, 5) > 0
    assert redux.explain(ATTENTION, x, stepped, x).kernel.endswith("with a copy of key")
    calls = {
        "three dims": lambda: [attend(x[0], x[1], x[1])],
        "a stepped last dim": lambda: [attend(x, stepped, x)],
        "batch dims that do not merge": lambda: [attend(unmerged, x[0], x[1], mask)],
        "unequal heads": lambda: [attend(x, x[:, :2], x[:, :3], enable_gqa=True)],
        "no keys": lambda: [attend(x, no_keys, no_keys)],
    }
    assert_repeats_in_cpp(calls)


def test_backward_passes(kernel_target):
    cases = {
        "everything": padded_case(kernel_target, torch.float32, 2, 5, 9, **EVERYTHING),
        "dropout": padded_case(kernel_target, torch.float32, 2, 5, 9, dropout_p=0.5),
        "no keys": padded_case(kernel_target, torch.float32, 2, 5, 0),
        "packed": packed_case(kernel_target, torch.float32, [5, 2], [9, 3], **EVERYTHING),
    }
    for name, case in cases.items():
        call = partial(case.results_and_gradients, case.random_grads())
        call()  # The sum for the sinks may get a plan of its own only when it comes again.
        assert_repeats_in_cpp({name: call})


def test_caches_and_pages(kernel_target):
    case = packed_case(kernel_target, torch.float32, [1, 1], [1100, 3], **CAUSAL)
    assert_repeats_in_cpp({"a cache": in_a_cache(case, 3).results, "pages": in_pages(case, 16).results})


def test_calls_that_differ_in_one_option(kernel_target):
    """Each is planned before any is repeated, so a plan that was found by too few of them would show."""
    base = padded_case(kernel_target, torch.float32, 1, 9, 9, **EVERYTHING)
    changes = [{}, {"window_size": (2, 0)}, {"window_size": (2, 1)}, {"softcap": 0.5}, {"scale": 0.5}]
    cases = [base.with_options(**change) for change in changes]
    for case in cases * 2:
        assert_all_same_bits(case.results(), case.expected(), case)
