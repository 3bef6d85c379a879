"""The scan in Triton. Few long lines are split into chunks, which reads them twice."""

from __future__ import annotations

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.triton import target_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import LIFTS
from torch_reduce_ops._backends.triton.steps import Scratch, Step, kernel_of_steps
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ...along_lines import AlongLines
from .kernels import carry_kernel, scan_kernel

_SHORTEST_TILE = 8


def plan_launches(problem: AlongLines, gpu: DeviceInfo) -> list[Launch]:
    recipe, lines = problem.recipe, problem.lines
    is_long = lines.length > CHUNK and not lines.wide and lines.outer * lines.inner >= gpu.multiprocessors
    factor = tuning.LONG_SCAN_FACTOR if is_long else 1
    elements = factor * tuning.SCAN_TILE_ELEMENTS * 4 // recipe.accumulator.itemsize
    width = min(next_power_of_two(lines.inner), tuning.SCAN_TILE_COLUMNS) if lines.wide else 1
    tile = min(max(next_power_of_two(lines.length), _SHORTEST_TILE), elements // width)
    height, vector = elements // width // tile, lines.vector(recipe.element.itemsize, problem.misalignment)
    programs, chunks = (
        ceil_div(lines.outer * ceil_div(lines.inner, width), height),
        ceil_div(lines.length, CHUNK),
    )
    splits = chunks if programs < gpu.multiprocessors else 1
    input, out = (Pointer(each, min(vector * each.itemsize, VECTOR_BYTES)) for each in recipe[:2])
    carries = Pointer(recipe.accumulator, VECTOR_BYTES)

    def scan(only_totals: bool) -> Launch:
        constants = (
            ("HEIGHT", height),
            ("TILE", tile),
            ("WIDTH", width),
            ("LEVELS", (CHUNK // tile).bit_length() - 1 if height == 1 else 0),
            ("VECTOR", vector),
            ("IS_LAST_DIM", lines.inner == 1),
            ("LIFT", LIFTS[recipe.lift]),
            ("SPLIT", splits > 1),
            ("ONLY_TOTALS", only_totals),
        )
        variant = Variant(scan_kernel, (input, carries, out), constants, factor * tuning.SCAN_WARPS, stages=1)
        return Launch(variant, programs * splits, (*lines, splits), gpu.architecture)

    if splits == 1:
        return [scan(False)]
    count = lines.outer * lines.inner
    variant = Variant(carry_kernel, (carries,), (("WIDTH", WARP), ("LOADS", tuning.CARRY_LOADS)), 1, stages=1)
    return [scan(True), Launch(variant, count, (chunks, count), gpu.architecture), scan(False)]


def plan(problem: AlongLines) -> Kernel:
    lines, launches = problem.lines, plan_launches(problem, target_of(problem.device))
    input, out, carries = range(3)
    if len(launches) == 1:
        return kernel_of_steps("one pass", problem.device, 2, [Step(launches[0], (input, -1, out))])
    steps = [*map(Step, launches, [(input, carries, out), (carries,), (input, carries, out)])]
    size = ceil_div(lines.length, CHUNK) * lines.outer * lines.inner
    return kernel_of_steps(
        "two passes", problem.device, 2, steps, [Scratch(problem.recipe.accumulator, size)]
    )
