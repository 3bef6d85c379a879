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
    recipe: Recipe
    lines: Lines
    wide: bool


def plan(problem: AlongLines) -> Program:
    params = ScanParams(problem.recipe, problem.lines, problem.lines.wide)
    return Program.of_one_step("tree", cpu_launch("scan", params), "input", "out")
