"""Other CPU kernels of torch that take the last few elements of a loop by a formula of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, converted

from ..dispatcher import Function
from .cover import Level, covers, steers
from .elementwise import LOOP_STEP

_RANGE_PIECE = 1 << 17  # Elements of a range that are held in float64 at a time.


@covers("glu")
def _glu(input: Tensor, dim: int = -1) -> Any:
    if input.dim() == 0 or input.size(dim) % 2 or not input.numel():
        return NotImplemented
    value, gate = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    return (value * gate.sigmoid()).to(input.dtype)


@covers("glu_backward")
def _glu_backward(grad: Tensor, input: Tensor, dim: int) -> Any:
    if not input.numel():
        return NotImplemented
    value, gate = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    share = gate.sigmoid()
    return torch.cat([share * grad, (1 - share) * share * value * grad], dim).to(input.dtype)


@steers("arange.start_out", Level.CPU)
def _arange(torchs: Function, start: Any, end: Any, step: Any = 1, *, out: Tensor) -> Any:
    """Element i is `start + i * step` in float64, rounded. torch starts each vector from a rounded one."""
    torchs(start, end, step, out=out)
    if out.dtype not in FLOATS:
        return out
    are_integers = float(start).is_integer() and float(step).is_integer()
    if are_integers and max(abs(start), abs(end)) * torch.finfo(out.dtype).eps <= 2:  # Nothing was rounded.
        return out
    flat = out if out.dim() == 1 else out.new_empty(out.numel())
    for first in range(0, len(flat), _RANGE_PIECE):
        piece = flat[first : first + _RANGE_PIECE]
        places = torch.arange(first, first + len(piece), dtype=torch.int64, device="cpu")
        piece.copy_(converted(places.double().mul_(step).add_(start), out.dtype))
    return out if flat is out else out.copy_(flat.view(out.shape))


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1])


@steers(
    "_fused_adam_ _fused_adam_.tensor_lr _fused_adamw_ _fused_adamw_.tensor_lr "
    "_fused_sgd_ _fused_sgd_.tensor_lr",
    Level.CPU,
)
@steers("_fused_adagrad_ _fused_adagrad_.tensor_lr", Level.CPU)
def _fused_optimizer(torchs: Function, *lists: Sequence[Tensor], **options: Any) -> None:
    """Each parameter's last few elements become a parameter of their own, padded to a whole vector.

    The lists have a tensor for each parameter, or are empty. All but SGD have the step counts as the last.
    """
    has_steps, count = "momentum" not in options, len(lists[0])
    if any(len(each) not in (0, count) for each in lists):
        return torchs(*lists, **options)  # type: ignore[no-any-return]
    given, padded = [list(each) for each in lists], []
    states = [each for each in (given[:-1] if has_steps else given) if each]
    for at in range(count):
        size = lists[0][at].numel()
        whole = size - size % LOOP_STEP
        if whole == size or any(each[at].numel() != size for each in states):
            continue
        for each in states:
            memory = _memory_of(each[at])
            copy = memory.new_ones(LOOP_STEP)
            padded.append((memory[whole:], copy[: size - whole].copy_(memory[whole:])))
            each[at] = memory[:whole]
            each.append(copy)
        if has_steps:
            given[-1].append(given[-1][at])
    torchs(*given, **options)
    for tail, copy in padded:
        tail.copy_(copy)
    return None
