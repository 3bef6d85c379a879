"""The grouped product of a mixture of experts: one product for each group, with `matmul`'s bits.

As in `torch._grouped_mm`, the offsets end the groups. They cut the rows of a left matrix, the columns of a
right one, or the shared dim of two. Rows and columns past the last offset get zeros.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import FLOATS, check_dtype
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._runtime.preference import use_backend
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner

from .problem import Matrices, Product, ProductProblem, Ragged
from .rules import Products


def _in_turn(backend: str) -> Planner:
    """For a backend that can read the offsets on the host."""

    @use_backend(backend)
    def run(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
        left, right, ends = left.detach(), right.detach(), offsets.tolist()
        for group, part in enumerate(map(slice, [0, *ends], ends)):
            if left.dim() == right.dim():
                torch.ops.redux.matmul.out(left[:, part], right[part], out=out[group])
            elif left.dim() == 2:
                torch.ops.redux.matmul.out(left[part], right[group], out=out[part])
            else:
                torch.ops.redux.matmul.out(left[group], right[:, part], out=out[:, part])

    return lambda problem: Kernel("one product for each group", run)


class GroupedMatmul(Operator):
    name = "_grouped_matmul"
    parameters = "Tensor self, Tensor other, Tensor offsets"
    kernels: Mapping[str, Planner] = {
        **Products.kernels,
        "cpu": _in_turn("cpu"),
        "reference": _in_turn("reference"),
    }
    why_not = Products.why_not  # type: ignore[assignment]

    def results(self, call: Call) -> Sequence[Operand]:
        left, right, offsets = call
        check_dtype(self.name, left.dtype, FLOATS)
        check_same_device(self.name, *call)
        ranks = sorted(len(each.shape) for each in call)
        if (
            ranks not in ([1, 2, 2], [1, 2, 3])
            or (left.dtype, offsets.dtype, len(offsets.shape)) != (right.dtype, torch.int32, 1)
            or not same_shape(left.shape[-1:], right.shape[-2:-1])
            or any(len(each.shape) == 3 and not same_shape(each.shape[:1], offsets.shape) for each in call)
        ):
            given = ", ".join(f"{each.dtype} {list(each.shape)}" for each in call)
            raise RuntimeError(
                f"grouped_mm: the operands and the int32 offsets do not suit each other: {given}"
            )
        shape = *offsets.shape[: ranks[2] == 2], left.shape[-2], right.shape[-1]
        return [Operand.contiguous(shape, left.dtype, left.device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        (left, right, offsets), (out,) = call, results

        def matrices(place: int, operand: Operand) -> Matrices:
            return Matrices(place, 0, *(0, *operand.strides)[-3:])

        sizes = 1, offsets.shape[0], left.shape[-2], right.shape[-1], left.shape[-1]
        product = Product(
            left.dtype, *sizes, matrices(0, left), matrices(1, right), Matrices(-1), matrices(3, out)
        )
        product = product.transposed() if len(left.shape) == 3 else product
        ragged, length = (Ragged.DEPTH, product.depth) if len(out.shape) == 3 else (Ragged.ROWS, product.rows)
        kernel = choose(
            ProductProblem(out.device, product, tuple(each.misalignment for each in (*call, out)), ragged)
        )

        def run(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
            # On a GPU the kernel asserts it.
            if offsets.is_cpu and any(a > b for a, b in itertools.pairwise([0, *offsets.tolist(), length])):
                raise RuntimeError(
                    f"grouped_mm: offsets must not decrease, nor pass {length}: {offsets.tolist()}"
                )
            if ragged is Ragged.ROWS:
                out.zero_()
            if out.numel() and len(offsets):
                kernel.run(left, right, offsets.contiguous(), out)

        return Kernel(kernel.name, run)


register(GroupedMatmul())
