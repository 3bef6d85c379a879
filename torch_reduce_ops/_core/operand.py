"""`Operand`, which is all that planning knows of a tensor, and the checks of shapes that operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .geometry import VECTOR_BYTES, contiguous_strides, dense_strides
from .overlap import byte_span
from .torch_private.compiler import known


class Operand(NamedTuple):
    """A tensor's layout, without its data. Its sizes are symbolic while a compiler traces.

    In a program (the steps of one call, see program.py) it also says where the tensor lies. `buffer` names
    one of the call's tensors or its scratch memory, and `offset_bytes` is the position in that buffer.

    Below, `known(condition)` is the condition itself, or False if it depends on data that a compiler cannot
    see.
    """

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # The address modulo VECTOR_BYTES.
    buffer: str = ""
    offset_bytes: int = 0  # From the buffer's first element.

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Operand:
        """Returns a row-major layout. As in torch, a size of 0 counts as 1 in the strides."""
        not_empty: list[Any] = [size or 1 if type(size) is int else torch.sym_max(size, 1) for size in shape]
        return Operand(tuple(shape), contiguous_strides(not_empty), dtype, device)

    @staticmethod
    def of(tensor: torch.Tensor) -> Operand:
        """Returns a tensor's layout. It does not read the address, so `misalignment` is left at 0."""
        return Operand(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def span_bytes(self) -> int:
        """The distance from its first byte to just past its last."""
        return byte_span((self.shape, self.strides, self.dtype.itemsize))

    @property
    def dense_strides(self) -> tuple[int, ...]:
        """The strides of a copy without gaps, whose dims lie in memory in the same order as this tensor's."""
        return dense_strides(self.shape, sorted(range(len(self.shape)), key=lambda dim: self.strides[dim]))

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Operand:
        """Returns another view of the same memory, which starts `offset` elements after this one."""
        offset_bytes = offset * self.dtype.itemsize
        return self._replace(
            shape=tuple(shape),
            strides=tuple(strides),
            misalignment=(self.misalignment + offset_bytes) % VECTOR_BYTES,
            offset_bytes=self.offset_bytes + offset_bytes,
        )

    def view(self, *shape: int) -> Operand:
        """Returns a contiguous view of this shape. The operand must be contiguous itself."""
        return self.as_strided(shape, contiguous_strides(shape))

    def permute(self, dims: Sequence[int]) -> Operand:
        return self.as_strided([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def narrow(self, dim: int, start: int, length: int) -> Operand:
        shape = list(self.shape)
        shape[dim] = length
        return self.as_strided(shape, self.strides, start * self.strides[dim])

    def expand(self, shape: Sequence[int]) -> Operand:
        return self.as_strided(shape, self.strides_as(shape))

    def strides_as(self, shape: Sequence[int]) -> list[int]:
        """Returns its strides when it is broadcast to `shape`."""
        extra = len(shape) - len(self.shape)
        own = zip(self.shape, self.strides, shape[extra:], strict=True)
        return [0] * extra + [0 if known(n == 1) and not known(to == 1) else stride for n, stride, to in own]

    def dense_in(self, fastest_first: Sequence[int]) -> bool:
        """Whether its elements fill their memory without gaps, with the dims in this order."""
        expected = dense_strides(self.shape, fastest_first)
        return all(
            known(size == 1) or known(stride == wanted)
            for size, stride, wanted in zip(self.shape, self.strides, expected, strict=True)
        )


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether the shapes agree. Sizes that depend on data count as equal, and are checked at run time."""
    return len(a) == len(b) and not any(known(x != y) for x, y in zip(a, b, strict=True))


def broadcast_shapes(op: str, left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape that both broadcast to, or raises torch's error. Sizes may be symbolic."""
    rank = max(len(left), len(right))
    shape = []
    padded = ([1] * (rank - len(sizes)) + list(sizes) for sizes in (left, right))
    for dim, (a, b) in enumerate(zip(*padded, strict=True)):
        if known(a == 1) or known(b == 1):
            shape.append(b if known(a == 1) else a)
            continue
        if known(a != b):
            raise RuntimeError(
                f"redux::{op}: The size of tensor a ({a}) must match the size of tensor b ({b}) "
                f"at non-singleton dimension {dim}"
            )
        if not known(a == b):
            torch._check(a == b)
        shape.append(a)
    return tuple(shape)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` can be broadcast to `target`. Sizes that depend on data are assumed to fit."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and not any(known(a != 1) and known(a != b) for a, b in pairs)


def check_same_device(op: str, *operands: Operand | None) -> None:
    devices = [operand.device for operand in operands if operand]
    if len(set(devices)) > 1:
        raise RuntimeError(f"redux::{op}: Expected all tensors to be on the same device, but found {devices}")


def check_out(op: str, out: Operand, result: Operand) -> None:
    """Raises unless the caller's `out` has the result's shape, dtype and device."""
    shape, dtype, device = result.shape, result.dtype, result.device
    if not same_shape(out.shape, shape):
        raise RuntimeError(
            f"redux::{op}: out has shape {list(out.shape)}, but the result has {list(shape)}; "
            "out is never resized"
        )
    if out.dtype != dtype:
        raise RuntimeError(f"redux::{op}: Expected out tensor to have dtype {dtype}, but got {out.dtype}")
    if out.device != device:
        raise RuntimeError(f"redux::{op}: Expected out tensor to have device {device}, but got {out.device}")
