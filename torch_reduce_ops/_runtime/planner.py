"""`Planner`, with which an operator's `plan` method writes down the work of one call.

That work is a *program*: a list of steps, such as kernel launches and copies, over named buffers. A *problem*
describes the part that needs a kernel, such as "reduce these rows", and holds no tensor. A backend (`cuda`,
`triton` and so on) turns a problem into steps. Tensors are `Operand`s, which are layouts without data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._core.operand import Operand
from .._core.program import SCRATCH, Program, ProgramBuilder

if TYPE_CHECKING:
    from .selector import Selector


class Planner(ProgramBuilder):
    """Builds the program of one call, from copies, fills, and problems that a backend solves."""

    def __init__(self, selector: Selector) -> None:
        super().__init__(selector.device)
        self.selector = selector
        self._kernel_names: list[str] = []
        self._copied_buffers: list[str] = []

    def solve(self, problem: Any, /, **buffers: Operand | None) -> None:
        """Chooses a backend for the problem, and adds that backend's steps for it.

        `buffers` says which tensor stands for each name in those steps, as in `input=..., out=...`.
        """
        program = self.selector.program_for(problem)
        self._kernel_names.append(program.name)
        self.include(program, **buffers)

    def copy(self, target: Operand, source: Operand, drop_nan: bool = False) -> None:
        self._copied_buffers += [operand.buffer for operand in (source, target) if operand.buffer != SCRATCH]
        super().copy(target, source, drop_nan)

    def copy_of(
        self,
        source: Operand,
        dtype: torch.dtype | None = None,
        strides: Sequence[int] | None = None,
        drop_nan: bool = False,
    ) -> Operand:
        """Returns a temporary that holds `source`. It is contiguous unless `strides` are given."""
        temporary = self.temporary(source.shape, dtype or source.dtype, strides)
        self.copy(temporary, source, drop_nan)
        return temporary

    def finish(self) -> Program:
        """Returns the program, named after its kernels and the tensors that it copies."""
        name = ", then ".join(dict.fromkeys(self._kernel_names)) or "none (empty)"
        if self._copied_buffers:
            name += f", with a copy of {' and '.join(dict.fromkeys(self._copied_buffers))}"
        return self.build(name)
