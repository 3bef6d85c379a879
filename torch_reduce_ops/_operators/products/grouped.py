"""The grouped product of a mixture of experts: one product per group, each bitwise equal to `matmul`.

As in `torch._grouped_mm`, `offsets[g]` is where group g ends. The operands' ranks say which dim is cut:

    input       other       result      the offsets cut
    (m, k)      (g, k, n)   (m, n)      the rows
    (g, m, k)   (k, n)      (m, n)      the columns
    (m, k)      (k, n)      (g, m, n)   the shared dim

In the first case, offsets of [2, 5] give `input[0:2] @ other[0]` followed by `input[2:5] @ other[1]`.
Rows and columns of the result past the last offset get zeros.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import TensorT

from .problem import Matrices, Product, Ragged, Strides
from .rules import ProductOperator
from .tf32 import rounds_to_tf32


class GroupedCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    other: TensorT
    offsets: TensorT


def _check_offsets(offsets: Tensor, length: int) -> None:
    if any(start > end for start, end in itertools.pairwise([0, *offsets.tolist(), length])):
        raise RuntimeError(f"grouped_mm: offsets must not decrease, nor pass {length}: {offsets.tolist()}")


def _matrices(buffer: str, operand: Operand) -> Matrices:
    """Describes an operand with the groups as its inner batch dim. A 2-D operand is shared by all groups."""
    group_stride = operand.strides[0] if len(operand.shape) == 3 else 0
    return Matrices(buffer, Strides(0, group_stride, *operand.strides[-2:]), operand.misalignment)


class GroupedMatmul(ProductOperator[GroupedCall[Any]]):
    name = "_grouped_matmul"
    parameters = "Tensor self, Tensor other, Tensor offsets"
    call_type = GroupedCall

    def results(self, call: GroupedCall[Operand]) -> Sequence[Operand]:
        left, right, offsets = call
        check_dtype(self.name, left.dtype, FLOATS)
        check_same_device(self.name, *call)
        ranks = tuple(len(operand.shape) for operand in call)
        if (
            ranks not in ((2, 3, 1), (3, 2, 1), (2, 2, 1))
            or (right.dtype, offsets.dtype) != (left.dtype, torch.int32)
            or not same_shape(left.shape[-1:], right.shape[-2:-1])
            or any(
                len(operand.shape) == 3 and not same_shape(operand.shape[:1], offsets.shape)
                for operand in call
            )
        ):
            layouts = ", ".join(f"{operand.dtype} {list(operand.shape)}" for operand in call)
            raise RuntimeError(
                f"grouped_mm: the operands and the int32 offsets do not suit each other: {layouts}"
            )
        batch = offsets.shape if ranks == (2, 2, 1) else ()
        return [Operand.contiguous((*batch, left.shape[-2], right.shape[-1]), left.dtype, left.device)]

    def plan(self, call: GroupedCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        (left, right, offsets), (out,) = call, results
        # These are the Product's outer, inner, rows, columns and depth.
        sizes = 1, offsets.shape[0], left.shape[-2], right.shape[-1], left.shape[-1]
        matrices = _matrices("left", left), _matrices("right", right), _matrices("out", out)
        ragged = Ragged.DEPTH if len(out.shape) == 3 else Ragged.ROWS
        tf32 = self.tf32 and rounds_to_tf32(out.dtype, left.shape[-1])
        product = Product(out.device, out.dtype, *sizes, *matrices, ragged=ragged, tf32=tf32)
        if len(left.shape) == 3:  # Kernels cannot cut columns, so cut the rows of the transposed product.
            product = product.transposed()
        if out.device.type == "cpu":  # On a GPU, a kernel checks the offsets with a device-side assertion.
            planner.add_check(_check_offsets, offsets, product.ragged_length)
        # Triton's kernel writes the zeros past the last offset itself, which saves a pass over the result.
        # With no groups, no kernel runs.
        writes_zeros = product.inner > 0 and planner.selector.backend_for(product) == "triton"
        if ragged is Ragged.ROWS and not writes_zeros:
            planner.fill(out, 0)
        if not offsets.dense_in([0]):
            offsets = planner.copy_of(offsets)
        # Even an empty product goes to a backend, since the `cpu` kernel must still refuse bad offsets.
        planner.solve(product, left=left, right=right, out=out, offsets=offsets)


for _tf32 in (False, True):
    register(GroupedMatmul(_tf32))
