"""What the plans of `add` and of the reductions share."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import _lru_cache_wrapper, cache, cached_property, lru_cache, partial
from typing import Any

import torch

from ._backends import backend
from ._geometry import AddGeometry
from ._overlap import byte_span, overlap, overlaps_itself
from ._preference import parse_preference
from ._problem import AddProblem, Kernel, Problem
from ._select import giving_up, select, why_only_reference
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

    def execute(self, *inputs: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor | None:
        if out is None:
            result = self.new_result()
            self.run(*inputs, result)
            return result
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        self.run(*inputs, out)
        return None


_plan_caches: list[Any] = []


def keeping_plans(planner: Callable[..., Plan]) -> _lru_cache_wrapper[Plan]:
    cached = lru_cache(maxsize=PLANS_KEPT)(planner)
    _plan_caches.append(cached)
    return cached


@cache
def _warn_of_reference(reasons: str) -> None:
    warnings.warn(
        f"torch_reduce_ops is running CUDA tensors on the slow `reference` backend, since:{reasons}",
        RuntimeWarning,
        stacklevel=2,
    )


def _kernel_of(name: str, problem: Problem) -> Kernel:
    chosen = backend(name)
    return chosen.add(problem) if isinstance(problem, AddProblem) else chosen.reduce(problem)


def _or_the_next(name: str, problem: Problem, launch: Callable[..., None]) -> Callable[..., None]:
    """A JIT backend can turn out not to work only when it first runs, and by then it has written nothing."""

    def run(*tensors: torch.Tensor) -> None:
        try:
            return launch(*tensors)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            with giving_up(name, error):
                choose_kernel(problem, "")[1].run(*tensors)
        for plans in _plan_caches:
            plans.cache_clear()

    return run


def choose_kernel(problem: Problem, preference: str) -> tuple[str, Kernel]:
    """The selected backend's kernel, made to run on the problem's device."""
    g = problem.geometry
    elements = g.count if isinstance(g, AddGeometry) else g.rows * g.length
    if problem.device.type == "cuda" and elements > _MOST_ELEMENTS_ON_A_GPU:
        raise RuntimeError(f"a call on a GPU may cover at most 2^38 elements, but this one has {elements}")
    name, automatic = select(problem, preference), not parse_preference(preference)
    kernel = _kernel_of(name, problem)
    if automatic and name != "reference":
        kernel = kernel._replace(run=_or_the_next(name, problem, kernel.run))
    index, launch, last_resort = problem.device.index, kernel.run, automatic and name == "reference"
    if problem.device.type != "cuda" or (torch.cuda.device_count() == 1 and not last_resort):
        return name, kernel

    def run(*tensors: torch.Tensor) -> None:
        if last_resort:
            _warn_of_reference(why_only_reference(problem))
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


def check_writable(op: str, out: torch.Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"redux::{op}: Inplace update to inference tensor outside InferenceMode is not allowed"
        )
