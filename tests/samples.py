"""The dtypes that each reduction takes, and inputs that expose faults."""

import math

import pytest
import torch
from oracle.reduce import BITWISE
from support import FLOATS, INTEGER_OF_SIZE, INTEGERS, NUMBERS

BITS = [torch.bool, *INTEGERS, torch.uint16, torch.uint32, torch.uint64]
DTYPES = {
    **dict.fromkeys(BITWISE, BITS),
    **{op: [torch.bool, *NUMBERS] for op in ("amax", "amin", "any", "all", "sum", "nansum", "prod")},
    **dict.fromkeys(("mean", "vector_norm"), FLOATS),
    **dict.fromkeys(("argmax", "argmin"), NUMBERS),
}
OPS_AND_DTYPES = [(op, dtype) for op, dtypes in DTYPES.items() for dtype in dtypes]
FLOAT_OPS = ["sum", "nansum", "mean", "prod", "amax", "amin", "vector_norm"]


def namesake(op):
    return torch.linalg.vector_norm if op == "vector_norm" else getattr(torch, op)


def op_info(op):
    pytest.importorskip("expecttest", reason="op_db needs the extra [test]")
    from torch.testing._internal.common_methods_invocations import op_db  # Slow to import.

    name = "linalg.vector_norm" if op == "vector_norm" else op
    return next(info for info in op_db if info.name == name and not info.variant_test_name)


def sample(op, dtype, shape, length=1):
    """Values whose result over `length` of them changes if one is skipped, repeated or reordered."""
    length = max(length, 1)
    rare = torch.rand(shape) < 0.7 / length
    if op in ("any", "all") or (dtype == torch.bool and op not in ("sum", "nansum", "bitwise_xor_reduce")):
        truths = ~rare if op in ("all", "amin", "prod", "bitwise_and_reduce") else rare
        values = (truths * torch.randint(1, 128, shape)).to(torch.uint8)
        return values.view(dtype) if dtype == torch.bool else values.to(dtype)
    if dtype == torch.bool:
        return torch.randint(3, shape, dtype=torch.uint8).view(dtype)
    if dtype in FLOATS:
        normal = torch.randn(shape, dtype=torch.float64)
        if op == "prod":
            return ((1 + normal / (4 * math.sqrt(length))) * torch.randn(shape).sign()).to(dtype)
        spread = 2 if dtype == torch.float16 else 8
        values = (normal * torch.randint(-3 * spread, spread, shape).exp2()).to(dtype)
        return values.masked_fill(rare, math.nan) if op == "nansum" else values
    if op in ("bitwise_or_reduce", "bitwise_and_reduce"):
        width = 8 * dtype.itemsize
        values = (torch.rand(shape) < width / 2 / length) << torch.randint(width, shape)
        values = values if op == "bitwise_or_reduce" else ~values
    else:
        values = torch.randint(-(2**63), 2**63 - 1, shape) | (op == "prod")
    return values.to(INTEGER_OF_SIZE[dtype.itemsize]).view(dtype)


def strided(op, dtype, device, shape, strides=None, offset=0, length=1):
    """A view that ends where its storage does."""
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    storage = sample(op, dtype, (offset + span,), length).view(torch.uint8).to(device).view(dtype)
    return storage.as_strided(shape, strides, offset)
