"""A program: the work of one operator call, written down as data.

A program is a list of steps over named buffers. The buffers are the call's tensors, under the names that its
schema gives them, and one block of scratch memory that holds every temporary. A program refers to no real
tensor, so it is planned once and then run for every call with the same layouts.

`_runtime/execute.py` runs a program in Python, and `csrc/runtime/execute.cpp` runs it in C++.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from .dtypes import FLOATS, INTEGER_OF_SIZE, rounds_through_float32
from .geometry import VECTOR_BYTES, round_up
from .operand import Operand
from .torch_private.eager import schema_of
from .torch_private.lookup import OpOverload

SCRATCH = "scratch"
"""The name of the buffer that holds a program's temporaries."""

_TEMPORARY_ALIGNMENT_BYTES = 128  # One cache line of a GPU.

Argument = str | Operand | float | None
"""What a step is given: a whole buffer by its name, a view of a buffer, a constant, or an absent tensor."""


class KernelLaunch(Protocol):
    """The launch of a compiled kernel. It uses only the addresses of the tensors that it is called with."""

    def __call__(self, *tensors: Any) -> None: ...

    def packed(self) -> tuple[int, bytes] | None:
        """Returns the address of a Launcher (csrc/common/launcher.h) and its parameters, for C++ to call.

        It is asked only after the launch has run once. None means that only Python can make the launch.
        """


@cache
def _parameter_names(overload: OpOverload) -> list[str]:
    return [parameter.name for parameter in schema_of(overload).arguments]


@dataclass(frozen=True)
class TorchOp:
    """One of torch's operators that writes into an argument, such as `copy_` or `sort.values_stable`.

    It is called with all of its arguments in the schema's order, keyword-only ones included.
    """

    overload: OpOverload

    def __call__(self, *arguments: Any) -> None:
        # Writing through `.data` records no gradient and leaves the tensor's version counter alone. The
        # counter of `out` is raised once for the whole call, before its steps run.
        values = [value.data if isinstance(value, torch.Tensor) else value for value in arguments]
        self.overload(**dict(zip(_parameter_names(self.overload), values, strict=True)))

    def packed(self) -> tuple[str, str]:
        """Returns the name and the overload by which C++ finds the operator."""
        schema = schema_of(self.overload)
        return schema.name, schema.overload_name


class Step(NamedTuple):
    """Calls `action` with `arguments`, in which each buffer's name or view has been replaced by a tensor.

    C++ can run a KernelLaunch and a TorchOp. Any other callable keeps its whole program in Python.
    """

    action: Callable[..., object]
    arguments: Sequence[Argument]

    def rebound(self, buffers: Mapping[str, Operand | None]) -> Step:
        """Returns the same step, with each buffer that it names replaced by a view of another buffer.

        `buffers` maps each old buffer's name to that view, or to None for an absent tensor.
        """

        def rebind(argument: Argument) -> Argument:
            if isinstance(argument, str):
                return buffers[argument]
            if isinstance(argument, Operand):
                base = buffers[argument.buffer]
                assert base is not None
                return argument._replace(
                    buffer=base.buffer, offset_bytes=base.offset_bytes + argument.offset_bytes
                )
            return argument

        return Step(self.action, [rebind(argument) for argument in self.arguments])


class Program(NamedTuple):
    """The steps that compute a call's results. Nothing is compiled or launched until they are run."""

    name: str  # What `explain` shows as the kernel.
    steps: Sequence[Step]
    scratch_bytes: int = 0
    # Python functions that read the inputs before any step runs, and raise a helpful error for a value such
    # as an index out of range. C++ skips them. So the kernel must also refuse such a value before it writes,
    # and C++ then hands the call to Python.
    checks: Sequence[Step] = ()

    @staticmethod
    def of_one_step(name: str, action: Callable[..., object], *arguments: Argument) -> Program:
        return Program(name, [Step(action, arguments)])

    def with_names_for(self, buffers: Sequence[Operand]) -> Program:
        """Returns the program with each argument that equals one of `buffers` replaced by its name."""

        def named(argument: Argument) -> Argument:
            return argument.buffer if isinstance(argument, Operand) and argument in buffers else argument

        steps = [Step(action, list(map(named, arguments))) for action, arguments in self.steps]
        return self._replace(steps=steps)


