"""The checks of a call that depend on where its tensors lie, and so cannot be part of its plan."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.operand import Operand
from .._core.overlap import byte_span, overlap


def check_storage(op: str, tensor: Tensor, span_bytes: int) -> None:
    """A storage can be shrunk under its tensors, as FSDP does to free them."""
    held = tensor.untyped_storage().nbytes()
    if span_bytes and tensor.storage_offset() * tensor.itemsize + span_bytes > held:
        raise RuntimeError(
            f"redux::{op}: a tensor of shape {list(tensor.shape)} reaches past its storage of {held} bytes"
        )


def is_exactly(input: Tensor, out: Tensor) -> bool:
    if input.data_ptr() != out.data_ptr() or input.itemsize != out.itemsize or input.numel() != out.numel():
        return False
    strides = zip(out.shape, Operand.of(input).strides_as(out.shape), out.stride(), strict=True)
    return all(size == 1 or read == written for size, read, written in strides)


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
