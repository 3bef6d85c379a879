"""Plans scatters in Triton.

A scatter combines values into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim. Along the other dims, *lines* each have their own
entries, and *slices* share the same ones. `../__init__.py` has examples.

Each entry gets a *key*, which is `line * destinations + destination`, and a *source*, which is the offset of
its value in memory. The entries are sorted by their keys. Where lines are short they are *ranked*, by
comparing all pairs of a line's entries, and otherwise they go through a radix sort. The kernel for groups
(`groups/triton/kernels.py`) then reduces each key's values, and combines the total into the target.
"""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TritonBuilder
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe

from ...problem import GroupProblem
from ...triton import Epilogue, add_launches
from ...triton.tuning import SHORT_GROUP_STEP_ROWS
from ..problem import LastWritesProblem, Scatter, ScatterProblem
from . import kernels, tuning
from .last_writes import plan_last_writes
from .radix_sort import add_offsets, add_sort

_KEY_DTYPES = torch.uint8, torch.int16, torch.int32, torch.int64


def _scale_values(builder: TritonBuilder, scatter: Scatter, values: Operand) -> tuple[Scatter, Operand]:
    """Adds steps that multiply the values by the scale, in a contiguous float32 or float64 copy.

    Returns the scatter with that copy's strides, and the copy.
    """
    scaled = builder.temporary(values.shape, widened(scatter.element))
    builder.copy(scaled, values)
    builder.add_torch_op(torch.ops.aten.mul_.Scalar, scaled, scatter.scale)
    names = "outer_lines", "inner_lines", "entries", "outer_slices", "inner_slices"
    axes = {
        name: axis._replace(values_stride=stride if axis.size > 1 else 0)
        for name, axis, stride in zip(names, scatter.axes, scaled.strides, strict=True)
    }
    return scatter._replace(**axes), scaled  # type: ignore[arg-type]


def _elements_per_load(scatter: Scatter, aligned: bool) -> int:
    """Returns how many neighbouring slices one load may take, both in the values and in the target."""
    vector, (*others, inner) = VECTOR_BYTES // scatter.element.itemsize, scatter.axes
    steps = inner.size, *(axis.values_stride for axis in others), *(axis.target_stride for axis in others)
    is_contiguous = inner.values_stride == inner.target_stride == 1
    return vector if aligned and is_contiguous and not any(step % vector for step in steps) else 1


def _ranks_by_comparing(scatter: Scatter) -> bool:
    """Whether the lines are so short that comparing all their entries is quicker than a radix sort."""
    lines, entries = scatter.line_count, scatter.entries.size
    most_pairs = tuning.MOST_RANKED_PAIRS_OF_ONE_LINE if lines == 1 else tuning.MOST_RANKED_PAIRS_OF_LINES
    is_short = entries <= tuning.LONGEST_RANKED_LINE_ENTRIES or lines * entries**2 <= most_pairs
    return is_short and scatter.destinations < 1 << 31  # The kernel compares destinations as int32.


