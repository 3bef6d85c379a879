"""Notices code that runs without passing torch's dispatcher, where no cover and no watcher can reach it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_reduce_ops._core.after_import import after_import
from torch_reduce_ops._core.torch_private.compiler import (
    before_tracing,
    is_compiling_here,
    is_freshly_compiled,
)
from torch_reduce_ops._core.torch_private.lookup import required

from .watch import Watch

_INVARIANT = "invariant and audit"

# The compiler writes these operators' kernels itself. Uncompiled, they are made of covered operators.
_GENERATED = {
    "torch._higher_order_ops.flex_attention": "flex_attention",
    "torch._higher_order_ops.associative_scan": "associative_scan_op",
}
_MADE_UNDER = "_torch_reduce_ops_made_under"  # An attribute: "invariant", "audit", or None for neither.


def _watch_generated_kernel(watch: Watch, module: str) -> None:
    operator = required(_INVARIANT, f"{module}:{_GENERATED[module]}")

    def notice() -> None:
        if is_compiling_here():
            risk = "once it is compiled, its bits may depend on the batch and on the length"
            watch.notice(f"higher_order::{operator.name()}", risk)

    before_tracing(operator, notice)


def _mark_when_made(watch: Watch, kind: type, method: str, is_made_now: Any = lambda made: True) -> None:
    make = getattr(kind, method)

    @functools.wraps(make)
    def mark_and_make(made: Any, *args: Any, **kwargs: Any) -> Any:
        is_seen = watch.is_on and is_made_now(made)
        setattr(made, _MADE_UNDER, ("invariant" if watch.covering else "audit") if is_seen else None)
        return make(made, *args, **kwargs)

    setattr(kind, method, mark_and_make)


def _notice_when_run(watch: Watch, kind: type, method: str, risk: str) -> None:
    run = getattr(kind, method)

    @functools.wraps(run)
    def notice_and_run(made: Any, *args: Any, **kwargs: Any) -> Any:
        made_under = getattr(made, _MADE_UNDER, None)
        if watch.is_on and made_under != "invariant" and (watch.covering or made_under is None):
            watch.notice(f"{kind.__name__}.{method}", risk)
        return run(made, *args, **kwargs)

    setattr(kind, method, notice_and_run)


def _watch_aot_compile(watch: Watch) -> None:
    kind = required(_INVARIANT, "torch._dynamo.aot_compile:AOTCompiledFunction")
    _mark_when_made(watch, kind, "__post_init__", is_freshly_compiled)
    _notice_when_run(
        watch,
        kind,
        "__call__",
        "aot_compile made it outside invariant, or in another process. Compile it inside",
    )


def _watch_aotinductor(watch: Watch) -> None:
    kind = required(_INVARIANT, "torch.export.pt2_archive._package:AOTICompiledModel")
    _notice_when_run(
        watch, kind, "__call__", "an AOTInductor package holds kernels of its own. Use torch.compile"
    )


def watch_code_past_the_dispatcher(watch: Watch) -> None:
    """The hooks stay for good, and say nothing while the watch is off."""
    for module in _GENERATED:
        after_import(module, functools.partial(_watch_generated_kernel, watch, module))
    after_import("torch._dynamo.aot_compile", functools.partial(_watch_aot_compile, watch))
    after_import("torch.export.pt2_archive._package", functools.partial(_watch_aotinductor, watch))
    _mark_when_made(watch, torch.cuda.CUDAGraph, "capture_begin")
    _notice_when_run(
        watch, torch.cuda.CUDAGraph, "replay", "it was captured outside invariant. Capture it inside"
    )
