"""A stable radix sort of a scatter's entries by their keys.

An *entry* is one element of the scatter's index. Its *key* is a non-negative integer that says where in the
target it goes. Its *source* is the offset of its value in memory, and is moved along with the key.

`torch.sort` would cost the host 0.2 ms, and twice the memory. Each pass sorts by one byte of the keys, a
*digit*, from the lowest on. It takes three launches: one counts the digits in each block of entries, one
turns the counts into positions, and one moves the entries there.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.operand import Operand

from . import tuning

_DIGIT_BITS = 8
_DIGITS = tl.constexpr(1 << _DIGIT_BITS)


@triton.jit
def _load_digits(keys, count, shift, BLOCK: tl.constexpr):
    """Returns the digits of this Triton program's block. Padding gets the highest digit, to sort last."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    digits = ((tl.load(keys + entry, entry < count, 0).to(tl.int64) >> shift) & (_DIGITS - 1)).to(tl.int32)
    return tl.where(entry < count, digits, _DIGITS - 1)


@triton.jit
def count_kernel(keys, counts, count, blocks, shift, BLOCK: tl.constexpr):
    """A Triton program counts the digits of one block, into `counts`, of shape (digits, blocks)."""
    histogram = tl.histogram(_load_digits(keys, count, shift, BLOCK), _DIGITS)
    tl.store(counts + tl.arange(0, _DIGITS).to(tl.int64) * blocks + tl.program_id(0), histogram)


@triton.jit
def scan_kernel(counts, totals, blocks, BLOCK: tl.constexpr):
    """Replaces each block's count with the sum of the earlier blocks' counts, with one program per digit.

    `totals` gets each digit's count over all blocks.
    """
    counts += tl.program_id(0).to(tl.int64) * blocks
    total = tl.zeros((), counts.dtype.element_ty)
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        in_block = tl.load(counts + block, block < blocks, 0)
        tl.store(counts + block, total + tl.cumsum(in_block, 0) - in_block, block < blocks)
        total += tl.sum(in_block)
    tl.store(totals + tl.program_id(0), total)


@triton.jit
def move_kernel(
    keys, sources, new_keys, new_sources, counts, totals, count, blocks, shift, BLOCK: tl.constexpr
):
    """Moves each entry behind all entries with a lower digit, and all earlier entries with the same digit.

    A Triton program first sorts its block. Say that 100 entries in all have a digit below 7, of which 3 are
    in this block, and that earlier blocks have 20 sevens. This block's sevens then have the ranks 3, 4, ...
    and go to the positions 120, 121, ..., so `shifts[7]` is 100 + 20 - 3.
    """
    digits = _load_digits(keys, count, shift, BLOCK)
    ranks, every_digit = tl.arange(0, BLOCK), tl.arange(0, _DIGITS)
    in_all, in_block = tl.load(totals + every_digit), tl.histogram(digits, _DIGITS)
    in_earlier_blocks = tl.load(counts + every_digit.to(tl.int64) * blocks + tl.program_id(0))
    # For each digit, this is an entry's new position minus its rank in the sorted block.
    shifts = tl.cumsum(in_all, 0) - in_all + in_earlier_blocks - (tl.cumsum(in_block, 0) - in_block)
    # The position in the block breaks ties, which makes the sort stable.
    sorted_block = tl.sort(digits * BLOCK + ranks)
    old = tl.program_id(0).to(tl.int64) * BLOCK + sorted_block % BLOCK
    new = tl.gather(shifts, sorted_block // BLOCK, 0) + ranks
    tl.store(new_keys + new, tl.load(keys + old, old < count), old < count)
    tl.store(new_sources + new, tl.load(sources + old, old < count), old < count)


@triton.jit
def offsets_kernel(
    keys, offsets, count, groups, search_steps, BLOCK: tl.constexpr, GROUP_IS_KEY: tl.constexpr
):
    """Sets `offsets[g]` to where group g's key starts among the `count` sorted keys, by a binary search.

    With GROUP_IS_KEY, group g has the key g, and otherwise `keys[g]`. So the keys [0, 0, 2] give the offsets
    [0, 2, 2, 3] with it, and [0, 0, 2, 3] without. `search_steps` must be at least `count.bit_length()`.
    """
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = group if GROUP_IS_KEY else tl.load(keys + group, group < groups, 0).to(tl.int64)
    lower = tl.zeros((BLOCK,), tl.int64)  # This many keys are known to be lower.
    for step in range(search_steps):
        probe = lower + (tl.cast(1, tl.int64) << (search_steps - 1 - step))
        is_lower = (probe <= count) & (tl.load(keys + probe - 1, probe <= count, 0).to(tl.int64) < key)
        lower = tl.where(is_lower, probe, lower)
    tl.store(offsets + group, tl.where(group < groups, lower, count), group <= groups)


def _aligned_pointers(**temporaries: Operand) -> dict[str, Any]:
    return {name: pointer(tensor, tensor.dtype, VECTOR_BYTES) for name, tensor in temporaries.items()}


def add_sort(
    builder: TritonBuilder, keys: Operand, sources: Operand, key_count: int
) -> tuple[Operand, Operand]:
    """Adds the passes that sort by keys below `key_count`, and returns the sorted keys and sources.

    The passes alternate between the two tensors that are passed and two new ones.
    """
    (count,), block = keys.shape, tuning.SORT_BLOCK_ENTRIES
    blocks, count_dtype = ceil_div(count, block), torch.int32 if count < 1 << 30 else torch.int64
    new_keys, new_sources = builder.temporary([count], keys.dtype), builder.temporary([count], sources.dtype)
    counts = builder.temporary([_DIGITS.value, blocks], count_dtype)
    totals = builder.temporary([_DIGITS.value], count_dtype)

    for shift in range(0, (key_count - 1).bit_length(), _DIGIT_BITS):
        arguments = _aligned_pointers(keys=keys, sources=sources, new_keys=new_keys, new_sources=new_sources)
        arguments.update(_aligned_pointers(counts=counts, totals=totals))
        arguments.update(count=count, blocks=blocks, shift=shift, BLOCK=block)
        for kernel, programs in (count_kernel, blocks), (scan_kernel, _DIGITS.value), (move_kernel, blocks):
            builder.launch(kernel, programs, tuning.SORT_WARPS, stages=1, **arguments)
        keys, sources, new_keys, new_sources = new_keys, new_sources, keys, sources
    return keys, sources


def add_offsets(builder: TritonBuilder, keys: Operand, offsets: Operand, group_is_key: bool) -> None:
    """Adds the launch that fills `offsets`, which has one more element than there are groups."""
    count, groups, block = keys.shape[0], offsets.shape[0] - 1, tuning.SEARCH_BLOCK_GROUPS
    arguments = _aligned_pointers(keys=keys, offsets=offsets)
    arguments.update(count=count, groups=groups, search_steps=count.bit_length(), GROUP_IS_KEY=group_is_key)
    builder.launch(offsets_kernel, ceil_div(groups + 1, block), warps=4, stages=1, **arguments, BLOCK=block)
