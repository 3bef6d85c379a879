"""Makes a problem of a call, with copies of the tensors that a kernel cannot read in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.rules import Call, Planner

from .problem import Attention, AttentionProblem, Mask, Strides
from .shapes import Shapes, scale_of

_MASK = 3  # Its place among a kernel's tensors.


def _strides(operand: Operand) -> list[int]:
    """0 along a dim of one element, so that it is broadcast."""
    return [stride * (size > 1) for size, stride in zip(operand.shape, operand.strides, strict=True)]


def _problem(call: Call, operands: Sequence[Any]) -> AttentionProblem:
    query, key, value, mask, *rest = operands
    batch, heads, queries, head_size = query.shape
    keys, vector = key.shape[2], VECTOR_BYTES // query.dtype.itemsize
    sizes = batch, heads, max(heads, 1) // max(key.shape[1], 1), queries, keys, head_size, value.shape[3]
    masking = Mask.NONE if mask is None else Mask.BOOLEAN if mask.dtype == torch.bool else Mask.ADDITIVE
    *mask_strides, mask_column = _strides(mask) if mask else [0] * 4
    mask_element = mask.dtype if masking is Mask.ADDITIVE else torch.uint8
    dense = query, key, value, *rest
    strides = [Strides(*_strides(each)[:3]) for each in dense]
    options = 1 if call.is_causal else keys, float(scale_of(call)), masking, mask_element, mask_column
    fields: Any = *sizes, *options, Strides(*mask_strides), *strides[:4], len(rest) > 1, *strides[4:]
    attention = Attention(query.dtype, *fields)
    steps = head_size, value.shape[3], *(step for each in strides for step in each)
    aligned = not any(each.misalignment for each in dense) and not any(step % vector for step in steps)
    return AttentionProblem(query.device, attention, aligned)


def _has_gaps(operand: Operand | None) -> bool:
    return operand is not None and operand.shape[-1] > 1 and operand.strides[-1] != 1


def _fill_zeros(results: int) -> Kernel:
    def run(*tensors: Tensor) -> None:
        for each in tensors[-results:]:
            each.zero_()

    return Kernel("none (empty)", run)


def plan_four_dims(
    call: Call, inputs: Sequence[Operand | None], results: Sequence[Operand], choose: Planner
) -> Kernel:
    copied = [place != _MASK and _has_gaps(each) for place, each in enumerate(inputs)]
    operands = [
        Operand.contiguous(each.shape, each.dtype, each.device) if each and copy else each
        for each, copy in zip(inputs, copied, strict=True)
    ]
    problem = _problem(call, [*operands, *results])
    a = problem.attention
    if math.prod((a.batch, a.heads, a.queries, a.keys, a.value_size)) == 0:
        # A backend is still chosen, and is spared sizes of zero.
        choose(problem._replace(attention=a._replace(batch=1, heads=1, group=1, queries=1, keys=1)))
        return _fill_zeros(len(results))
    kernel = choose(problem)
    if not any(copied):
        return kernel

    def copy_and_run(*tensors: Tensor) -> None:
        own = (
            each.detach().contiguous() if copy else each for each, copy in zip(tensors, copied, strict=False)
        )
        kernel.run(*own, *tensors[len(copied) :])

    return Kernel(f"{kernel.name}, with copied operands", copy_and_run)


def plan_forward(call: Call, result: Operand, choose: Planner) -> Kernel:
    shapes, (query, key, value, mask) = Shapes.of(call), call[:4]
    rank = len(result.shape)
    if rank == 4 and [tuple(each.shape[:-2]) for each in call[:3]] == [
        shapes.leading,
        *[(shapes.leading[0], shapes.key_heads)] * 2,
    ]:
        scores = (*result.shape[:3], key.shape[2])
        mask = mask and mask._replace(shape=scores, strides=mask.strides_as(scores))
        return plan_four_dims(call, [query, key, value, mask], [result], choose)

    def reshaped(*tensors: Any) -> list[Any]:
        return [*shapes.inputs(*tensors[:-1]), shapes.four_dims(tensors[-1])]

    # Tensors with no data show which are views, and so keep their addresses.
    given = *call[:4], result
    blanks = [each and torch.empty_strided(*each[:2], dtype=each.dtype, device="meta") for each in given]
    operands: list[Any] = [None] * len(given)
    copies = False
    for place, (old, blank, new) in enumerate(zip(given, blanks, reshaped(*blanks), strict=True)):
        if old:
            is_view = new.untyped_storage() is blank.untyped_storage()
            operands[place] = Operand(
                new.shape, new.stride(), old.dtype, old.device, old.misalignment * is_view
            )
            copies |= not is_view
    kernel = plan_four_dims(call, operands[:-1], operands[-1:], choose)
    if not copies and kernel.native:
        return kernel
    return Kernel(
        kernel.name + ", with copied operands" * (copies and "copied" not in kernel.name),
        lambda *tensors: kernel.run(
            *reshaped(*(None if each is None else each.detach() for each in tensors))
        ),
    )
