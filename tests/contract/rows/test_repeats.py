"""A repeated call of a row operator stays in C++, whatever steps its program has."""

import math

import pytest
import torch
from row_calls import random
from support import assert_same_bits, calls_in_python, replanning

import torch_reduce_ops as redux
from torch_reduce_ops._runtime.rules import as_tuple


def backward(formula, x, dims):
    options = formula, dims, x.dtype, 1e-5, 0, x.dtype, True
    return torch.ops.redux._row_backward(x, x, None, None, None, *options)


def mean_loss(x):
    target = torch.arange(len(x), device=x.device).byte() % 3
    return redux.cross_entropy(x, target, ignore_index=1)


def out_with_gaps(x):
    return redux.softmax(x, 1, out=x.new_empty(len(x), 2 * x.shape[1])[:, ::2])


# Each takes a float32 matrix of over a chunk of rows.
CALLS = {
    "a copy of the input": lambda x: redux.softmax(x[:, ::2], 1),
    "a conversion": lambda x: redux.log_softmax(x.double(), 1, torch.float16),
    "a copy of the weight": lambda x: redux.rms_norm(x, [8], x[:8, 0]),
    "a copy of out": out_with_gaps,
    "columns": lambda x: redux.var(x.view(-1, 4, 2), 1),
    "a mean loss": mean_loss,
    "a mean of many losses": lambda x: mean_loss(x.repeat(4, 1)),
    "no rows": lambda x: mean_loss(x[:0]),
    "empty rows": lambda x: redux.logsumexp(x[:, :0], 1),
    "a norm's parameters": lambda x: backward("LAYER_NORM", x, [1]),
    "the parameters of no rows": lambda x: backward("LAYER_NORM", x[:0], [1]),
    "a group norm's parameters": lambda x: backward("GROUP_NORM", x.view(-1, 2, 2, 4), [2, 3]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_stays_in_cpp(kernel_target, name):
    target = kernel_target
    target.require("softmax")
    if target.backend == "cuda" and "group norm" in name:
        pytest.skip("cuda composes a group norm in Python")
    x = random(target, torch.float32, 8300, 8)
    with replanning(), redux.use_backend(target.backend):
        first = CALLS[name](x)
        before = calls_in_python()
        second = CALLS[name](x)
        assert calls_in_python() == before
    for in_cpp, in_python in zip(as_tuple(second), as_tuple(first), strict=True):
        assert_same_bits(in_cpp, in_python)


@pytest.mark.parametrize("classes", [0, 5, 100])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_target_out_of_range_raises_in_a_repeated_call(backend, classes):
    x = torch.ones(2, classes)
    with redux.use_backend(backend):
        assert math.isnan(redux.cross_entropy(x, torch.tensor([-100, -100])))
        with pytest.raises(IndexError, match="Target 100 is out of bounds"):
            redux.cross_entropy(x, torch.tensor([-100, 100]))
