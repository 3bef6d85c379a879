"""The scan on the CPU, by csrc/cpu/scan/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import Recipe

from ..along_lines import AlongLines


@mirrors("cpu/scan/params.h")
class ScanParams(NamedTuple):
    recipe: Recipe
    lines: Lines
    wide: bool


def plan(problem: AlongLines) -> Kernel:
    return cpu_kernel("tree", "scan", ScanParams(problem.recipe, problem.lines, problem.lines.wide))
