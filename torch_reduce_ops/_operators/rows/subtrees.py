"""Finishes the gradients of a norm's parameters from the partial sums that its kernel writes.

On a GPU, a kernel sums each group of rows, an aligned power of two of them, to a subtree of the fixed
order. So the group's size changes no bit.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._runtime.preference import use_backend

from .problem import Rows


def choose_group(rows: Rows, largest: int, at_once: int) -> int:
    """The size whose waves, of `at_once` groups each, move the fewest bytes one after another."""
    row_bytes, subtree_bytes = 3 * rows.element.itemsize, 2 * 4 * rows.parameter_grads
    groups = [1 << level for level in range(largest.bit_length() if rows.parameter_grads else 1)]
    return min(groups, key=lambda g: ceil_div(rows.count, g * at_once) * (g * row_bytes + subtree_bytes))


def chunks_of(rows: Rows) -> tuple[int, int]:
    """The shape of the chunks' totals, which a backend's fold adds from top to bottom."""
    return ceil_div(rows.count, CHUNK), rows.parameter_grads * rows.length


def summing_subtrees(
    backend: str, kernel: Kernel, rows: Rows, group: int, fold: Callable[[Tensor, Tensor], None]
) -> Kernel:
    """`kernel` writes a subtree for each group, where the gradients would go."""
    (chunks, width), per_chunk = chunks_of(rows), CHUNK // group
    count = ceil_div(rows.count, group)
    whole = count // per_chunk

    @use_backend(backend)
    def run(*tensors: Tensor) -> None:
        totals = tensors[-1].detach().view(width)
        subtrees = totals.new_empty(count, width)
        kernel.run(*tensors[:-1], subtrees)
        if chunks == 1 or group == 1:
            totals.copy_(torch.ops.redux.sum.default(subtrees, [0]))  # `out=` takes the host longer.
            return
        parts = [
            torch.ops.redux.sum.default(subtrees[: whole * per_chunk].view(whole, per_chunk, width), [1])
        ]
        if whole < chunks:
            parts.append(torch.ops.redux.sum.default(subtrees[whole * per_chunk :], [0], True))
        fold(torch.cat(parts) if whole < chunks else parts[0], totals)

    return Kernel(f"{kernel.name}, in groups of {group}", run)


def summing_samples(backend: str, kernel: Kernel, rows: Rows) -> Kernel:
    """For a group norm, whose `kernel` writes the parameters' gradients of each sample."""

    @use_backend(backend)
    def run(*tensors: Tensor) -> None:
        totals = tensors[-1].detach()
        by_sample = totals.new_empty(rows.count // rows.groups, *totals.shape)
        kernel.run(*tensors[:-1], by_sample)
        totals.copy_(torch.ops.redux.sum.default(by_sample, [0]))

    return Kernel(kernel.name, run)
