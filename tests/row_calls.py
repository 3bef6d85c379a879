"""Makes calls of the row operators, and checks their results and gradients against the oracle."""

import oracle
import pytest
import torch
from oracle.rows import FORMULAS, gradients
from support import assert_same_bits, watching

each_op = pytest.mark.parametrize("op", FORMULAS)

# Each CUDA kernel, and a shape in which a bfloat16 softmax over dim 1 runs it on a small GPU.
CUDA_ROW_KERNELS = [
    ("row", (99, 128)),
    ("row", (19, 4096)),
    ("long row", (19, 4097)),
    ("long row, in a cluster", (3, 50257)),
    ("long row, streamed", (2, 270001)),
    ("columns", (3, 13, 5)),
    ("columns", (2, 100, 70)),
    ("strip", (8300, 13)),
    ("strip", (131, 201)),
    ("strip", (5, 300, 3)),
    ("strip, in a cluster", (1, 2000, 70)),
    ("strip, in a cluster, streamed", (1, 70001, 3)),
]


def arguments(op, x, parameters=None):
    """Returns the arguments and options of a call over a matrix's rows. `parameters` is a norm's dtype."""
    count, length = x.shape
    if op == "cross_entropy":
        target = torch.randint(length, (count,), device=x.device)
        target[1::3] = -100
        return [x, target], {"reduction": "none"}
    if op.endswith("norm"):
        weight, bias = torch.randn(2, length).to(x.device, parameters or x.dtype)
        return ([x, [length], weight, bias] if op == "layer_norm" else [x, [length], weight]), {}
    return [x], {"dim": -1}


def over_dim_1(op, x):
    """Returns the arguments and options of a call over dim 1, which need not be the last."""
    if x.dim() == 2:
        return arguments(op, x)
    if op != "cross_entropy":
        return [x], {"dim": 1}
    return [x, torch.randint(x.shape[1], x[:, 0].shape, device=x.device)], {"reduction": "none"}


def check(target, op, args, options):
    """Asserts that the result and every gradient come from the target's backend, with the oracle's bits."""
    leaves = [arg.requires_grad_() for arg in args if torch.is_tensor(arg) and arg.is_floating_point()]
    result = target.run(op, *args, **options)
    context = f"{op} {args[0].shape} {args[0].stride()} {options}"
    assert_same_bits(result, oracle.expected(op, *args, **options), context)
    grad = torch.randn(result.shape).to(result)
    with watching("_row_backward") as ran:
        actual = torch.autograd.grad(result, leaves, grad)
    assert ran == [target.backend]
    for gradient, expected in zip(actual, gradients(op, grad, *args, **options), strict=True):
        assert_same_bits(gradient, expected, f"gradient of {context}")


def random(target, dtype, *shape, scale=3):
    return (torch.randn(shape, dtype=torch.float64) * scale).float().to(target.device, dtype)
