"""Collapses a product's batch dims to two, with copies of its operands where it must."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.rules import Planner

from .problem import Matrices, Product, ProductProblem


def with_unit_dim(operand: Operand, dim: int) -> Operand:
    """As `unsqueeze`, for a negative dim."""
    at = len(operand.shape) + 1 + dim
    shape, strides = operand[:2]
    return operand._replace(shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))


def _shapes(operands: Sequence[Operand | None]) -> list[tuple[int, ...]]:
    """Of each operand, once it is broadcast."""
    left, right, *rest = operands
    assert left and right and rest[-1]
    shape = tuple(rest[-1].shape)
    return [(*shape[:-2], *each.shape[-2:]) for each in (left, right)] + [shape] * len(rest)


def _product(operands: Sequence[Operand | None], element: Operand) -> Product | None:
    shapes = _shapes(operands)
    strides = [
        each.strides_as(shape) if each else [0] * len(shape)
        for each, shape in zip(operands, shapes, strict=True)
    ]
    *batch, rows, columns = shapes[-1]
    dims = collapse(zip(batch, *strides, strict=False))
    # Where the right operand is shared, a batch of matrices may be one tall matrix.
    down = (rows, *(0 if place == 1 else each[-2] for place, each in enumerate(strides)))
    if dims and dims[-1][2] == 0 and len(merged := collapse([dims[-1], down])) == 1:
        dims, down = dims[:-1], merged[0]
    if len(dims) > 2:
        return None
    outer, inner = [(1, *[0] * len(operands))] * (2 - len(dims)) + dims
    found = [
        Matrices(
            place if each else -1, outer[place + 1], inner[place + 1], down[place + 1], strides[place][-1]
        )
        for place, each in enumerate(operands)
    ]
    right, bias = found[1]._replace(row_stride=strides[1][-2]), found[2] if len(found) > 3 else Matrices(-1)
    sizes = outer[0], inner[0], down[0], columns, shapes[0][-1]
    return Product(element.dtype, *sizes, found[0], right, bias, found[-1])


def _through_copies(run: Callable[..., None], operands: Sequence[Operand | None]) -> Callable[..., None]:
    shapes = _shapes(operands)

    def copy_and_run(*tensors: Tensor | None) -> None:
        views = [
            each.detach().as_strided(operand.shape, operand.strides).expand(shape) if operand else None  # type: ignore[union-attr]
            for each, operand, shape in zip(tensors, operands, shapes, strict=True)
        ]
        copies = [None if each is None else each.new_empty(each.shape).copy_(each) for each in views]
        run(*copies)
        views[-1].copy_(copies[-1])  # type: ignore[union-attr, arg-type]

    return copy_and_run


def plan_product(operands: Sequence[Operand | None], out: Operand, choose: Planner) -> Kernel:
    """`operands` are the left and right matrices, and a place for a bias if the operator has one."""
    given: Sequence[Operand | None] = [*operands, out]
    if math.prod(out.shape) == 0:  # An override is checked all the same.
        one = Matrices(0)
        choose(ProductProblem(out.device, Product(out.dtype, 1, 1, 1, 1, 1, one, one, one, one), (0,)))
        return Kernel("none (empty)", lambda *tensors: None)
    used, product = given, _product(given, out)
    if product is None:
        pairs = zip(given, _shapes(given), strict=True)
        used = [each and Operand.contiguous(shape, out.dtype, out.device) for each, shape in pairs]
        product = _product(used, out)
    assert product
    kernel = choose(
        ProductProblem(out.device, product, tuple(each.misalignment if each else 0 for each in used))
    )
    if used is given:
        return kernel
    return Kernel(f"{kernel.name}, with copied operands", _through_copies(kernel.run, given))
