"""Builds a program of Triton launches whose arguments are given by name, for kernels that have many."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._core.program import Argument, ProgramBuilder

from ..gpu import DeviceInfo
from .launch import Launch, Layout, Pointer, Tiled, Variant


class TensorArgument(NamedTuple):
    """A tensor of the program, and the form in which a kernel takes it."""

    tensor: Argument
    form: Pointer | Tiled
    layout: Layout | None = None  # The shape and strides of a Tiled tensor.


class Int32(int):
    """Marks a kernel's argument as a 32-bit integer. A plain `int` is passed in 64 bits."""


def pointer(tensor: Argument, dtype: torch.dtype, alignment_bytes: int | None = None) -> TensorArgument:
    """Returns a tensor as a plain pointer. By default the compiler assumes only an element's alignment."""
    return TensorArgument(tensor, Pointer(dtype, alignment_bytes or dtype.itemsize))


@cache
def _stride_source(parameter: str) -> tuple[str, str]:
    """Returns the argument and the field that hold a stride: ("key_strides", "row") for `key_row_stride`."""
    tensor, dim, _ = parameter.rsplit("_", 2)
    return f"{tensor}_strides", dim


class TritonBuilder(ProgramBuilder):
    """A ProgramBuilder that can add the launches of Triton kernels, planned for `gpu`."""

    def __init__(self, device: torch.device, gpu: DeviceInfo) -> None:
        super().__init__(device)
        self.gpu = gpu

    def launch(
        self,
        kernel: Any,
        programs: int,
        warps: int,
        stages: int = 3,
        asserts: bool = False,
        most_registers: int | None = None,
        **arguments: Any,
    ) -> None:
        """Adds a launch of `programs` thread blocks. The next four parameters go into its Variant.

        `arguments` are matched to the kernel's parameters by name, and any that match none are ignored. A
        name in capitals is a compile-time constant. A named tuple of strides supplies one parameter per
        field: `key_strides.row` is passed as `key_row_stride`. A parameter may also take a whole named tuple,
        of tensors or of integers, whose fields the kernel reads by name.
        """
        tensors, integers, constants, parameters = [], [], [], []

        def add(argument: Any) -> Any:
            """Collects an argument's tensors and integers, and returns its type."""
            if isinstance(argument, TensorArgument):
                tensors.append(argument)
                return "pointer"
            if isinstance(argument, tuple):
                return argument._make(map(add, argument))  # type: ignore[attr-defined]
            integers.append(int(argument))
            return "i32" if isinstance(argument, Int32) else "i64"

        for name in kernel.arg_names:
            if name not in arguments:
                strides, dim = _stride_source(name)
                parameters.append(add(getattr(arguments[strides], dim)))
            elif name.isupper():
                constants.append((name, arguments[name]))
            else:
                parameters.append(add(arguments[name]))
        forms = tuple(argument.form for argument in tensors)
        layouts = [argument.layout for argument in tensors if argument.layout]
        variant = Variant(
            kernel, forms, tuple(constants), warps, asserts, most_registers, stages, tuple(parameters)
        )
        launch = Launch(variant, programs, integers, self.gpu.architecture, layouts)
        self.add_step(launch, *[argument.tensor for argument in tensors])
