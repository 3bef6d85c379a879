"""What `python -m torch_reduce_ops` does with no command.

It reports the installation, checks and times a few operators, and checks a small transformer under
`invariant`. On a GPU it also checks that every tile size gives the same bits.
"""

from __future__ import annotations

import functools
import platform
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

import torch_reduce_ops

from .._backends import NAMES, backend
from .._core.dtypes import dtype_name
from .._operators.tile_check import KINDS, disagreeing_tiles
from .._runtime import cpp_runtime
from .transformer import changed_log_probs


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _print_installation(device: torch.device) -> None:
    """Prints the versions, the device, and whether each backend is usable."""
    print(f"{'python':<20}{platform.python_version()}")
    for distribution in ("torch_reduce_ops", "torch", "triton", "nvidia-cutlass-dsl"):
        print(f"{distribution:<20}{_version(distribution)}")
    cpu_name = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    print(f"{'device':<20}{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu_name}\n")
    for name in NAMES:
        reason = backend(name).why_unavailable()
        print(f"{name:<20}{'usable' if reason is None else 'not usable: ' + reason}")
    loaded = cpp_runtime.load()  # It is a string if it says why loading failed.
    print(f"{'(C++ runtime)':<20}{'not usable: ' + loaded if isinstance(loaded, str) else 'usable'}")


def _microseconds(function: Callable[[], Any], device: torch.device) -> float:
    """Returns the time of one call, from the fastest of three batches of calls."""
    calls = 50 if device.type == "cuda" else 3

    def time_batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return min(time_batch() for _ in range(3)) / calls * 1e6


def _check_operator(
    op: str, torch_equivalent: Callable[..., Any], input: torch.Tensor, argument: Any
) -> bool:
    """Prints a row of the table of operators, and returns whether the call's result is right.

    It is right if it is bitwise equal to that of the `reference` backend, which defines the results.
    """
    call = functools.partial(getattr(torch_reduce_ops, op), input, argument)
    with torch_reduce_ops.use_backend("reference"):
        expected = call()
    is_right = torch.equal(call().view(torch.uint8), expected.view(torch.uint8))
    label = f"{op} {dtype_name(input.dtype)} {'x'.join(map(str, input.shape))}"
    backend_name = torch_reduce_ops.explain(op, input, argument).backend
    our_time = _microseconds(call, input.device)
    torch_time = _microseconds(functools.partial(torch_equivalent, input, argument), input.device)
    verdict = "right" if is_right else "WRONG"
    print(f"{label:<40}{backend_name:<11}{our_time:>10.1f}{torch_time:>10.1f}  {verdict}")
    return is_right


def _bitwise_or_in_torch(input: torch.Tensor, dim: int) -> torch.Tensor:
    return functools.reduce(torch.bitwise_or, input.unbind(dim))


def _check_tiles(device: torch.device) -> bool:
    """Prints and returns whether this GPU's tensor cores give the same bits in every size of tile.

    A tile is the block of a matrix product or of attention that one thread block computes.
    """
    if device.type != "cuda" or backend("triton").why_not(device):
        return True
    print("\nDo all tiles give the same bits on this GPU? The first check compiles for about a minute.")
    all_agree = True
    for dtype in (torch.bfloat16, torch.float16):
        tiles = [tile for kind in KINDS for tile in disagreeing_tiles(kind, device, dtype)]
        print(f"{dtype_name(dtype):<20}{'NO: ' + '; '.join(tiles) if tiles else 'yes'}", flush=True)
        all_agree = all_agree and not tiles
    if not all_agree:
        print("error: here, 16-bit products and attention keep to one tile, which is slower", file=sys.stderr)
    return all_agree


def _check_model(device: torch.device) -> bool:
    """Prints how many log-probs batching changes. Returns whether it changes none under `invariant`."""
    print("\nA small transformer's log-probs that change in a padded batch")
    changed = changed_log_probs(device)
    print(f"{'plain torch':<20}{int(changed.sum())} of {changed.numel()}")
    with torch_reduce_ops.invariant(strict=True):
        changed = changed_log_probs(device)
    print(f"{'under invariant':<20}{int(changed.sum())} of {changed.numel()}")
    return not changed.any()


def check() -> int:
    """Runs every check, on the GPU if there is one, and returns the exit status."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _print_installation(device)
    torch.manual_seed(0)
    rows = 4096 if device.type == "cuda" else 512
    # Each element has one bit set, so that the ORs do not saturate and hide a skipped element.
    masks = 1 << torch.randint(63, (rows, 1024, 8), device=device)
    left, right = torch.randn(2, rows, 8192, device=device).half()
    values = torch.randn(rows * 64, 128, device=device)

    print(f"\n{'call':<40}{'backend':<11}{'redux us':>10}{'torch us':>10}  bits")
    try:
        passed = [
            _check_operator("bitwise_or_reduce", _bitwise_or_in_torch, masks, -1),
            _check_operator("add", torch.add, left, right),
            _check_operator("sum", torch.sum, values, -1),
            _check_operator("matmul", torch.matmul, values[:256], values[:512].T),
            _check_model(device),
            _check_tiles(device),
        ]
    except (RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if all(passed) else 1
