"""Plans the scan in Triton.

The input is (outer, length, inner), and each line, `input[o, :, i]`, is scanned by itself. A chunk is 8192
elements of a line, and its carry is the sum of the chunks before it.

Usually one launch is enough, in which each Triton program walks whole lines. If that would leave
multiprocessors idle, long lines are split into their chunks and read twice. A first launch sums each chunk, a
second turns those totals into carries, and a third scans each chunk from its carry.
"""

from __future__ import annotations

from torch_reduce_ops._backends.gpu import WARP
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import LIFTS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.program import Program, ProgramBuilder
from torch_reduce_ops._core.recipe import CHUNK

from ...along_lines import AlongLines
from . import tuning
from .kernels import carry_kernel, scan_kernel


def plan(problem: AlongLines) -> Program:
    """Returns the launches of one scan. `problem.recipe` gives its dtypes, and `problem.lines` its layout."""
    recipe, lines, gpu = problem.recipe, problem.lines, target_of(problem.device)
    line_count, chunks = lines.outer * lines.inner, ceil_div(lines.length, CHUNK)
    has_many_long_lines = chunks > 1 and not lines.wide and line_count >= gpu.multiprocessors
    factor = tuning.LONG_LINE_FACTOR if has_many_long_lines else 1

    # A tile has the shape (height, tile_length, width), and is scanned along its middle dim. `lines.wide`
    # says that `inner` is contiguous and long enough for loads to run across neighbouring lines.
    tile_elements = factor * tuning.TILE_ACCUMULATOR_BYTES // recipe.accumulator.itemsize
    width = min(next_power_of_two(lines.inner), tuning.MOST_TILE_COLUMNS) if lines.wide else 1
    padded_length = max(next_power_of_two(lines.length), tuning.SHORTEST_TILE_ELEMENTS)
    tile_length = min(padded_length, tile_elements // width)
    height = tile_elements // width // tile_length
    programs = ceil_div(lines.outer * ceil_div(lines.inner, width), height)
    splits = chunks if programs < gpu.multiprocessors else 1

    vector = lines.elements_per_load(recipe.element.itemsize, problem.aligned)
    carries_pointer = Pointer(recipe.accumulator, VECTOR_BYTES)
    pointers = (
        Pointer(recipe.element, vector * recipe.element.itemsize),
        carries_pointer,
        Pointer(recipe.result, min(vector * recipe.result.itemsize, VECTOR_BYTES)),
    )

    def scan(only_totals: bool) -> Launch:
        constants = (
            ("HEIGHT", height),
            ("TILE", tile_length),
            ("WIDTH", width),
            ("LEVELS", (CHUNK // tile_length).bit_length() - 1 if height == 1 else 0),
            ("VECTOR", vector),
            ("IS_LAST_DIM", lines.inner == 1),
            ("LIFT", LIFTS[recipe.lift]),
            ("SPLIT", splits > 1),
            ("ONLY_TOTALS", only_totals),
        )
        variant = Variant(scan_kernel, pointers, constants, factor * tuning.WARPS, stages=1)
        return Launch(variant, programs * splits, (*lines, splits), gpu.architecture)

    if splits == 1:
        # The None stands for `carries`, which the kernel uses only if lines are split.
        return Program.of_one_step("one pass", scan(only_totals=False), "input", None, "out")

    builder = ProgramBuilder(problem.device)
    carries = builder.temporary([chunks, line_count], recipe.accumulator)
    constants = ("WIDTH", WARP), ("LOADS", tuning.CARRY_LOADS)
    variant = Variant(carry_kernel, (carries_pointer,), constants, warps=1, stages=1)
    builder.add_step(scan(only_totals=True), "input", carries, "out")
    builder.add_step(Launch(variant, line_count, (chunks, line_count), gpu.architecture), carries)
    builder.add_step(scan(only_totals=False), "input", carries, "out")
    return builder.build("two passes")
