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

from ...problem import GroupProblem
from ...triton import Destination, partial_sizes, plan_launches
from ..problem import LastWritesProblem, Scatter, ScatterProblem
from . import kernels
from .radix_sort import plan_offsets, plan_sort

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
    """The narrowest that numbers every place of every line."""
    dtypes = torch.uint8, torch.int16, torch.int32, torch.int64
    return next(each for each in dtypes if s.line_count * s.places - 1 <= torch.iinfo(each).max)


def _source_dtype(s: Scatter) -> torch.dtype:
    """For the offsets of the entries' values."""
    last = sum((each.size - 1) * each.values_stride for each in (s.outer_lines, s.inner_lines, s.entries))
    return torch.int32 if last < 1 << 31 else torch.int64


def plan_order(problem: ScatterProblem, sorts: bool, architecture: int) -> Launch:
    s, vector, one_line = problem.scatter, _vector(problem), problem.scatter.line_count == 1
    block, step = tuning.RANK_TILE_OF_ONE_LINE if one_line and sorts else tuning.RANK_TILE
    constants = ("BLOCK", block), ("STEP", step), ("WRAPS", s.wraps), ("ONE_LINE", one_line), ("SORTS", sorts)
    dtypes = s.index_element, _key_dtype(s), _source_dtype(s), torch.int64
    pointers = tuple(Pointer(each, each.itemsize) for each in dtypes)
    count, axes = s.line_count * s.entries.size, (s.outer_lines, s.inner_lines, s.entries)
    strides = *(each.index_stride for each in axes), *(each.values_stride // vector for each in axes)
    integers = count, s.entries.size, s.places, s.inner_lines.size, *strides
    variant = Variant(kernels.order_kernel, pointers, constants, 4, asserts=True, stages=1)
    return Launch(variant, ceil_div(count, block), integers, architecture)


def plan_groups(
    problem: ScatterProblem, values_dtype: torch.dtype, by_place: bool, architecture: int
) -> tuple[GroupProblem, list[Launch]]:
    """The launches take the values, offsets, sources, two partial sums, the target and the keys.

    A group is a place if `by_place`. Otherwise it is a sorted entry, and all but each place's last are empty.
    """
    s, outer, inner = problem.scatter, problem.scatter.outer_slices, problem.scatter.inner_slices
    count = s.line_count * s.entries.size
    lines = Lines(outer.size, count, inner.size, outer.values_stride, _vector(problem), inner.values_stride)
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
        has_short_groups=count <= tuning.SHORT_GROUP_STEP * size,
        order=_source_dtype(s),
    )
    return groups, plan_launches(groups, architecture, destination)


def _is_ranked(s: Scatter) -> bool:
    """Whether the lines are so short that comparing all their entries is quicker than a radix sort."""
    most_pairs = tuning.MOST_RANKED_PAIRS if s.line_count == 1 else tuning.MOST_RANKED_PAIRS_OF_LINES
    is_short = s.entries.size <= tuning.LONGEST_RANKED_LINE or s.line_count * s.entries.size**2 <= most_pairs
    return is_short and s.places < 1 << 31


def plan_steps(
    problem: ScatterProblem, values_dtype: torch.dtype, architecture: int
) -> tuple[list[Step], list[Scratch]]:
    s, is_ranked = problem.scatter, _is_ranked(problem.scatter)
    by_place = not is_ranked and s.places <= s.entries.size
    groups, launches = plan_groups(problem, values_dtype, by_place, architecture)
    entries = [Scratch(dtype, groups.lines.length) for dtype in (_key_dtype(s), _source_dtype(s))]
    scratch = [Scratch(groups.recipe.accumulator, size) for size in partial_sizes(groups.lines)]
    scratch += [Scratch(torch.int64, groups.groups + 1), *entries]
    pieces, chunks, offsets, keys, sources = range(3, 8)
    steps = [Step(plan_order(problem, is_ranked, architecture), (_INDEX, keys, sources, offsets))]
    if not is_ranked:
        passes, more, (keys, sources) = plan_sort(entries, s.line_count * s.places, keys, architecture)
        steps += (
            *passes,
            Step(plan_offsets(entries[0], groups.groups, by_place, architecture), (keys, offsets)),
        )
        scratch += more
    steps += [Step(each, (_VALUES, offsets, sources, pieces, chunks, _TARGET, keys)) for each in launches]
    return steps, scratch


def _plan_scatter(problem: ScatterProblem, values_dtype: torch.dtype) -> Kernel:
    name = "ranked by comparing" if _is_ranked(problem.scatter) else "after a radix sort"
    steps, scratch = plan_steps(problem, values_dtype, architecture_of(problem.device))
    return kernel_of_steps(name, problem.device, 3, steps, scratch)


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
