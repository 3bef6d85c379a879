"""Bits that a later release may not change: products and attention, with their gradients."""

import csv
import hashlib
from pathlib import Path

import oracle
import pytest
import torch
from support import ATTENTION

import torch_reduce_ops as redux


def cases_in(name):
    with open(Path(__file__).parents[1] / "data" / name) as file:
        return list(csv.DictReader(file))


GROUPED_CAUSAL = {"is_causal": True, "enable_gqa": True}
CALLS = {
    "linear": ("linear", [(5, 300), (7, 300), (7,)], {}),
    ATTENTION: (ATTENTION, [(1, 2, 70, 8), (1, 1, 70, 8), (1, 1, 70, 8)], GROUPED_CAUSAL),
    "linear of one row": ("linear", [(1, 4096), (1024, 4096), (1024,)], {}),
    "linear of many rows": ("linear", [(1500, 2048), (2048, 2048), (2048,)], {}),
    "misaligned batch": ("matmul", [(3, 133, 515), (3, 515, 67)], {}),
    "long dot": ("matmul", [(300_000,), (300_000,)], {}),
    "prefill": (ATTENTION, [(2, 8, 700, 128), (2, 2, 700, 128), (2, 2, 700, 128)], GROUPED_CAUSAL),
    "decoding": (ATTENTION, [(4, 8, 1, 64), (4, 8, 1000, 64), (4, 8, 1000, 64)], {}),
}


def digest(name, dtype, device):
    """The inputs are made without random numbers, which a release of torch could change."""
    op, shapes, options = CALLS[name]
    inputs = []
    for start, shape in enumerate(shapes):
        i = torch.arange(torch.Size(shape).numel()).view(shape) + 1000 * start
        values = ((i * i * 7919 + i) % 1000003 % 251 - 125).double() / 67
        values /= 64 if shape[-1] > 2048 else 1  # Or float16 would overflow.
        inputs.append(oracle.common.convert(values, dtype).to(device).requires_grad_())
    result = getattr(redux, op)(*inputs, **options)
    found = result.detach(), *torch.autograd.grad(result, inputs, result.detach())
    assert all(each.isfinite().all() for each in found)
    data = torch.cat([each.flatten() for each in found]).cpu().view(torch.uint8)
    return hashlib.sha256(data.numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    "case", cases_in("product_digests.csv"), ids=lambda case: f"{case['op']}-{case['dtype']}"
)
def test_digests(target, case):
    dtype = getattr(torch, case["dtype"])
    target.require(case["op"], dtype)
    if target.on_gpu and dtype.itemsize == 2:
        pytest.skip("each GPU architecture has bits of its own")
    assert digest(case["op"], dtype, target.device) == case["digest"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", cases_in("sm_90_digests.csv"), ids=lambda case: f"{case['op']}-{case['dtype']}"
)
def test_digests_of_hoppers_tensor_cores(case):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("each GPU architecture has bits of its own")
    assert digest(case["op"], getattr(torch, case["dtype"]), "cuda") == case["digest"]
