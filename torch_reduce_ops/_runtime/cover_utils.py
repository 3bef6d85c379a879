"""Helpers for writing covers. `covers.py` has their registry.

A *cover* stands in for one of torch's operators under `invariant`, and makes its bits reproducible, usually
by computing it from our operators.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import FLOATS, INTEGERS
from .._core.torch_private.compiler import has_own_dispatch, known
from .._core.torch_private.dtensor import is_dtensor

_SUPPORTED_DTYPES = frozenset((*FLOATS, *INTEGERS, torch.bool))


def tensors_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Returns the tensors among a call's arguments, including those in lists."""
    tensors = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, (list, tuple)):
            tensors += tensors_in(argument, {})
    return tensors


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is strided and unnamed, and has a device and a dtype that our operators take."""
    is_named = hasattr(tensor, "has_names") and tensor.has_names()  # Newer versions of torch have no names.
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    has_our_device = tensor.is_cpu or tensor.is_cuda
    return is_strided and has_our_device and tensor.dtype in _SUPPORTED_DTYPES and not is_named


def is_supported(tensor: Tensor) -> bool:
    """Whether a cover may give a tensor to our operators: it is dense, and either plain or a DTensor.

    Any other subclass calls torch's operator again on the tensors that it holds, and that call is covered.
    """
    return is_dense(tensor) and (not has_own_dispatch(tensor) or is_dtensor(tensor))


def has_floats(tensors: Sequence[Tensor], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call has a float or complex tensor, or asks for such a result."""
    dtypes = *(tensor.dtype for tensor in tensors), kwargs.get("dtype")
    return any(dtype is not None and (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd records a call on these tensors."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def will_be_saved(*tensors: Tensor | None) -> bool:
    """Whether an eager call on these tensors saves some of them for its backward.

    Where torch's own operator saves a copy, a program may edit the tensor before the backward, so a cover
    must copy it too. A compiler has turned such edits into new tensors already.
    """
    return needs_gradient(*tensors) and not torch.compiler.is_compiling()


def write_results(returned: Any, targets: Sequence[Tensor], call_torch: Callable[[], Any]) -> Any:
    """Finishes an in-place or `out=` call, by copying what the functional form has returned into `targets`.

    If a target does not suit its result, `call_torch` first runs torch's kernel, which resizes or refuses it.
    """
    results = returned if isinstance(returned, tuple) else (returned,)
    if any(
        (target.shape, target.dtype, target.device) != (result.shape, result.dtype, result.device)
        for target, result in zip(targets, results, strict=True)
    ):
        call_torch()
    written = tuple(map(Tensor.copy_, targets, results))
    return written if isinstance(returned, tuple) else written[0]


def unexpanded(tensor: Tensor, keep_dim: int | None = None) -> Tensor:
    """Returns a view with one element along each dim that `expand` has made, except along `keep_dim`."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if dim != keep_dim and known(stride == 0) and known(size > 1):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
