"""Bits that a later release may not change: products, convolutions and both attentions, with their gradients.

Run as a script, this prints rows for the files in tests/data: `python tests/contract/test_pinned.py DEVICE`
prints those of that device's file. Naming some parts after the device prints only those.
"""

import csv
import hashlib
import sys
from pathlib import Path

import pytest
import torch

import torch_reduce_ops as redux

ATTENTION = "scaled_dot_product_attention"
GROUPED_CAUSAL = {"is_causal": True, "enable_gqa": True}
LONG_WINDOW = {"window_size": (2100, 0), "softcap": 20.0, "return_lse": True, "enable_gqa": True}
CALLS = {
    "linear": ("linear", [(5, 300), (7, 300), (7,)], {}),
    ATTENTION: (ATTENTION, [(1, 2, 70, 8), (1, 1, 70, 8), (1, 1, 70, 8)], GROUPED_CAUSAL),
    "linear of one row": ("linear", [(1, 4096), (1024, 4096), (1024,)], {}),
    "linear of many rows": ("linear", [(1500, 2048), (2048, 2048), (2048,)], {}),
    "misaligned batch": ("matmul", [(3, 133, 515), (3, 515, 67)], {}),
    "long dot": ("matmul", [(300_000,), (300_000,)], {}),
    "prefill": (ATTENTION, [(2, 8, 700, 128), (2, 2, 700, 128), (2, 2, 700, 128)], GROUPED_CAUSAL),
    "decoding": (ATTENTION, [(4, 8, 1, 64), (4, 8, 1000, 64), (4, 8, 1000, 64)], {}),
    "convolution": ("convolution", [(2, 3, 9, 8), (6, 3, 3, 3), (6,)], {"stride": 2, "padding": 1}),
    "depthwise": ("convolution", [(2, 4, 150), (4, 1, 4), (4,)], {"groups": 4, "padding": 3}),
    # Its fourth input is the sinks.
    "long window": (ATTENTION, [(1, 2, 300, 16), (1, 1, 2400, 16), (1, 1, 2400, 16), (2,)], LONG_WINDOW),
    "recurrence": (
        "gated_delta_rule",
        [(1, 6, 1, 20), (1, 6, 1, 20), (1, 6, 2, 9), (1, 6, 2), (1, 6, 2)],
        {},
    ),
}


def cases_of(names, dtypes):
    """Returns (name, dtype, part) for each digest. Attention's results and gradients are pinned apart."""
    return [
        (name, dtype, part)
        for dtype in dtypes
        for name in names
        for part in (("results", "gradients") if CALLS[name][0] == ATTENTION else ("all",))
    ]


CASES = {
    "cpu": cases_of(
        ["linear", ATTENTION, "long window", "convolution", "depthwise"], ["bfloat16", "float32", "float64"]
    )
    + cases_of(["recurrence"], ["float32"]),
    "cuda": cases_of([name for name in CALLS if name != "recurrence"], ["bfloat16", "float16"]),
}


def pinned_in(file_name):
    with open(Path(__file__).parents[1] / "data" / file_name) as file:
        return {(row["op"], row["dtype"], row["part"]): row["digest"] for row in csv.DictReader(file)}


def inputs_of(shapes, dtype, device):
    """They are made without random numbers, which a release of torch could change."""
    for start, shape in enumerate(shapes):
        i = torch.arange(torch.Size(shape).numel()).view(shape) + 1000 * start
        values = ((i * i * 7919 + i) % 1000003 % 251 - 125).double() / 67
        values /= 64 if shape[-1] > 2048 else 1  # Or float16 would overflow.
        values = values if dtype == torch.float64 else values.float()
        yield values.to(dtype).to(device).requires_grad_()


def digest(name, dtype, part, device):
    op, shapes, options = CALLS[name]
    inputs = list(inputs_of(shapes, getattr(torch, dtype), device))
    sinks = {"sinks": inputs[3]} if len(inputs) == 4 else {}
    results = getattr(redux, op)(*inputs[: len(inputs) - len(sinks)], **sinks, **options)
    values = [result.detach() for result in ([results] if torch.is_tensor(results) else results)]
    found = [] if part == "gradients" else [*values]
    if part != "results":
        found += torch.autograd.grad(results, inputs, values)
    assert all(tensor.isfinite().all() for tensor in found)
    data = torch.cat([tensor.flatten().cpu().view(torch.uint8) for tensor in found])
    return hashlib.sha256(data.numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES["cpu"], ids="-".join)
def test_digests(target, case):
    name, dtype = case[0], getattr(torch, case[1])
    target.require(CALLS[name][0], dtype)
    if target.on_gpu and dtype.itemsize == 2:
        pytest.skip("each GPU architecture has bits of its own")
    if name == "long window" and (target.interpreted or target.backend == "reference"):
        pytest.skip("too large for this backend")
    assert digest(*case, target.device) == pinned_in("product_digests.csv")[case]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES["cuda"], ids="-".join)
def test_digests_of_hoppers_tensor_cores(case):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("each GPU architecture has bits of its own")
    assert digest(*case, "cuda") == pinned_in("sm_90_digests.csv")[case]


def print_rows(device, *parts):
    for name, dtype, part in CASES[device]:
        if parts and part not in parts:
            continue
        try:
            print(name, dtype, part, digest(name, dtype, part, device), sep=",", flush=True)
        except TypeError as error:  # An older release lacks some options.
            print(f"{name}: {error}", file=sys.stderr)


if __name__ == "__main__":
    print_rows(*sys.argv[1:])
