"""Checks a call's dims and shapes as torch does, and gives the result's. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ._dtypes import FLOATS, INTEGERS, check_dtype
from ._geometry import dense_strides
from ._overlap import byte_span
from ._problem import Combine
from ._reductions import Reduction, Result
from ._torch_private import known

Dims = int | Sequence[int] | None
_MOST_DIMS = 64


def reduced_dims(reduction: Reduction, rank: int, dim: Dims) -> tuple[int, ...]:
    """Ascending and not negative. A 0-d tensor takes dim 0 and -1, and has nothing to reduce."""
    if rank > _MOST_DIMS:
        raise RuntimeError(
            f"redux::{reduction.name}: only tensors with up to {_MOST_DIMS} dims are supported"
        )
    given = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    if not given and (dim is None or reduction.result is not Result.TRUTH):
        return tuple(range(rank))
    limit = max(rank, 1)
    dims: list[int] = []
    for each in map(int, given):
        if not -limit <= each < limit:
            raise IndexError(
                f"redux::{reduction.name}: Dimension out of range "
                f"(expected to be in range of [{-limit}, {limit - 1}], but got {each})"
            )
        if each % limit in dims:
            raise RuntimeError(
                f"redux::{reduction.name}: dim {each % limit} appears multiple times in the list of dims"
            )
        dims.append(each % limit)
    return tuple(sorted(dims)) if rank else ()


def _check_not_empty(reduction: Reduction, shape: Sequence[int], dims: Sequence[int], dim: Dims) -> None:
    empty = [each for each in dims if known(shape[each] == 0)]
    if not empty:
        return
    op = f"redux::{reduction.name}"
    if reduction.takes_ord:
        raise RuntimeError(
            f"{op}: cannot compute the inf norm over the empty dim {empty[0]}: it has no identity"
        )
    if dim is None or (isinstance(dim, Sequence) and not dim):
        error = IndexError if reduction.result is Result.INDEX else RuntimeError
        raise error(f"{op}: Expected reduction dim to be specified for input.numel() == 0")
    raise IndexError(f"{op}: Expected reduction dim {empty[0]} to have non-zero size")


class ReducedShape(NamedTuple):
    dims: tuple[int, ...]
    shape: tuple[int, ...]


def reduced_shape(
    reduction: Reduction, shape: Sequence[int], dim: Dims, keepdim: bool, ord: float
) -> ReducedShape:
    dims = reduced_dims(reduction, len(shape), dim)
    if reduction.steps(ord)[1] in (Combine.MAX, Combine.MIN, Combine.ARGMAX, Combine.ARGMIN):
        _check_not_empty(reduction, shape, dims, dim)
    kept = (1 if each in dims else size for each, size in enumerate(shape) if keepdim or each not in dims)
    return ReducedShape(dims, tuple(kept))


Signature = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device, int]
"""All that a plan needs to know of a tensor: an Operand's fields, then its address modulo 16."""


class Operand(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Operand:
        return Operand(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def span_bytes(self) -> int:
        return byte_span((self.shape, self.strides, self.dtype.itemsize))

    def strides_as(self, shape: Sequence[int]) -> list[int]:
        """Its strides when broadcast to `shape`."""
        extra = len(shape) - len(self.shape)
        own = zip(self.shape, self.strides, shape[extra:], strict=True)
        return [0] * extra + [0 if known(n == 1) and not known(to == 1) else stride for n, stride, to in own]

    def dense_in(self, fastest_first: Sequence[int]) -> bool:
        expected = dense_strides(self.shape, fastest_first)
        return all(
            known(size == 1) or known(stride == wanted)
            for size, stride, wanted in zip(self.shape, self.strides, expected, strict=True)
        )


def _broadcast(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(left), len(right))
    shape = []
    padded = ([1] * (rank - len(each)) + list(each) for each in (left, right))
    for dim, (a, b) in enumerate(zip(*padded, strict=True)):
        if known(a == 1) or known(b == 1):
            shape.append(b if known(a == 1) else a)
            continue
        message = (
            "redux::add: The size of tensor a ({}) must match the size of tensor b ({}) "
            "at non-singleton dimension {}"
        )
        if known(a != b):
            raise RuntimeError(message.format(a, b, dim))
        if not known(a == b):
            torch._check(a == b)
        shape.append(a)
    return tuple(shape)


def _dim_order(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """Fastest first, by torch's rule: the first operand with a view on two dims orders them."""

    def slower(a: int, b: int) -> bool | None:
        for strides in operands:
            if known(strides[a] == 0) or known(strides[b] == 0):
                continue
            if known(strides[a] < strides[b]):
                return False
            if known(strides[a] > strides[b]) or known(shape[a] > shape[b]):
                return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = slower(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is not None:
                break
    return order


def _add_strides(shape: Sequence[int], left: Operand, right: Operand) -> tuple[int, ...]:
    row_major = list(reversed(range(len(shape))))
    not_empty: list[Any] = [torch.sym_max(size, 1) for size in shape]
    same_shape = len(left.shape) == len(right.shape) and all(
        known(a == b) for a, b in zip(left.shape, right.shape, strict=True)
    )
    if same_shape:
        if any(known(size == 0) for size in shape) or (
            left.dense_in(row_major) and right.dense_in(row_major)
        ):
            return dense_strides(not_empty, row_major)
        channels_last = [1, 3, 2, 0]
        if len(shape) == 4 and left.dense_in(channels_last) and right.dense_in(channels_last):
            return dense_strides(shape, channels_last)
        if all(known(a == b) for a, b in zip(left.strides, right.strides, strict=True)):
            moving = [dim for dim in row_major if not known(shape[dim] == 1)]
            order = _dim_order([shape[dim] for dim in moving], [[left.strides[dim] for dim in moving]])
            if left.dense_in([moving[each] for each in order]):
                return tuple(left.strides)
    order = _dim_order(shape, [left.strides_as(shape), right.strides_as(shape)])
    return dense_strides(not_empty if order == row_major else shape, order)


def add_dtype(left: Operand, right: Operand) -> torch.dtype:
    for operand in (left, right):
        check_dtype("add", operand.dtype, INTEGERS + FLOATS)
    if bool(left.shape) == bool(right.shape):
        return torch.promote_types(left.dtype, right.dtype)
    # A 0-d tensor decides only if it is a float and the other is not.
    tensor, scalar = (left, right) if left.shape else (right, left)
    return scalar.dtype if scalar.dtype in FLOATS and tensor.dtype not in FLOATS else tensor.dtype


def add_result(left: Operand, right: Operand) -> Operand:
    dtype = add_dtype(left, right)
    devices = {each.device for each in (left, right) if each.shape or each.device.type != "cpu"}
    if len(devices) > 1:
        raise RuntimeError(
            "redux::add: Expected all tensors to be on the same device, "
            f"but found at least two devices, {left.device} and {right.device}"
        )
    shape = _broadcast(left.shape, right.shape)
    return Operand(shape, _add_strides(shape, left, right), dtype, devices.pop() if devices else left.device)


def check_out(op: str, out: Operand, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    if len(out.shape) != len(shape) or any(known(a != b) for a, b in zip(out.shape, shape, strict=True)):
        raise RuntimeError(
            f"redux::{op}: out has shape {list(out.shape)}, but the result has {list(shape)}; "
            "out is never resized"
        )
    if out.dtype != dtype:
        raise RuntimeError(f"redux::{op}: Expected out tensor to have dtype {dtype}, but got {out.dtype}")
    if out.device != device:
        raise RuntimeError(f"redux::{op}: Expected out tensor to have device {device}, but got {out.device}")
