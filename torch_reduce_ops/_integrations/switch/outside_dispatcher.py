"""Notices code that bypasses torch's dispatcher, so that `invariant` can neither fix its bits nor see it.

There are two sorts. One is a kernel that the compiler generates for a higher-order operator. The other is a
*recording* that was made outside `invariant`: a CUDA graph, a function from `aot_compile`, or an AOTInductor
package. Both are reported to the `Watch`, which warns, raises or tells an audit. Its `covering` is true under
`invariant`, and its `is_on` under either `invariant` or `audit`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_reduce_ops._core.after_import import after_import
from torch_reduce_ops._core.torch_private import compiler
from torch_reduce_ops._core.torch_private.lookup import required

from ..notices import Watch

_FEATURE = "invariant and audit"

# The compiler writes these operators' kernels itself. In eager code they only call operators whose bits
# `invariant` fixes. The keys are the modules that define them.
_HIGHER_ORDER_OPERATORS = {
    "torch._higher_order_ops.flex_attention": "flex_attention",
    "torch._higher_order_ops.associative_scan": "associative_scan_op",
}

# The attribute that says how a recording was made: under "invariant", under "audit", or None for neither.
_MADE_UNDER = "_torch_reduce_ops_made_under"


def _watch_higher_order_operator(watch: Watch, module: str, name: str) -> None:
    operator = required(_FEATURE, f"{module}:{name}")

    def notice() -> None:
        if compiler.is_compiling_here():
            risk = "once it is compiled, its bits may depend on the batch and on the length"
            watch.notice(f"higher_order::{operator.name()}", risk)

    compiler.before_tracing(operator, notice)


def _mark_when_made(
    watch: Watch, cls: type, method: str, is_new: Callable[[Any], bool] = lambda recording: True
) -> None:
    """Patches the method that makes a recording, so that it sets the recording's `_MADE_UNDER`.

    `is_new` returns False for a recording that was loaded from elsewhere, which then counts as made under
    neither.
    """
    original = getattr(cls, method)

    @functools.wraps(original)
    def mark_and_make(recording: Any, *args: Any, **kwargs: Any) -> Any:
        mode = "invariant" if watch.covering else "audit"
        setattr(recording, _MADE_UNDER, mode if watch.is_on and is_new(recording) else None)
        return original(recording, *args, **kwargs)

    setattr(cls, method, mark_and_make)


def _notice_when_run(watch: Watch, cls: type, method: str, risk: str) -> None:
    """Patches the method that runs a recording, to report one that was not made under `invariant`.

    An audit does not report one that was made under an audit, whose operators were seen at that time.
    """
    original = getattr(cls, method)

    @functools.wraps(original)
    def notice_and_run(recording: Any, *args: Any, **kwargs: Any) -> Any:
        made_under = getattr(recording, _MADE_UNDER, None)
        if watch.is_on and made_under != "invariant" and (watch.covering or made_under is None):
            watch.notice(f"{cls.__name__}.{method}", risk)
        return original(recording, *args, **kwargs)

    setattr(cls, method, notice_and_run)


def _watch_aot_compile(watch: Watch) -> None:
    cls = required(_FEATURE, "torch._dynamo.aot_compile:AOTCompiledFunction")
    risk = "aot_compile made it outside invariant, or in another process. Compile it inside"
    _mark_when_made(watch, cls, "__post_init__", compiler.is_freshly_compiled)
    _notice_when_run(watch, cls, "__call__", risk)


def _watch_aotinductor(watch: Watch) -> None:
    cls = required(_FEATURE, "torch.export.pt2_archive._package:AOTICompiledModel")
    risk = "an AOTInductor package holds kernels of its own. Use torch.compile"
    _notice_when_run(watch, cls, "__call__", risk)


def watch_code_outside_the_dispatcher(watch: Watch) -> None:
    """Installs each hook once its part of torch is imported. The hooks do nothing while `watch` is off."""
    for module, name in _HIGHER_ORDER_OPERATORS.items():
        after_import(module, functools.partial(_watch_higher_order_operator, watch, module, name))
    after_import("torch._dynamo.aot_compile", functools.partial(_watch_aot_compile, watch))
    after_import("torch.export.pt2_archive._package", functools.partial(_watch_aotinductor, watch))
    risk = "it was captured outside invariant. Capture it inside"
    _mark_when_made(watch, torch.cuda.CUDAGraph, "capture_begin")
    _notice_when_run(watch, torch.cuda.CUDAGraph, "replay", risk)