def _add_keys(
    builder: TritonBuilder, scatter: Scatter, vector: int, sorts: bool, offsets: Operand
) -> tuple[Operand, Operand]:
    """Adds the launch that writes the keys and the sources, and returns both.

    Sources are in units of `vector` elements. If `sorts` is set, the launch also ranks the entries, so it
    writes them in sorted order and fills `offsets`.
    """
    axes = scatter.outer_lines, scatter.inner_lines, scatter.entries
    count, one_line = scatter.entry_count, scatter.line_count == 1
    last_key = scatter.line_count * scatter.destinations - 1
    last_source = sum((axis.size - 1) * axis.values_stride for axis in axes)
    key_dtype = next(dtype for dtype in _KEY_DTYPES if last_key <= torch.iinfo(dtype).max)
    keys = builder.temporary([count], key_dtype)
    sources = builder.temporary([count], torch.int32 if last_source < 1 << 31 else torch.int64)

    block, step = tuning.RANK_TILE_ENTRIES_OF_ONE_LINE if one_line and sorts else tuning.RANK_TILE_ENTRIES
    constants = (
        ("BLOCK", block),
        ("STEP", step),
        ("WRAPS", scatter.wraps),
        ("ONE_LINE", one_line),
        ("SORTS", sorts),
    )
    dtypes = scatter.index_element, keys.dtype, sources.dtype, offsets.dtype
    pointers = tuple(Pointer(dtype, dtype.itemsize) for dtype in dtypes)
    variant = Variant(kernels.order_kernel, pointers, constants, warps=4, asserts=True, stages=1)
    strides = *(axis.index_stride for axis in axes), *(axis.values_stride // vector for axis in axes)
    integers = count, scatter.entries.size, scatter.destinations, scatter.inner_lines.size, *strides
    launch = Launch(variant, ceil_div(count, block), integers, builder.gpu.architecture)
    builder.add_step(launch, "index", keys, sources, offsets)
    return keys, sources


def _epilogue(scatter: Scatter, keys: Operand, group_is_key: bool) -> Epilogue:
    """Tells the kernel for groups to combine each total into the target, in place of storing it."""
    flags = [
        (kernels.GROUP_IS_KEY, group_is_key),
        (kernels.MULTIPLIES, scatter.combine is Combine.MULTIPLY),
        (kernels.INCLUDES_SELF, scatter.include_self),
        (kernels.AVERAGES, scatter.averages),
    ]
    options = sum(flag.value for flag, is_set in flags if is_set)
    strides = [axis.target_stride for axis in scatter.axes]
    layout = scatter.destinations, scatter.inner_lines.size, strides
    allows_wide_rows = scatter.inner_slices.target_stride == 1
    return Epilogue(kernels.combine_into_target, "target", *layout, options, keys, allows_wide_rows)


def plan(problem: ScatterProblem | LastWritesProblem) -> Program:
    if isinstance(problem, LastWritesProblem):
        return plan_last_writes(problem)
    scatter, builder = problem.scatter, TritonBuilder(problem.device, target_of(problem.device))
    shape, _, values_strides, _ = zip(*scatter.axes, strict=True)
    values = Operand(shape, values_strides, scatter.element, problem.device, buffer="values")
    if scatter.scale != 1:
        scatter, values = _scale_values(builder, scatter, values)
    vector, is_ranked = _elements_per_load(scatter, problem.aligned), _ranks_by_comparing(scatter)

    # With `group_is_key` there is one group per key. Otherwise there is one per sorted entry, which keeps the
    # work in proportion to the entries. A key's last group then has all its entries, and its other groups are
    # empty: the sorted keys [4, 4, 4, 9] get the offsets [0, 0, 0, 3, 4].
    group_is_key = not is_ranked and scatter.destinations <= scatter.entries.size
    entry_count, key_count = scatter.entry_count, scatter.line_count * scatter.destinations
    groups = key_count if group_is_key else entry_count
    offsets = builder.temporary([groups + 1], torch.int64)
    keys, sources = _add_keys(builder, scatter, vector, is_ranked, offsets)
    if not is_ranked:
        keys, sources = add_sort(builder, keys, sources, key_count)
        add_offsets(builder, keys, offsets, group_is_key)

    # The kernel for groups sees the values as (outer slices, entries, inner slices). It finds an entry's
    # values at `source * vector`, so the sources serve as its `order`, and `vector` as its middle stride.
    outer, inner = scatter.outer_slices, scatter.inner_slices
    lines = Lines(outer.size, entry_count, inner.size, outer.values_stride, vector, inner.values_stride)
    recipe = Recipe(values.dtype, scatter.element, Lift.SAME, scatter.combine, Finish.NONE)
    reduction = GroupProblem(problem.device, recipe, lines, vector > 1, groups, keys)
    epilogue = _epilogue(scatter, keys, group_is_key)
    has_short_groups = entry_count <= SHORT_GROUP_STEP_ROWS * groups
    add_launches(builder, reduction, values, offsets, sources, epilogue, has_short_groups)
    return builder.build("ranked by comparing" if is_ranked else "after a radix sort")
