"""Hands plans to the C++ runtime (csrc/runtime/), which repeats their calls without entering Python.

Entering a Python kernel from torch's dispatcher takes as long as a whole small `torch.sum`. The C++ runtime
is the only library that uses torch's C++ ABI, so it is named after the torch that it was built with. Under
any other torch every call goes through Python, and takes tens of microseconds more.

A *plan* holds the steps (kernel launches and copies) and result layouts of one call, and serves every later
call with the same options and layouts. Its tensors are `Operand`s, which are layouts without data. The nested
tuples that are built here are read by csrc/bindings/runtime_module.cpp.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import struct
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from .._core.operand import Operand
from .._core.program import SCRATCH, Argument, Step, TorchOp
from . import call_text
from .rules import Operator

if TYPE_CHECKING:
    from .plans import Plan

# The values of c10::ScalarType. Saved models hold them, so they never change.
_DTYPE_CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.uint16: 27,
    torch.uint32: 28,
    torch.uint64: 29,
}


@cache
def load() -> ModuleType | str:
    """Returns the library, or the reason why there is none."""
    version = re.sub(r"\W", "_", torch.__version__)
    try:
        return importlib.import_module(f".._backends._runtime_{version}", __package__)
    except ModuleNotFoundError:
        return f"was not built for torch {torch.__version__}; reinstall with --no-build-isolation"
    except ImportError as error:
        return f"failed to load ({error}); reinstall with --no-build-isolation"


@cache
def _current_stream_function() -> int:
    """Returns the address of torch's function for the current CUDA stream, which C++ does not link to."""
    if torch.version.cuda is None:
        return 0
    function = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD).aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def register(op: Operator[Any]) -> None:
    """Puts the C++ kernel in front of the operator's Python kernels."""
    library = load()
    if not isinstance(library, str):
        for overload in ("", "out") if op.takes_out else ("",):
            library.register_kernel(
                op.name, overload, op.differentiable, op.elementwise, _current_stream_function()
            )


def _integers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}q", *numbers)


def _device_index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def _key_of_argument(argument: Any, any_shape: bool) -> bytes:
    """Writes the same bytes as `append_argument` in csrc/runtime/plans.cpp."""
    if isinstance(argument, Operand):
        layout = () if any_shape else (argument.misalignment, *argument.shape, *argument.strides)
        return _integers(
            _DTYPE_CODES[argument.dtype], _device_index(argument.device), len(argument.shape), *layout
        )
    if argument is None:
        return _integers(-1)
    if isinstance(argument, float):
        return struct.pack("=d", argument)
    if isinstance(argument, str):
        return _integers(len(argument.encode())) + argument.encode()
    if isinstance(argument, tuple):
        return _integers(len(argument), *argument)
    return _integers(1, _DTYPE_CODES[argument] if isinstance(argument, torch.dtype) else argument)


def _key(op: Operator[Any], plan: Plan, any_shape: bool) -> bytes:
    """Returns what C++ looks the plan up by. With `any_shape` it leaves out sizes, strides and addresses."""
    name, arguments = op.name, op.arguments(plan.call)
    if plan.takes_out:
        name, arguments = f"{name}.out", [*arguments, *plan.results]
    parts = [_key_of_argument(argument, any_shape) for argument in arguments]
    return b"".join([name.encode(), bytes([any_shape]), *parts, os.fsencode(plan.selector.preference)])


def _encode_layout(operand: Operand) -> tuple[Any, ...]:
    return tuple(operand.shape), tuple(operand.strides), _DTYPE_CODES[operand.dtype]


def _encode_step(step: Step, buffers: Sequence[str]) -> tuple[Any, ...] | None:
    """Returns the fields of a Step in csrc/runtime/plans.h, or None if only Python can run the step.

    They are (launcher's address, packed parameters, arguments) for a kernel, and (name, overload, arguments)
    for one of torch's operators. A tensor argument is (its buffer's index in `buffers`, byte offset, layout).
    """

    def encode(argument: Argument) -> Any:
        if isinstance(argument, Operand):
            return buffers.index(argument.buffer), argument.offset_bytes, _encode_layout(argument)
        return argument

    action = step.action.packed() if hasattr(step.action, "packed") else None
    return action and (*action, tuple(map(encode, step.arguments)))


def _encode_inputs(op: Operator[Any], plan: Plan) -> tuple[tuple[int, int, int], ...]:
    """Returns the fields of an Input in csrc/runtime/plans.h, for each tensor that the caller passes.

    They are its position in the schema, the bytes of storage that it spans, and a mask with a bit for the
    position of each input that must be saved for its gradient.
    """
    inputs = []
    for name in op.tensors(plan.call):
        saved = op.saved_for(plan.call, [name]) if op.differentiable else ()
        saved_bits = sum(1 << op.input_positions[saved_name] for saved_name in saved)
        inputs.append((op.input_positions[name], plan.span_bytes[name], saved_bits))
    if plan.takes_out:
        inputs.append((len(op.argument_names), plan.span_bytes["out"], 0))
    return tuple(inputs)


def hand_over(op: Operator[Any], plan: Plan) -> list[object]:
    """Lets C++ repeat a plan that has run once, for as long as the returned handles live.

    There are none if the library is missing, or if a step needs Python.
    """
    library, buffers = load(), [*op.tensors(plan.call), *op.result_names, SCRATCH]
    if isinstance(library, str) or plan.selector.device.type not in ("cpu", "cuda"):
        return []
    steps = tuple(_encode_step(step, buffers) for step in plan.program.steps)
    if None in steps:
        return []
    results = () if plan.takes_out else tuple(map(_encode_layout, plan.results))
    text, sizes = call_text.describe(op, plan.call, plan.results) if op.differentiable else ("", ())
    derivatives = (
        f"{op.title}Backward",
        text,
        sizes,
        op.saves_results,
        op.broadcast_gradient(plan.call, plan.results),
    )
    common = _device_index(plan.selector.device), _encode_inputs(op, plan), results, derivatives
    handles = [library.remember(_key(op, plan, any_shape=False), steps, plan.program.scratch_bytes, *common)]

    # If the call needed no copy, a general kernel may be able to take it in other shapes too.
    needs_no_copy = not any(isinstance(step.action, TorchOp) for step in plan.program.steps)
    backend, problem = plan.selector.choices[0]
    if problem is not None and needs_no_copy and not plan.takes_out:
        general = op.any_shape(plan.call, backend)
        if general is not None:
            (measure, launcher, params), keepdim = general
            # The launcher gets every buffer at offset 0, with a dummy layout, since it needs only addresses.
            # The size of the scratch memory is 0 here, because C++ measures it for each shape.
            whole_buffers = tuple((index, 0, ((), (), 0)) for index in range(len(buffers)))
            steps = ((launcher, params, whole_buffers),)
            handles.append(
                library.remember(_key(op, plan, any_shape=True), steps, 0, *common, (measure, keepdim))
            )
    return handles
