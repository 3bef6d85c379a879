"""Calls of the row operators, checked both ways against the oracle."""

import oracle
import pytest
import torch
from oracle.rows import FORMULAS, gradients
from support import assert_same_bits, watching

each_op = pytest.mark.parametrize("op", FORMULAS)


def arguments(op, x, parameters=None):
    """For the last dim of a matrix."""
    count, length = x.shape
    if op == "cross_entropy":
        target = torch.randint(length, (count,), device=x.device)
        target[1::3] = -100
        return [x, target], {"reduction": "none"}
    if op.endswith("norm"):
        weight, bias = torch.randn(2, length).to(x.device, parameters or x.dtype)
        return [x, [length], weight, bias][: 3 + (op == "layer_norm")], {}
    return [x], {"dim": -1}


def check(target, op, args, options):
    wanting = [each.requires_grad_() for each in args if torch.is_tensor(each) and each.is_floating_point()]
    result, context = target.run(op, *args, **options), f"{op} {args[0].shape} {args[0].stride()} {options}"
    assert_same_bits(result, oracle.expected(op, *args, **options), context)
    grad = torch.randn(result.shape).to(result)
    with watching("_row_backward") as ran:
        actual = torch.autograd.grad(result, wanting, grad)
    assert ran == [target.backend]
    for got, wanted in zip(actual, gradients(op, grad, *args, **options), strict=True):
        assert_same_bits(got, wanted, f"gradient of {context}")


def random(target, dtype, *shape, scale=3):
    return (torch.randn(shape, dtype=torch.float64) * scale).float().to(target.device, dtype)
