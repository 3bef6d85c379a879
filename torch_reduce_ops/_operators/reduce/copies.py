"""Puts a copy of the whole input before a kernel, or one of its result after it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dtypes import INTEGERS, copy_of, plain
from torch_reduce_ops._core.geometry import contiguous_strides
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Recipe

from .stages import Run


def from_a_copy(run: Run, strides: Sequence[int], dtype: torch.dtype, drop_nan: bool) -> Run:
    def copy_and_run(input: torch.Tensor, out: torch.Tensor) -> None:
        run(copy_of(input, strides, dtype, drop_nan), out)

    return copy_and_run


def through_a_temporary(kernel: Kernel, strides: Sequence[int], dtype: torch.dtype) -> Kernel:
    def run_and_copy(input: torch.Tensor, out: torch.Tensor) -> None:
        temporary = out.new_empty_strided(out.shape, strides, dtype=dtype)
        kernel.run(input, temporary)
        plain(out).copy_(temporary)

    return Kernel(f"{kernel.name}, through a copy of the result", run_and_copy)


def repeating(kernel: Kernel, shape: Sequence[int], result: Operand) -> Kernel:
    """For an input that is broadcast from `shape` along kept dims. The kernel reduces each row once."""

    def run_and_repeat(input: torch.Tensor, out: torch.Tensor) -> None:
        once = out.new_empty(result.shape)
        kernel.run(input.detach().as_strided(shape, input.stride()), once)
        plain(out).copy_(plain(once))

    return Kernel(f"{kernel.name}, and a copy of the result for each repeat", run_and_repeat)


def converts_out(recipe: Recipe, result: Operand) -> bool:
    counted = recipe.result in INTEGERS and result.dtype.is_floating_point
    return counted or recipe.result.itemsize != result.dtype.itemsize


def is_direct(recipe: Recipe, result: Operand) -> bool:
    """Whether the result is contiguous, and has the recipe's dtype."""
    return result.dense_in(range(len(result.shape))[::-1]) and not converts_out(recipe, result)


def into_any_layout(kernel: Kernel, recipe: Recipe, result: Operand) -> Kernel:
    """For a kernel that writes a contiguous result."""
    if is_direct(recipe, result):
        return kernel
    return through_a_temporary(kernel, contiguous_strides(result.shape), recipe.result)
