"""Bits that a later release may not change: products and attention, with their gradients."""

import csv
import hashlib
from pathlib import Path

import oracle
import pytest
import torch
from support import ATTENTION

import torch_reduce_ops as redux

with open(Path(__file__).parents[1] / "data" / "product_digests.csv") as file:
    CASES = list(csv.DictReader(file))

CALLS = {
    "linear": ([(5, 300), (7, 300), (7,)], {}),
    ATTENTION: ([(1, 2, 70, 8), (1, 1, 70, 8), (1, 1, 70, 8)], {"is_causal": True, "enable_gqa": True}),
}


def digest(op, dtype, device):
    """The inputs are made without random numbers, which a release of torch could change."""
    shapes, options = CALLS[op]
    inputs = []
    for start, shape in enumerate(shapes):
        i = torch.arange(torch.Size(shape).numel()).view(shape) + 1000 * start
        values = ((i * i * 7919 + i) % 1000003 % 251 - 125).double() / 67
        inputs.append(oracle.common.convert(values, dtype).to(device).requires_grad_())
    result = getattr(redux, op)(*inputs, **options)
    found = result.detach(), *torch.autograd.grad(result, inputs, result.detach())
    data = torch.cat([each.flatten() for each in found]).cpu().view(torch.uint8)
    return hashlib.sha256(data.numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']}-{case['dtype']}")
def test_digests(target, case):
    dtype = getattr(torch, case["dtype"])
    target.require(case["op"], dtype)
    if target.on_gpu and dtype.itemsize == 2:
        pytest.skip("each GPU architecture has bits of its own")
    assert digest(case["op"], dtype, target.device) == case["digest"]
