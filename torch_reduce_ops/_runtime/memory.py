"""The checks of a call that depend on where its tensors lie in memory, and so cannot be part of its plan.

csrc/runtime/kernel.cpp makes the same checks more roughly, and leaves any call in doubt to these.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.operand import Operand
from .._core.overlap import byte_span, overlap
from .plans import Plan
from .rules import Operator


def check_memory(op: Operator[Any], plan: Plan, inputs: Mapping[str, Any], out: Tensor | None) -> None:
    """Raises if a tensor reaches past its storage, or if `out` cannot be written."""
    for name, span_bytes in plan.span_bytes.items():
        _check_storage(op.name, inputs.get(name, out), span_bytes)
    if out is None:
        return
    for input in inputs.values():
        if input is not None and not (op.elementwise and _is_same_view(input, out)):
            _check_no_overlap(op.name, input, out)
    check_writable(op.name, out)


def check_writable(op: str, out: Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"redux::{op}: Inplace update to inference tensor outside InferenceMode is not allowed"
        )


def _check_storage(op: str, tensor: Tensor, span_bytes: int) -> None:
    """Raises if the storage has been shrunk under its tensor, which is how FSDP frees a parameter."""
    size = tensor.untyped_storage().nbytes()
    if span_bytes and tensor.storage_offset() * tensor.itemsize + span_bytes > size:
        raise RuntimeError(
            f"redux::{op}: a tensor of shape {list(tensor.shape)} reaches past its storage of {size} bytes"
        )


def _is_same_view(input: Tensor, out: Tensor) -> bool:
    """Whether each element of `out` is the very element of `input` that it is computed from."""
    if input.data_ptr() != out.data_ptr() or input.itemsize != out.itemsize or input.numel() != out.numel():
        return False
    strides = zip(out.shape, Operand.of(input).strides_as(out.shape), out.stride(), strict=True)
    return all(size == 1 or read == written for size, read, written in strides)


def _check_no_overlap(op: str, input: Tensor, out: Tensor) -> None:
    source, target = input.untyped_storage(), out.untyped_storage()
    gap = target.data_ptr() - source.data_ptr()
    if gap >= source.nbytes() or -gap >= target.nbytes() or input.device != out.device:
        return
    first, second = ((tensor.shape, tensor.stride(), tensor.itemsize) for tensor in (input, out))
    if byte_span(first) and byte_span(second) and overlap(first, second, out.data_ptr() - input.data_ptr()):
        raise RuntimeError(
            f"redux::{op}: out overlaps an input: some elements of the input tensor and the written-to "
            "tensor refer to a single memory location"
        )
