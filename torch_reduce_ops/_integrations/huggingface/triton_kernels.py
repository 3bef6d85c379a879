"""Notices the Triton kernels that a model launches by itself, such as those of Liger.

They bypass torch's dispatcher, and may be patched into any function of a model. Our own kernels and
Inductor's are launched in another way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_reduce_ops._core.swap import Swap, wrapped_attribute

from .calls import current_call, notice

# TRL's fused head takes each token in a program of its own, in tiles of one fixed size, with no atomics.
_SAFE_MODULES = {"trl.kernels.chunked_logprob"}


def _noticing(launch: Callable[..., Any]) -> Callable[..., Any]:
    def notice_and_launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if current_call() is not None and kernel.fn.__module__ not in _SAFE_MODULES:
            notice(
                f"triton::{kernel.fn.__name__}",
                f"it is a kernel of {kernel.fn.__module__}, whose bits may depend on the batch. "
                "Load the model without it",
            )
        return launch(kernel, *args, **kwargs)

    return notice_and_launch


def noticing_triton_kernels() -> Swap:
    """Returns the change to Triton, which the program must have imported."""
    from triton.runtime.jit import JITFunction

    return wrapped_attribute(JITFunction, "run", _noticing)
