"""For code that looks at a tensor's values: whether it may, and which entries a mask has hidden."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._core.torch_private.autograd import transforms_are_active
from torch_reduce_ops._operators.attention.problem import HIGHEST_HIDING_ENTRY


def is_hidden(scores: Tensor) -> Tensor:
    """Returns which entries of a float mask, or of scores that it was added to, are hidden."""
    return scores <= HIGHEST_HIDING_ENTRY


def may_read(tensor: Tensor) -> bool:
    """Whether the host may wait for a tensor's values, which it cannot while code is traced or captured."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or transforms_are_active()
        or type(tensor) not in (Tensor, torch.nn.Parameter)  # A subclass may be fake, or lie on other ranks.
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
