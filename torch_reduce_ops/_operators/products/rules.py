"""Defines the operators `matmul` and `linear`: their schemas, checks, derivatives and `vmap` rules.

Each is a subclass of `Operator` (`_runtime/rules.py`). The two tensors that are multiplied are its *factors*.
Checking and planning see each tensor as an `Operand`, which is its layout without its data.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import FLOATS, autocast_to_narrow, check_dtype
from torch_reduce_ops._core.operand import (
    Operand,
    broadcast_shapes,
    broadcasts_to,
    check_same_device,
    same_shape,
)
from torch_reduce_ops._core.torch_private.dtensor import gathered_along
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import CallT, Operator, TensorT, kernels_in

from ..broadcasting import sum_to_shape
from . import cublaslt
from .plan import plan_product
from .problem import Arithmetic, Product
from .tf32 import operator_for, tf32_name


class MatmulCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    other: TensorT


class LinearCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    weight: TensorT
    bias: TensorT | None


def _as_rows(tensor: Tensor) -> Tensor:
    """Flattens all dims but the last into the rows of one matrix. A DTensor first gathers those dims."""
    gathered = gathered_along(tensor, range(tensor.dim() - 1))
    return gathered.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class ProductOperator(Operator[CallT]):
    """What all products share. By default a call has `matmul`'s two factors, and perhaps a bias."""

    kernels = kernels_in(__package__, ("cublaslt", "triton", "cpu", "reference"))
    factor_names: tuple[str, str]  # The parameters that are the left and the right factor.
    bias_name: str | None = None

    def __init__(self, tf32: bool) -> None:
        """With `tf32`, this is the private operator that rounds its factors to TF32 (see tf32.py)."""
        self.tf32 = tf32
        if tf32:
            self.name, self.takes_out = tf32_name(self.name), False

    def factors(self, call: CallT) -> tuple[Operand, Operand]:
        """Returns the factors as `matmul` would take them. A subclass may check or transpose them."""
        left_name, right_name = self.factor_names
        return getattr(call, left_name), getattr(call, right_name)

    def bias(self, call: CallT) -> Operand | None:
        return getattr(call, self.bias_name) if self.bias_name else None

    def results(self, call: CallT) -> Sequence[Operand]:
        """Checks the call, and returns the layout of its result."""
        op, inputs = f"redux::{self.name}", self.tensors(call)
        ranks = [len(inputs[name].shape) for name in self.factor_names]
        if 0 in ranks:
            raise RuntimeError(
                f"{op}: both arguments need to be at least 1D, but they are {ranks[0]}D and {ranks[1]}D"
            )
        (left, right), bias = self.factors(call), self.bias(call)
        check_dtype(self.name, left.dtype, FLOATS)
        for operand in inputs.values():
            if operand.dtype != left.dtype:
                raise RuntimeError(
                    f"{op}: expected operands of the same dtype, but got {left.dtype} and {operand.dtype}"
                )
        check_same_device(self.name, *inputs.values())
        # A vector has no dim of rows on the left, and no dim of columns on the right.
        rows, columns = left.shape[-2:-1], right.shape[-1:] if len(right.shape) > 1 else ()
        if not same_shape(left.shape[-1:], right.shape[-2:-1] or right.shape):
            shapes = " and ".join("x".join(map(str, factor.shape[-2:])) for factor in (left, right))
            raise RuntimeError(f"{op}: mat1 and mat2 shapes cannot be multiplied ({shapes})")
        shape = (*broadcast_shapes(self.name, left.shape[:-2], right.shape[:-2]), *rows, *columns)
        if bias and not broadcasts_to(bias.shape, shape):
            raise RuntimeError(
                f"{op}: a bias of shape {list(bias.shape)} cannot be expanded to {list(shape)}"
            )
        return [Operand.contiguous(shape, left.dtype, left.device)]

    def plan(self, call: CallT, results: Sequence[Operand], planner: Planner) -> None:
        plan_product(planner, *self.factors(call), self.bias(call), results[0], tf32=self.tf32)

    def ranking(self, problem: Product) -> Sequence[str]:
        return ("cublaslt", "triton") if cublaslt.is_likely_faster(problem) else ("triton", "cublaslt")

    def why_not(self, backend: str, problem: Product) -> str | None:
        """Returns the reason why a backend cannot compute this product, or None if it can."""
        if backend == "cublaslt":
            return cublaslt.why_not(problem)
        is_half_on_a_gpu = problem.arithmetic is Arithmetic.HALF and problem.device.type == "cuda"
        if backend != "triton" and (problem.tf32 or is_half_on_a_gpu):
            return "cannot repeat the tensor cores' arithmetic, which 16-bit and TF32 products on a GPU use"
        return None