def _copyable(operand: Operand) -> Operand:
    """Returns the operand with a dtype in which torch can copy and fill its bytes unchanged.

    Floats keep their dtype. Every other dtype becomes the ordinary integer of its size, because torch lacks
    some kernels for unsigned types such as uint32, and may rewrite a bool's nonzero byte as 1.
    """
    if operand.dtype in FLOATS:
        return operand
    return operand._replace(dtype=INTEGER_OF_SIZE[operand.dtype.itemsize])


class ProgramBuilder:
    """Collects a program's steps in the order in which they will run, and lays out its scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps: list[Step] = []
        self._checks: list[Step] = []
        self._scratch_in_use = 0  # The end of the last temporary that is still needed, in bytes.
        self._scratch_bytes = 0  # The most that has been in use at once.

    def build(self, name: str) -> Program:
        return Program(name, self._steps, self._scratch_bytes, self._checks)

    def temporary(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> Operand:
        """Reserves an uninitialized tensor for later steps. It is contiguous unless `strides` are given."""
        operand = Operand.contiguous(shape, dtype, self.device)
        if strides is not None:
            operand = operand._replace(strides=tuple(strides))
        offset = round_up(self._scratch_in_use, _TEMPORARY_ALIGNMENT_BYTES)
        self._scratch_in_use = offset + round_up(max(operand.span_bytes, 1), VECTOR_BYTES)
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_in_use)
        return operand._replace(buffer=SCRATCH, offset_bytes=offset)

    def add_step(self, action: Callable[..., object], *arguments: Argument) -> None:
        self._steps.append(Step(action, arguments))

    def add_check(self, check: Callable[..., object], *inputs: Argument) -> None:
        """Adds one of `Program.checks`. It runs before every step, so it cannot read a temporary."""
        self._checks.append(Step(check, inputs))

    def add_torch_op(self, overload: OpOverload, *arguments: Argument) -> None:
        self.add_step(TorchOp(overload), *arguments)

    def include(self, program: Program, /, **buffers: Operand | None) -> None:
        """Adds another program's steps. `buffers` says which view of ours stands for each of its buffers.

        Later steps reuse the memory of its temporaries.
        """
        in_use = self._scratch_in_use
        if program.scratch_bytes:
            buffers[SCRATCH] = self.temporary([program.scratch_bytes], torch.uint8)
        self._steps += [step.rebound(buffers) for step in program.steps]
        self._checks += [check.rebound(buffers) for check in program.checks]
        self._scratch_in_use = in_use

    def fill(self, target: Operand, value: float) -> None:
        if math.prod(target.shape):
            self.add_torch_op(torch.ops.aten.fill_.Scalar, _copyable(target), value)

    def copy(self, target: Operand, source: Operand, drop_nan: bool = False) -> None:
        """Adds steps that broadcast `source` to `target`, and convert it to that dtype.

        With `drop_nan`, a conversion turns each NaN into zero first.
        """
        aten, in_use = torch.ops.aten, self._scratch_in_use
        if source.dtype == target.dtype:
            target, source = _copyable(target), _copyable(source)
        elif source.dtype == torch.bool:
            # Any byte but zero means True, while `copy_` would convert the byte's own value.
            flags = self.temporary(source.shape, torch.bool, source.dense_strides)
            self.add_torch_op(aten.ne.Scalar_out, _copyable(source), 0, flags)
            source = flags
        else:
            if drop_nan and source.dtype in FLOATS:
                numbers = self.temporary(source.shape, source.dtype, source.dense_strides)
                # The constants are what replaces NaN, +inf and -inf.
                self.add_torch_op(aten.nan_to_num.out, source, 0.0, math.inf, -math.inf, numbers)
                source = numbers
            if rounds_through_float32(source.dtype, target.dtype):
                rounded = self.temporary(source.shape, torch.float32, source.dense_strides)
                self.add_torch_op(aten.copy_.default, rounded, source, False)
                source = rounded
        # The last argument of `copy_` is `non_blocking`.
        self.add_torch_op(aten.copy_.default, target, source, False)
        self._scratch_in_use = in_use
