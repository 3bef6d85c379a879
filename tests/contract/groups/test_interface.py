"""Derivatives, vmap and errors of the reductions over groups."""

import math
from functools import partial

import pytest
import torch
from samples import FLOAT_OPS
from support import assert_same_bits

import torch_reduce_ops as redux

OFFSETS, INDEX = torch.tensor([1, 4, 4, 5, 7]), torch.tensor([2, 0, 2, 3, 2, 0, 3, 2])
FORMS = {
    "segments": (partial(redux.segment_reduce, offsets=OFFSETS, dim=1), [[1, 2, 3], [], [4], [5, 6]]),
    "index": (partial(redux.group_reduce, index=INDEX, size=4, dim=1), [[1, 5], [], [0, 2, 4, 7], [3, 6]]),
}
each_form = pytest.mark.parametrize("form", FORMS)
each_op = pytest.mark.parametrize(
    ("op", "options"),
    [*((op, {}) for op in FLOAT_OPS), ("vector_norm", {"ord": 1}), ("vector_norm", {"ord": math.inf})],
    ids=str,
)


@each_form
@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_groups_gradient_is_the_plain_reductions(form, op, options, dtype):
    function, groups = FORMS[form]
    input, grad = torch.randn(3, 8).to(dtype), torch.randn(3, 4).to(dtype)
    input[1], input[2, 2] = input[1].sign(), 0  # Ties, and a zero.
    input.requires_grad_()
    expected = torch.zeros_like(input)
    for group, rows in enumerate(groups):
        if rows:
            part = input[:, rows]
            expected[:, rows] = torch.autograd.grad(
                getattr(redux, op)(part, dim=1, **options), part, grad[:, group]
            )[0]
    assert_same_bits(torch.autograd.grad(function(op, input, **options), input, grad)[0], expected)


@each_form
@each_op
def test_every_derivative(form, op, options):
    def function(input):
        return FORMS[form][0](op, input, **options)[:, [0, 2, 3]]

    input = torch.randn(2, 8, dtype=torch.float64, requires_grad=True)
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, input, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, input, check_fwd_over_rev=True, **checks)


def test_vmap():
    input, index = torch.randn(5, 8, 3), torch.randint(4, (5, 8))
    function = partial(redux.group_reduce, "sum", size=4)
    assert_same_bits(torch.vmap(function)(input, index), torch.stack([*map(function, input, index)]))
    assert_same_bits(torch.vmap(function, (0, None))(input, INDEX), function(input, INDEX, dim=1))


def test_a_sums_result_may_be_changed_in_place():
    input = torch.ones(8, requires_grad=True)
    redux.group_reduce("sum", input, INDEX, 4).mul_(3).sum().backward()
    assert input.grad.eq(3).all()


def test_bad_arguments():
    x = torch.ones(8)
    for error, message, call in [
        (ValueError, "op must be one of", lambda: redux.group_reduce("argmax", x, INDEX, 4)),
        (TypeError, "reduction's name", lambda: redux.segment_reduce(torch.sum, x, OFFSETS)),
        (TypeError, "amax takes no dtype", lambda: redux.segment_reduce("amax", x, OFFSETS, dtype=float)),
        (TypeError, "sum takes no ord", lambda: redux.segment_reduce("sum", x, OFFSETS, ord=1)),
        (ValueError, "ord must be", lambda: redux.segment_reduce("vector_norm", x, OFFSETS, ord=3)),
        (TypeError, "offsets of dtype float32", lambda: redux.segment_reduce("sum", x, x)),
        (TypeError, "float32", lambda: redux.segment_reduce("bitwise_or_reduce", x, OFFSETS)),
        (RuntimeError, "one dim", lambda: redux.group_reduce("sum", x, INDEX[None], 4)),
        (RuntimeError, "7 elements", lambda: redux.group_reduce("sum", x, INDEX[1:], 4)),
        (RuntimeError, "negative", lambda: redux.group_reduce("sum", x, INDEX, -1)),
        (RuntimeError, "not be empty", lambda: redux.segment_reduce("sum", x, OFFSETS[:0])),
        (IndexError, "out of range", lambda: redux.segment_reduce("sum", x, OFFSETS, 1)),
        (IndexError, "no dim", lambda: redux.segment_reduce("sum", x[0], OFFSETS)),
        (RuntimeError, "same device", lambda: redux.segment_reduce("sum", x, OFFSETS.to("meta"))),
    ]:
        with pytest.raises(error, match=message):
            call()
