"""Plans the scan on the CPU. The kernel is csrc/cpu/scan/scan.cpp."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import Recipe

from ..along_lines import AlongLines


@mirrors("cpu/scan/params.h")
class ScanParams(NamedTuple):
    recipe: Recipe  # Says which sum to compute, and the dtypes of its elements and its result.
    lines: Lines  # The input's shape, as (outer, length, inner), and its strides. `length` is scanned.
    wide: bool  # Whether `inner` is contiguous, and long enough for SIMD vectors to lie along it.


def plan(problem: AlongLines) -> Program:
    """Returns the one launch that scans the buffer "input" into "out". `explain` shows it as "tree"."""
    params = ScanParams(problem.recipe, problem.lines, problem.lines.wide)
    return Program.of_one_step("tree", cpu_launch("scan", params), "input", "out")
