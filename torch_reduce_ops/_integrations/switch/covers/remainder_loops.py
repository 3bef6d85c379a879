"""Covers `glu`, `arange` and the fused optimizers, whose bits on the CPU depend on an element's position.

As in elementwise.py, torch's kernels take the last few elements of a loop by another formula than whole SIMD
vectors. These operators are not plainly elementwise, so each needs a cover of its own.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). If it returns NotImplemented, torch's own kernel takes the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, converted
from torch_reduce_ops._runtime.covers import CPU_KERNEL, FastPath, Function, covers, wraps_kernel

from .elementwise import LOOP_STEP

_ARANGE_PIECE_ELEMENTS = 1 << 17  # So many elements of a range are held in float64 at a time.

_FUSED_OPTIMIZERS = """
    _fused_adagrad_ _fused_adagrad_.tensor_lr _fused_adam_ _fused_adam_.tensor_lr
    _fused_adamw_ _fused_adamw_.tensor_lr _fused_sgd_ _fused_sgd_.tensor_lr
"""


@covers("glu")
def _glu(input: Tensor, dim: int = -1) -> Any:
    """Composes `glu` from `sigmoid`, which has a cover of its own, in at least float32."""
    if input.dim() == 0 or input.size(dim) % 2 or not input.numel():
        return NotImplemented
    value, gate = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    return (value * gate.sigmoid()).to(input.dtype)


@covers("glu_backward")
def _glu_backward(grad: Tensor, input: Tensor, dim: int) -> Any:
    if not input.numel():
        return NotImplemented
    value, gate = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    sigmoid = gate.sigmoid()
    return torch.cat([sigmoid * grad, (1 - sigmoid) * sigmoid * value * grad], dim).to(input.dtype)


@wraps_kernel("arange.start_out", CPU_KERNEL, fast_path=FastPath("arange"))
def _arange(original_kernel: Function, start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Any:
    """Makes element i `start + i * step` in float64, rounded once.

    torch's kernel computes each SIMD vector from that vector's first element, which it has already rounded.
    It is still called, to check the arguments and to give `out` its size.
    """
    original_kernel(start, end, step, out=out)
    if out.dtype not in FLOATS:
        return out
    are_integers = float(start).is_integer() and float(step).is_integer()
    # Integers up to 2 / eps are exact in this dtype, so torch's kernel has rounded nothing.
    if are_integers and max(abs(start), abs(end)) * torch.finfo(out.dtype).eps <= 2:
        return out
    flat = out if out.dim() == 1 else out.new_empty(out.numel())
    for first in range(0, len(flat), _ARANGE_PIECE_ELEMENTS):
        piece = flat[first : first + _ARANGE_PIECE_ELEMENTS]
        positions = torch.arange(first, first + len(piece), dtype=torch.int64, device="cpu")
        piece.copy_(converted(positions.double().mul_(step).add_(start), out.dtype))
    return out if flat is out else out.copy_(flat.view(out.shape))


@wraps_kernel(_FUSED_OPTIMIZERS, CPU_KERNEL)
def _fused_optimizer(original_kernel: Function, *tensor_lists: Sequence[Tensor], **options: Any) -> Any:
    """Splits each parameter's last few elements off, as one more parameter that is padded to a whole step.

    The lists are the parameters, their gradients and the optimizer's states. Each has a tensor for every
    parameter, or is empty. Except for SGD, the last list holds the step counts, which are not split.
    """
    parameters, has_step_counts = tensor_lists[0], "momentum" not in options
    if any(len(tensors) not in (0, len(parameters)) for tensors in tensor_lists):
        return original_kernel(*tensor_lists, **options)
    lists = [list(tensors) for tensors in tensor_lists]
    lists_to_split = [tensors for tensors in (lists[:-1] if has_step_counts else lists) if tensors]
    remainders_and_copies = []
    for index, parameter in enumerate(parameters):
        size = parameter.numel()
        vectorized = size - size % LOOP_STEP
        if vectorized == size or any(tensors[index].numel() != size for tensors in lists_to_split):
            continue
        for tensors in lists_to_split:
            flat = tensors[index].as_strided([size], [1])  # In the order of memory, as the kernel reads it.
            remainder, padded = flat[vectorized:], flat.new_ones(LOOP_STEP)
            remainders_and_copies.append((remainder, padded[: size - vectorized].copy_(remainder)))
            tensors[index] = flat[:vectorized]
            tensors.append(padded)
        if has_step_counts:
            lists[-1].append(lists[-1][index])
    original_kernel(*lists, **options)
    for remainder, copy in remainders_and_copies:
        remainder.copy_(copy)
    return None
