"""Scatters in Triton. The entries are sorted by their places, and the group kernel reduces each place's."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.steps import Scratch, Step, kernel_of_steps
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, contiguous_strides
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe

from ...problem import GroupProblem, with_offsets
from ...triton import Destination, partial_sizes, plan_launches
from ..problem import LastWritesProblem, Scatter, ScatterProblem
from . import kernels

_NUMBERS = Pointer(torch.int64, 8)
_TARGET, _INDEX, _VALUES = range(3)


def _vector(problem: ScatterProblem) -> int:
    """The elements of neighbouring slices that one load may take, in the values and in the target."""
    s, vector = problem.scatter, VECTOR_BYTES // problem.scatter.element.itemsize
    axes, inner = (s.entries, s.outer_lines, s.inner_lines, s.outer_slices), s.inner_slices
    steps = inner.size, *(stride for each in axes for stride in (each.values_stride, each.target_stride))
    is_whole = problem.aligned and inner.values_stride == inner.target_stride == 1
    return vector if is_whole and not any(each % vector for each in steps) else 1


def _key_dtype(s: Scatter) -> torch.dtype:
    return torch.int32 if s.line_count * s.places < 1 << 31 else torch.int64


def plan_order(problem: ScatterProblem, sorts: bool, architecture: int) -> Launch:
    s, vector, one_line = problem.scatter, _vector(problem), problem.scatter.line_count == 1
    block, step = tuning.RANK_TILE_OF_ONE_LINE if one_line and sorts else tuning.RANK_TILE
    constants = ("BLOCK", block), ("STEP", step), ("WRAPS", s.wraps), ("ONE_LINE", one_line), ("SORTS", sorts)
    pointers = (
        *(Pointer(each, each.itemsize) for each in (s.index_element, _key_dtype(s))),
        _NUMBERS,
        _NUMBERS,
    )
    count, axes = s.line_count * s.entries.size, (s.outer_lines, s.inner_lines, s.entries)
    strides = *(each.index_stride for each in axes), *(each.values_stride // vector for each in axes)
    integers = count, s.entries.size, s.places, s.inner_lines.size, *strides
    variant = Variant(kernels.order_kernel, pointers, constants, 4, asserts=True, stages=1)
    return Launch(variant, ceil_div(count, block), integers, architecture)


def plan_groups(
    problem: ScatterProblem, values_dtype: torch.dtype, stride: int, by_place: bool, architecture: int
) -> tuple[GroupProblem, list[Launch]]:
    """The launches take the values, offsets, sources, two partial sums, the target and the keys.

    A value lies `stride` elements from the first for each unit of its source.
    """
    s, outer, inner = problem.scatter, problem.scatter.outer_slices, problem.scatter.inner_slices
    count = s.line_count * s.entries.size
    lines = Lines(outer.size, count, inner.size, outer.values_stride, stride, inner.values_stride)
    recipe = Recipe(values_dtype, s.element, Lift.SAME, s.combine, Finish.NONE)
    size = s.line_count * s.places if by_place else count
    groups = GroupProblem(problem.device, recipe, lines, int(_vector(problem) == 1), size, True)
    flags = [
        (kernels.BY_PLACE, by_place),
        (kernels.MULTIPLIES, s.combine is Combine.MULTIPLY),
        (kernels.INCLUDES_SELF, s.include_self),
        (kernels.AVERAGES, s.averages),
    ]
    strides = (each.target_stride for each in (s.outer_lines, s.inner_lines, s.entries, outer, inner))
    destination = Destination(
        kernels.combine_into_target,
        sum(flag.value for flag, is_set in flags if is_set),
        _key_dtype(s),
        (s.places, s.inner_lines.size, *strides),
        allows_wide_rows=inner.target_stride == 1,
        has_short_groups=not by_place,
    )
    return groups, plan_launches(groups, architecture, destination)


def _ranked(problem: ScatterProblem, values_dtype: torch.dtype, architecture: int) -> Kernel:
    """For short lines. It is a few launches, which the shortcut can repeat."""
    groups, launches = plan_groups(problem, values_dtype, _vector(problem), False, architecture)
    count, (keys, sources, offsets, pieces, chunks) = groups.lines.length, range(3, 8)
    scratch = [
        Scratch(_key_dtype(problem.scatter), count),
        Scratch(torch.int64, count),
        Scratch(torch.int64, count + 1),
    ]
    scratch += [Scratch(groups.recipe.accumulator, size) for size in partial_sizes(groups.lines)]
    steps = [Step(plan_order(problem, True, architecture), (_INDEX, keys, sources, offsets))]
    steps += [Step(each, (_VALUES, offsets, sources, pieces, chunks, _TARGET, keys)) for each in launches]
    return kernel_of_steps("ranked by comparing", problem.device, 3, steps, scratch)


def _sorted(problem: ScatterProblem, values_dtype: torch.dtype, architecture: int) -> Kernel:
    """For long lines. Where there are fewer places than entries, each place gets a group."""
    s, one_line = problem.scatter, problem.scatter.line_count == 1
    stride = s.entries.values_stride if one_line else _vector(problem)
    groups, launches = plan_groups(problem, values_dtype, stride, s.places <= s.entries.size, architecture)
    find_keys, count = plan_order(problem, False, architecture), groups.lines.length

    def run(target: Tensor, index: Tensor, values: Tensor) -> None:
        keys = index.new_empty(count, dtype=_key_dtype(s))
        sources = None if one_line else index.new_empty(count, dtype=torch.int64)
        find_keys(index, keys, sources, None)

        def reduce(values: Tensor, offsets: Tensor, order: Tensor | None, target: Tensor) -> None:
            order = order if sources is None or order is None else sources.index_select(0, order)
            partials = [
                values.new_empty(size, dtype=groups.recipe.accumulator)
                for size in partial_sizes(groups.lines)
            ]
            for launch in launches:
                launch(values, offsets, order, *partials, target, keys)

        if s.places <= s.entries.size:
            with_offsets(groups, reduce)(values, keys, target)
            return
        keys, order = keys.sort(stable=True)
        offsets = order.new_full((count + 1,), count)
        torch.searchsorted(keys, keys, out=offsets[:count])
        reduce(values, offsets, order, target)

    return Kernel("after a sort", run)


def _plan_scatter(problem: ScatterProblem, values_dtype: torch.dtype) -> Kernel:
    s, architecture = problem.scatter, architecture_of(problem.device)
    most_pairs = tuning.MOST_RANKED_PAIRS if s.line_count == 1 else tuning.MOST_RANKED_PAIRS_OF_LINES
    is_short = s.entries.size <= tuning.LONGEST_RANKED_LINE or s.line_count * s.entries.size**2 <= most_pairs
    return (_ranked if is_short and s.places < 1 << 31 else _sorted)(problem, values_dtype, architecture)


def _plan_scaled(problem: ScatterProblem) -> Kernel:
    """The values are multiplied into a wide, contiguous copy."""
    s, wide = problem.scatter, widened(problem.scatter.element)
    axes = {
        name: getattr(s, name)
        for name in ("outer_lines", "inner_lines", "entries", "outer_slices", "inner_slices")
    }
    strides = contiguous_strides([each.size for each in axes.values()])
    copied = {
        name: each._replace(values_stride=stride * (each.size > 1))
        for (name, each), stride in zip(axes.items(), strides, strict=True)
    }
    kernel = _plan_scatter(problem._replace(scatter=s._replace(**copied)), wide)

    def run(target: Tensor, index: Tensor, values: Tensor) -> None:
        copy = s.view(values, "values_stride").to(wide, memory_format=torch.contiguous_format, copy=True)
        kernel.run(target, index, copy.mul_(s.scale))

    return Kernel(f"{kernel.name}, from a scaled copy", run)


def plan_last_writes(problem: LastWritesProblem, architecture: int) -> tuple[list[Step], list[Scratch]]:
    lines, block = problem.lines, tuning.LAST_WRITES_BLOCK
    is_hashed = problem.places > 2 * lines.length
    slots, count = 2 * lines.length if is_hashed else problem.places, lines.outer * lines.length * lines.inner
    position = torch.int32 if lines.length < 1 << 31 else torch.int64
    pointers = *(Pointer(each, each.itemsize) for each in (problem.index_element, position)), _NUMBERS
    names, (index, out, table) = ("CLEARS", "CLAIMS", "READS"), range(3)

    def step(stages: tuple[str, ...]) -> Step:
        constants = ("BLOCK", block), ("HASHED", is_hashed), *((name, name in stages) for name in names)
        variant = Variant(kernels.last_writes_kernel, pointers, constants, 8, stages=1)
        launch = Launch(variant, ceil_div(count, block), (*lines, problem.places, slots), architecture)
        return Step(launch, (index, table, out))

    steps = [step(names)] if count <= block else [step((name,)) for name in names]
    return steps, [Scratch(position, lines.outer * lines.inner * slots)]


def plan(problem: ScatterProblem | LastWritesProblem) -> Kernel:
    if isinstance(problem, LastWritesProblem):
        return kernel_of_steps(
            "hash table", problem.device, 2, *plan_last_writes(problem, architecture_of(problem.device))
        )
    return (
        _plan_scatter(problem, problem.scatter.element)
        if problem.scatter.scale == 1
        else _plan_scaled(problem)
    )