class _PublicProduct(ProductOperator[CallT]):
    """A product with derivatives and autocast."""

    differentiable = True
    autocast_devices = ("cpu", "cuda")

    def _matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Returns a product for a gradient. A TF32 operator uses TF32 only if it is still allowed."""
        matmul = operator_for("matmul", left) if self.tf32 else torch.ops.redux.matmul.default
        product: Tensor = matmul(left, right)
        return product

    def _summed_product(self, left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns `left.mT @ right`, summed over the batch dims that `shape` lacks."""
        if len(shape) == 2:  # One product over all the batch's rows, which is rounded once.
            return self._matmul(_as_rows(left).mT, _as_rows(right))
        return sum_to_shape(self._matmul(left.mT, right), shape)

    def saved_for(self, call: CallT, needed: Collection[str]) -> Sequence[str]:
        """Returns the names of the inputs to save, if the `needed` inputs require gradients.

        A factor's gradient needs only the other factor. So a frozen weight keeps no activation alive.
        """
        left, right = self.factor_names
        return [saved for saved, other in ((left, right), (right, left)) if other in needed]

    def jvp(self, call: CallT, results: Sequence[Any], tangents: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Applies the product rule, with one term for each input that has a tangent."""
        unbiased = call._replace(**{self.bias_name: None}) if self.bias_name else call
        terms = [
            self(unbiased._replace(**{name: tangents[name]}))
            for name in self.factor_names
            if name in tangents
        ]
        if self.bias_name and self.bias_name in tangents:
            terms.append(tangents[self.bias_name].expand(results[0].shape).clone())
        return [sum(terms[1:], terms[0])]

    def autocast(self, call: CallT) -> CallT:
        return self.map_tensors(call, autocast_to_narrow)


class Matmul(_PublicProduct[MatmulCall[Any]]):
    name = "matmul"
    parameters = "Tensor self, Tensor other"
    call_type = MatmulCall
    takes_out = True
    saved_inputs = factor_names = ("input", "other")

    def backward(
        self, call: MatmulCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        (left, right), (grad,) = call, grads
        # Vectors become matrices. A factor that was not saved has a shape, but no values.
        left_shape, right_shape = tuple(left.shape), tuple(right.shape)
        if len(right_shape) == 1:
            right_shape, grad = (*right_shape, 1), grad.unsqueeze(-1)
        if len(left_shape) == 1:
            left_shape, grad = (1, *left_shape), grad.unsqueeze(-2)
        gradients = {}
        if "input" in needed:
            if len(left_shape) == 2 and grad.dim() > 2:  # The whole batch shares one left matrix.
                left_grad = self._summed_product(grad.mT, right.view(right_shape).mT, left_shape)
            else:
                left_grad = sum_to_shape(self._matmul(grad, right.view(right_shape).mT), left_shape)
            gradients["input"] = left_grad.view(left.shape)
        if "other" in needed:
            gradients["other"] = self._summed_product(left.view(left_shape), grad, right_shape).view(
                right.shape
            )
        return gradients

    def vmap(self, call: MatmulCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Computes all samples in one product, in which vmap's dim comes before every other batch dim.

        `batched` names the factors that have vmap's dim, which is their first.
        """
        sample_ranks = {name: factor.dim() - (name in batched) for name, factor in self.tensors(call).items()}
        if 0 in sample_ranks.values():
            return super().vmap(call, batched, size)  # Looping over the samples raises the usual error.
        factors, unit_dims = [], []
        for name, unit_dim in (("input", -2), ("other", -1)):
            factor = getattr(call, name)
            if sample_ranks[name] == 1:
                factor = factor.unsqueeze(unit_dim)
                unit_dims.append(unit_dim)
            while name in batched and factor.dim() <= max(sample_ranks.values()):
                factor = factor.unsqueeze(1)
            factors.append(factor)
        return self(MatmulCall(*factors)).squeeze(unit_dims)


class Linear(_PublicProduct[LinearCall[Any]]):
    name = "linear"
    parameters = "Tensor self, Tensor weight, Tensor? bias=None"
    call_type = LinearCall
    saved_inputs = factor_names = ("input", "weight")
    bias_name = "bias"

    def factors(self, call: LinearCall[Operand]) -> tuple[Operand, Operand]:
        shape = call.weight.shape
        if len(shape) > 2:
            raise RuntimeError(f"redux::linear: weight must have 1 or 2 dims, but has shape {list(shape)}")
        return call.input, call.weight.as_strided(shape[::-1], call.weight.strides[::-1])

    def backward(
        self, call: LinearCall[Any], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        (input, weight, bias), (grad,) = call, grads
        # A weight that is a vector is a matrix of one row, which gives the result one column.
        matrix_grad = grad if len(weight.shape) == 2 else grad.unsqueeze(-1)
        gradients = {}
        if "input" in needed:
            gradients["input"] = self._matmul(matrix_grad, torch.atleast_2d(weight))
        if "weight" in needed:
            gradients["weight"] = self._matmul(_as_rows(matrix_grad).mT, _as_rows(input)).view(weight.shape)
        if bias is not None and "bias" in needed:
            gradients["bias"] = sum_to_shape(grad, bias.shape)
        return gradients

    def vmap(self, call: LinearCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Makes one call if only the input is batched, and otherwise one call per sample."""
        is_one_call = set(batched) <= {"input"} and call.input.dim() > 1
        return self(call) if is_one_call else super().vmap(call, batched, size)


for _tf32 in (False, True):
    register(Matmul(_tf32))
    register(Linear(_tf32))
