"""What the plans of `add` and of the reductions share."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch

from ._backends import backend
from ._geometry import AddGeometry
from ._overlap import byte_span, overlap, overlaps_itself
from ._preference import parse_preference
from ._problem import AddProblem, Kernel, Problem
from ._select import select
from ._shapes import Operand, Signature, check_out
from ._torch_private import current_cuda_device, empty_on_cpu, empty_on_cuda

PLANS_KEPT = 2048

# More than any GPU holds, and few enough that no launch has 2^31 blocks.
_MOST_ELEMENTS_ON_A_GPU = 1 << 38


def signature(tensor: torch.Tensor) -> Signature:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15


@dataclass(frozen=True)
class Plan:
    """`run(*inputs, out)` fills a tensor like `result`."""

    inputs: tuple[Operand, ...]
    result: Operand
    run: Callable[..., None]
    problem: Problem
    backend: str
    kernel: str
    shortcut: object = None

    @cached_property
    def spans(self) -> tuple[int, ...]:
        """In bytes, of the inputs and then the result."""
        return tuple(each.span_bytes for each in (*self.inputs, self.result))

    @cached_property
    def new_result(self) -> Callable[[], torch.Tensor]:
        shape, strides, dtype, device = self.result
        if device.type == "cpu":
            return partial(empty_on_cpu, tuple(shape), tuple(strides), dtype)
        if device.type == "cuda" and torch.cuda.device_count() == 1:
            return partial(empty_on_cuda, tuple(shape), tuple(strides), dtype)
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


@cache
def _warn_of_reference() -> None:
    warnings.warn(
        "torch_reduce_ops is running CUDA tensors on the slow `reference` backend. Install triton, or "
        "reinstall torch_reduce_ops with nvcc on PATH; `python -m torch_reduce_ops` says what is missing.",
        RuntimeWarning,
        stacklevel=2,
    )


def choose_kernel(problem: Problem, preference: str) -> tuple[str, Kernel]:
    """The selected backend's kernel, made to run on the problem's device."""
    g = problem.geometry
    elements = g.count if isinstance(g, AddGeometry) else g.rows * g.length
    if problem.device.type == "cuda" and elements > _MOST_ELEMENTS_ON_A_GPU:
        raise RuntimeError(f"a call on a GPU may cover at most 2^38 elements, but this one has {elements}")
    name = select(problem, preference)
    chosen = backend(name)
    kernel = chosen.add(problem) if isinstance(problem, AddProblem) else chosen.reduce(problem)
    if problem.device.type != "cuda":
        return name, kernel
    index, launch = problem.device.index, kernel.run
    last_resort = name == "reference" and not parse_preference(preference)
    if torch.cuda.device_count() == 1 and not last_resort:
        return name, kernel

    def run(*tensors: torch.Tensor) -> None:
        if last_resort:
            _warn_of_reference()
        if current_cuda_device() == index:
            launch(*tensors)
        else:
            with torch.cuda.device(index):
                launch(*tensors)

    return name, kernel._replace(run=run)


def checked_out(op: str, out: Signature, result: Operand) -> Operand:
    operand = Operand(*out[:4])
    check_out(op, operand, result.shape, result.dtype, result.device)
    if overlaps_itself(operand.shape, operand.strides):
        raise RuntimeError(
            f"redux::{op}: out overlaps itself: more than one element of the written-to tensor "
            "refers to a single memory location"
        )
    return operand


def check_storage(op: str, tensor: torch.Tensor, span_bytes: int) -> None:
    """A storage can be shrunk under its tensors, as FSDP does to free them."""
    held = tensor.untyped_storage().nbytes()
    if span_bytes and tensor.storage_offset() * tensor.itemsize + span_bytes > held:
        raise RuntimeError(
            f"redux::{op}: a tensor of shape {list(tensor.shape)} reaches past its storage of {held} bytes"
        )


def check_apart(op: str, input: torch.Tensor, out: torch.Tensor) -> None:
    source, target = input.untyped_storage(), out.untyped_storage()
    gap = target.data_ptr() - source.data_ptr()
    if gap >= source.nbytes() or -gap >= target.nbytes() or input.device != out.device:
        return
    first, second = ((each.shape, each.stride(), each.element_size()) for each in (input, out))
    if byte_span(first) and byte_span(second) and overlap(first, second, out.data_ptr() - input.data_ptr()):
        raise RuntimeError(
            f"redux::{op}: out overlaps an input: some elements of the input tensor and the written-to "
            "tensor refer to a single memory location"
        )


def begin_writing(op: str, out: torch.Tensor) -> None:
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)
    elif not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"redux::{op}: Inplace update to inference tensor outside InferenceMode is not allowed"
        )
