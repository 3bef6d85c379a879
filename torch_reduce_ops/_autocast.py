"""Autocast kernels, for the reductions whose torch namesakes have them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._calls import call, parse_options
from ._reductions import Reduction
from ._torch_private import without_key

_IN_FLOAT32 = {"AutocastCUDA": ("sum", "prod", "vector_norm"), "AutocastCPU": ("prod",)}


def _kernel(reduction: Reduction, key: str) -> Callable[..., torch.Tensor]:
    def kernel(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        options = parse_options(reduction, *args, **kwargs)
        if options.dtype is None and input.dtype in (torch.float16, torch.bfloat16):
            options = options._replace(dtype=torch.float32)
        with without_key(getattr(torch.DispatchKey, key), "autocast"):
            return call(reduction, input, options)

    return kernel


def autocast_kernels(reduction: Reduction) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    """Each dispatch key with its kernel."""
    for key, names in _IN_FLOAT32.items():
        if reduction.name in names:
            yield key, _kernel(reduction, key)
