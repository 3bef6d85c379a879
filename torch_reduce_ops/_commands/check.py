"""Reports the installation, then runs and checks some operators and a small transformer."""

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


def _report(device: torch.device) -> None:
    print(f"{'python':<20}{platform.python_version()}")
    for distribution in ("torch_reduce_ops", "torch", "triton", "nvidia-cutlass-dsl"):
        print(f"{distribution:<20}{_version(distribution)}")
    threads = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    print(f"{'device':<20}{torch.cuda.get_device_name(device) if device.type == 'cuda' else threads}\n")
    for name in NAMES:
        reason = backend(name).why_unavailable()
        print(f"{name:<20}{'usable' if reason is None else 'not usable: ' + reason}")
    loaded = cpp_runtime.load()
    print(f"{'(C++ runtime)':<20}{'not usable: ' + loaded if isinstance(loaded, str) else 'usable'}")


def _microseconds(function: Callable[[], Any], device: torch.device) -> float:
    calls = 50 if device.type == "cuda" else 3

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return min(batch() for _ in range(3)) / calls * 1e6


def _check(op: str, args: tuple[Any, ...], in_torch: Callable[[], Any], device: torch.device) -> bool:
    ours = functools.partial(getattr(torch_reduce_ops, op), *args)
    with torch_reduce_ops.use_backend("reference"):
        expected = ours()
    right = torch.equal(ours().view(torch.uint8), expected.view(torch.uint8))
    shape = "x".join(map(str, args[0].shape))
    call = f"{op} {dtype_name(args[0].dtype)} {shape}"
    print(
        f"{call:<40}{torch_reduce_ops.explain(op, *args).backend:<11}{_microseconds(ours, device):>10.1f}"
        f"{_microseconds(in_torch, device):>10.1f}  {'right' if right else 'WRONG'}"
    )
    return right


def _check_tiles(device: torch.device) -> bool:
    if device.type != "cuda" or backend("triton").why_not(device):
        return True
    print("\nDo all tiles give the same bits on this GPU? The first check compiles for about a minute.")
    differing = []
    for dtype in (torch.bfloat16, torch.float16):
        differing += (found := [each for kind in KINDS for each in disagreeing_tiles(kind, device, dtype)])
        print(f"{dtype_name(dtype):<20}{'NO: ' + '; '.join(found) if found else 'yes'}", flush=True)
    if differing:
        print("error: here, 16-bit products and attention keep to one tile, which is slower", file=sys.stderr)
    return not differing


def _check_model(device: torch.device) -> bool:
    print("\nA small transformer's log-probs that change in a padded batch")
    print(f"{'plain torch':<20}{changed_log_probs(device)}")
    with torch_reduce_ops.invariant(strict=True):
        print(f"{'under invariant':<20}{(changed := changed_log_probs(device))}")
    return changed.startswith("0 ")


def check() -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _report(device)
    torch.manual_seed(0)
    rows = 4096 if device.type == "cuda" else 512
    # One bit to an element, so that the ORs do not saturate and hide a skipped one.
    masks = 1 << torch.randint(63, (rows, 1024, 8), device=device)
    left, right = torch.randn(2, rows, 8192, device=device).half()
    values = torch.randn(rows * 64, 128, device=device)

    print(f"\n{'call':<40}{'backend':<11}{'redux us':>10}{'torch us':>10}  bits")
    try:
        checks = [
            _check(
                "bitwise_or_reduce",
                (masks, -1),
                lambda: functools.reduce(torch.bitwise_or, masks.unbind(-1)),
                device,
            ),
            _check("add", (left, right), lambda: left + right, device),
            _check("sum", (values, -1), lambda: values.sum(-1), device),
            _check("matmul", (values[:256], values[:512].T), lambda: values[:256] @ values[:512].T, device),
            _check_model(device),
            _check_tiles(device),
        ]
    except (RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if all(checks) else 1
