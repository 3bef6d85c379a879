"""The rules of `matmul` and `linear`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import FLOATS, HALVES, autocast_to_narrow, check_dtype
from torch_reduce_ops._core.operand import (
    Operand,
    broadcast_shapes,
    broadcasts_to,
    check_same_device,
    same_shape,
)
from torch_reduce_ops._core.torch_private.dtensor import whole_along
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from ..broadcasting import sum_to_shape
from .plan import plan_product, with_unit_dim
from .problem import ProductProblem


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.redux.matmul.default(left, right)
    return product


def _as_rows(tensor: Tensor) -> Tensor:
    return whole_along(tensor, range(tensor.dim() - 1)).reshape(
        math.prod(tensor.shape[:-1]), tensor.shape[-1]
    )


def _summed_product(left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
    """`left.mT @ right`, summed over the batch dims that `shape` lacks."""
    if len(shape) == 2:  # One product, which is rounded once.
        return _matmul(_as_rows(left).mT, _as_rows(right))
    return sum_to_shape(_matmul(left.mT, right), shape)


class Products(Operator):
    kernels: Mapping[str, Planner] = kernels_in(__package__, ("triton", "cpu", "reference"))
    differentiable = True
    saved_inputs: tuple[str, ...]
    autocast_devices: tuple[str, ...] = ("cpu", "cuda")

    def factors(self, call: Call) -> tuple[Operand, Operand]:
        raise NotImplementedError

    def results(self, call: Call) -> Sequence[Operand]:
        op, inputs = f"redux::{self.name}", self.inputs(call)
        if not (inputs[0].shape and inputs[1].shape):
            ranks = " and ".join(f"{len(each.shape)}D" for each in inputs[:2])
            raise RuntimeError(f"{op}: both arguments need to be at least 1D, but they are {ranks}")
        left, right = self.factors(call)
        check_dtype(self.name, left.dtype, FLOATS)
        for each in filter(None, inputs):
            if each.dtype != left.dtype:
                raise RuntimeError(
                    f"{op}: expected operands of the same dtype, but got {left.dtype} and {each.dtype}"
                )
        check_same_device(self.name, *inputs)
        if not same_shape(left.shape[-1:], right.shape[-2:][:1]):
            shapes = " and ".join("x".join(map(str, each.shape[-2:])) for each in (left, right))
            raise RuntimeError(f"{op}: mat1 and mat2 shapes cannot be multiplied ({shapes})")
        batch = broadcast_shapes(self.name, left.shape[:-2], right.shape[:-2])
        shape = (*batch, *left.shape[-2:-1], *right.shape[1:][-1:])
        for bias in filter(None, inputs[2:]):
            if not broadcasts_to(bias.shape, shape):
                raise RuntimeError(
                    f"{op}: a bias of shape {list(bias.shape)} cannot be expanded to {list(shape)}"
                )
        return [Operand.contiguous(shape, left.dtype, left.device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        (left, right), (out,) = self.factors(call), results
        rest = [
            each and each._replace(shape=out.shape, strides=each.strides_as(out.shape))
            for each in self.inputs(call)[2:]
        ]
        if len(right.shape) == 1:
            right, out, *rest = (each and with_unit_dim(each, -1) for each in (right, out, *rest))
        if len(left.shape) == 1:
            left, out, *rest = (each and with_unit_dim(each, -2) for each in (left, out, *rest))
        return plan_product([left, right, *rest], out, choose)

    def why_not(self, backend: str, problem: ProductProblem) -> str | None:
        if backend == "reference" and problem.device.type == "cuda" and problem.product.element in HALVES:
            return "cannot repeat the tensor cores' arithmetic, which 16-bit products on a GPU use"
        return None

    def saved_for(self, call: Call, needed: Sequence[bool]) -> Sequence[str]:
        """A frozen weight then keeps no activation alive."""
        return [
            name for name, wanted in zip(self.saved_inputs, (needed[1], needed[0]), strict=True) if wanted
        ]

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        unbiased = self.with_inputs(call, [*self.inputs(call)[:2], *[None] * len(tangents[2:])])
        parts = [
            self(unbiased._replace(**{name: tangent}))
            for name, tangent in zip(self.saved_inputs, tangents, strict=False)
            if tangent is not None
        ]
        parts += [each.expand(results[0].shape).clone() for each in tangents[2:] if each is not None]
        return [sum(parts[1:], parts[0])]

    def autocast(self, call: Call) -> Call:
        return self.map_inputs(call, autocast_to_narrow)


class Matmul(Products):
    name = "matmul"
    parameters = "Tensor self, Tensor other"
    takes_out = True
    saved_inputs = ("input", "other")

    def factors(self, call: Call) -> tuple[Operand, Operand]:
        return call.input, call.other

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        (left, right), (grad,) = call, grads
        left_shape, right_shape = tuple(left.shape), tuple(right.shape)
        if len(right_shape) == 1:
            right_shape, grad = (*right_shape, 1), grad.unsqueeze(-1)
        if len(left_shape) == 1:
            left_shape, grad = (1, *left_shape), grad.unsqueeze(-2)
        of_left = of_right = None
        if needed[0]:
            right = right.view(right_shape)
            if len(left_shape) == 2 < grad.dim():
                of_left = _summed_product(grad.mT, right.mT, left_shape)
            else:
                of_left = sum_to_shape(_matmul(grad, right.mT), left_shape)
            of_left = of_left.view(left.shape)
        if needed[1]:
            of_right = _summed_product(left.view(left_shape), grad, right_shape).view(call.other.shape)
        return of_left, of_right

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        ranks = [each.dim() - has for each, has in zip(call, batched, strict=True)]
        if 0 in ranks:
            return super().vmap(call, batched, size)  # Which raises.
        factors = []
        for each, rank, has, unit in zip(call, ranks, batched, (-2, -1), strict=True):
            each = each.unsqueeze(unit) if rank == 1 else each
            factors.append(each[(slice(None), *[None] * (max(*ranks, 2) + 1 - each.dim()))] if has else each)
        return _matmul(*factors).squeeze(
            [unit for rank, unit in zip(ranks, (-2, -1), strict=True) if rank == 1]
        )


class Linear(Products):
    name = "linear"
    parameters = "Tensor self, Tensor weight, Tensor? bias=None"
    saved_inputs = ("input", "weight")

    def factors(self, call: Call) -> tuple[Operand, Operand]:
        shape, strides = call.weight[:2]
        if len(shape) > 2:
            raise RuntimeError(f"redux::linear: weight must have 1 or 2 dims, but has shape {list(shape)}")
        return call.input, call.weight._replace(shape=shape[::-1], strides=strides[::-1])

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        (input, weight, bias), (grad,) = call, grads
        wide = grad if len(weight.shape) == 2 else grad.unsqueeze(-1)
        return (
            _matmul(wide, torch.atleast_2d(weight)) if needed[0] else None,
            _matmul(_as_rows(wide).mT, _as_rows(input)).view(weight.shape) if needed[1] else None,
            sum_to_shape(grad, bias.shape) if needed[2] else None,
        )

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        fits = not any(batched[1:]) and call.input.dim() > 1
        return self(call) if fits else super().vmap(call, batched, size)


register(Matmul())
register(Linear())
