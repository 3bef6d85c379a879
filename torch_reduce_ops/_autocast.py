"""Autocast kernels, for the reductions whose torch namesakes have them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._calls import call, parse_options
from ._reductions import Reduction
from ._torch_private import without_autocast

_IN_FLOAT32 = {"cuda": ("sum", "prod", "vector_norm"), "cpu": ("prod",)}


def _kernel(reduction: Reduction, device_type: str) -> Callable[..., torch.Tensor]:
    def kernel(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        options = parse_options(reduction, *args, **kwargs)
        if options.dtype is None and input.dtype in (torch.float16, torch.bfloat16):
            options = options._replace(dtype=torch.float32)
        with without_autocast(device_type):
            return call(reduction, input, options)

    return kernel


def autocast_kernels(reduction: Reduction) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    """Each dispatch key with its kernel."""
    for device_type, names in _IN_FLOAT32.items():
        if reduction.name in names:
            yield f"Autocast{device_type.upper()}", _kernel(reduction, device_type)
