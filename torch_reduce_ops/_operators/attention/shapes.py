"""Checks attention's arguments, and brings their shapes to four dims. Sizes may be symbolic."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype
from torch_reduce_ops._core.geometry import dense_strides
from torch_reduce_ops._core.operand import Operand, broadcast_shapes, broadcasts_to, check_same_device
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.rules import Call

from .problem import LARGEST_HEAD_ON_A_GPU

NAME = "scaled_dot_product_attention"
_LONGEST = 1 << 30  # Kernels count rows in 32 bits.


def _heads(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


class Shapes(NamedTuple):
    leading: tuple[int, ...]  # The result's dims before the queries. The last of them is the heads.
    key_heads: int

    @staticmethod
    def of(call: Call) -> Shapes:
        shapes = [tuple(each.shape) for each in call[:3]]
        heads, key_heads, value_heads = map(_heads, shapes)
        if call.enable_gqa:
            if min(map(len, shapes)) < 3:
                raise IndexError(f"redux::{NAME}: enable_gqa needs a dim of heads, but got shapes {shapes}")
            for name, each in (("key", key_heads), ("value", value_heads)):
                if known(each != heads) and (known(each == 0) or known(heads % each != 0)):
                    raise RuntimeError(
                        f"redux::{NAME}: Number of heads in {name} ({each}) must divide "
                        f"the number of heads in query ({heads})"
                    )
            shapes = [(*shape[:-3], heads, *shape[-2:]) for shape in shapes]
        leading = functools.reduce(
            functools.partial(broadcast_shapes, NAME), [shape[:-2] for shape in shapes]
        )
        return Shapes(leading, key_heads if known(key_heads == value_heads) else _heads((*leading, 0, 0)))

    def four_dims(self, tensor: Tensor, of_keys: bool = False) -> Tensor:
        """A view, unless batch dims do not merge, or keys and values differ in their heads."""
        batch, heads = self.leading[:-1], self.key_heads if of_keys else _heads((*self.leading, 0, 0))
        own = _heads(tensor.shape)
        if not (known(own == 1) or known(own == heads)):
            tensor = tensor.repeat_interleave(heads // own, -3)
        rest = heads, *tensor.shape[-2:]
        return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)

    def inputs(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Any]:
        if mask is not None:  # It stays broadcast over its heads, queries and keys.
            mask = torch.atleast_2d(mask)
            batch, rest = self.leading[:-1], (_heads(mask.shape), *mask.shape[-2:])
            mask = mask.expand(*batch, *rest).reshape(math.prod(batch), *rest)
        return [self.four_dims(query), self.four_dims(key, True), self.four_dims(value, True), mask]


def laid_out_as(like: Operand, shape: Sequence[int]) -> Operand:
    """Models keep heads inside rows. A result that does too needs no copy when they merge its heads."""
    if not (len(shape) == len(like.shape) == 4 and known(like.strides[1] < like.strides[2])):
        return Operand.contiguous(shape, like.dtype, like.device)
    not_empty: list[Any] = [torch.sym_max(size, 1) for size in shape]
    return Operand(tuple(shape), dense_strides(not_empty, (3, 1, 2, 0)), like.dtype, like.device)


def checked_result(call: Call) -> Operand:
    op, (query, key, value, mask) = f"redux::{NAME}", call[:4]
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"{op}: Expected query, key, and value to have the same dtype, "
            f"but got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    check_same_device(NAME, query, key, value, mask)
    on_gpu = query.device.type == "cuda"
    check_dtype(
        NAME, query.dtype, FLOATS[:3] if on_gpu else FLOATS, "a query on a GPU" if on_gpu else "a query"
    )
    shapes = [list(each.shape) for each in (query, key, value)]
    if min(map(len, shapes)) < 2:
        raise RuntimeError(f"{op}: Expected query, key, and value to all be at least 2 dimensional: {shapes}")
    if known(query.shape[-1] != key.shape[-1]) or known(key.shape[-2] != value.shape[-2]):
        raise RuntimeError(
            f"{op}: query and key need one head size, and key and value one length, but got {shapes}"
        )
    if on_gpu and any(known(each.shape[-1] > LARGEST_HEAD_ON_A_GPU) for each in (query, value)):
        raise RuntimeError(
            f"{op}: on a GPU the head size is at most {LARGEST_HEAD_ON_A_GPU}, but got shapes {shapes}"
        )
    leading = Shapes.of(call).leading
    rows = _heads((*leading, 0, 0)) * query.shape[-2], key.shape[-2]
    if any(type(each) is int and each > _LONGEST for each in rows):
        raise RuntimeError(
            f"{op}: a batch element has at most 2^30 keys, and queries in all its heads: {shapes}"
        )
    if mask:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError(
                f"{op}: Expected attn_mask dtype to be bool or float or to match query dtype, "
                f"but got {mask.dtype} and {query.dtype}"
            )
        scores = [*leading, query.shape[-2], key.shape[-2]]
        if not broadcasts_to(mask.shape, scores):
            raise RuntimeError(f"{op}: attn_mask of shape {list(mask.shape)} cannot be expanded to {scores}")
    return laid_out_as(query, (*leading, query.shape[-2], value.shape[-1]))


def scale_of(call: Call) -> Any:
    """With no dims to a head, all scores are 0."""
    return 1 / torch.sym_sqrt(torch.sym_max(call.query.shape[-1], 1)) if call.scale is None else call.scale
