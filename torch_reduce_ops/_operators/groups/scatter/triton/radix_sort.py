"""A stable radix sort of a scatter's entries by their keys, as launches that the shortcut can repeat.

`torch.sort` would take the host 0.2 ms, and twice the memory. Each pass sorts by one byte of the keys, from
the lowest: it counts each block's digits, turns the counts into places, and moves the entries there.
"""

# mypy: disable-error-code="no-untyped-def"
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton import tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.steps import Scratch, Step
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div

_DIGITS = tl.constexpr(256)


@triton.jit
def _digits(keys, count, shift, BLOCK: tl.constexpr):
    """Of this program's block. Entries past the end get the highest digit, so that they stay last."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    digits = (tl.load(keys + entry, entry < count, 0).to(tl.int64) >> shift & _DIGITS - 1).to(tl.int32)
    return tl.where(entry < count, digits, _DIGITS - 1)


@triton.jit
def count_kernel(keys, counts, count, blocks, shift, BLOCK: tl.constexpr):
    """`counts` is (digit, block)."""
    found = tl.histogram(_digits(keys, count, shift, BLOCK), _DIGITS)
    tl.store(counts + tl.arange(0, _DIGITS).to(tl.int64) * blocks + tl.program_id(0), found)


@triton.jit
def scan_kernel(counts, totals, blocks, BLOCK: tl.constexpr):
    """A program takes one digit, and replaces each block's count with the sum of the earlier blocks'."""
    counts += tl.program_id(0).to(tl.int64) * blocks
    total = tl.zeros((), counts.dtype.element_ty)
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        found = tl.load(counts + block, block < blocks, 0)
        tl.store(counts + block, total + tl.cumsum(found, 0) - found, block < blocks)
        total += tl.sum(found)
    tl.store(totals + tl.program_id(0), total)


@triton.jit
def move_kernel(
    keys, sources, new_keys, new_sources, counts, totals, count, blocks, shift, BLOCK: tl.constexpr
):
    """An entry goes behind all those with a lower digit, and behind the earlier ones with its own."""
    digits = _digits(keys, count, shift, BLOCK)
    ranks, every_digit = tl.arange(0, BLOCK), tl.arange(0, _DIGITS)
    in_all, in_block = tl.load(totals + every_digit), tl.histogram(digits, _DIGITS)
    in_earlier_blocks = tl.load(counts + every_digit.to(tl.int64) * blocks + tl.program_id(0))
    starts = tl.cumsum(in_all, 0) - in_all + in_earlier_blocks - (tl.cumsum(in_block, 0) - in_block)
    in_order = tl.sort(digits * BLOCK + ranks)
    old = tl.program_id(0).to(tl.int64) * BLOCK + in_order % BLOCK
    new = tl.gather(starts, in_order // BLOCK, 0) + ranks
    tl.store(new_keys + new, tl.load(keys + old, old < count), old < count)
    tl.store(new_sources + new, tl.load(sources + old, old < count), old < count)


@triton.jit
def offsets_kernel(keys, offsets, count, groups, searches, BLOCK: tl.constexpr, BY_PLACE: tl.constexpr):
    """Finds where each group's key starts in the sorted keys. A group is a key, or else a sorted entry."""
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wanted = group if BY_PLACE else tl.load(keys + group, group < groups, 0).to(tl.int64)
    lower = tl.zeros((BLOCK,), tl.int64)  # So many keys are known to be lower.
    for search in range(searches):
        more = lower + (tl.cast(1, tl.int64) << (searches - 1 - search))
        is_lower = (more <= count) & (tl.load(keys + more - 1, more <= count, 0).to(tl.int64) < wanted)
        lower = tl.where(is_lower, more, lower)
    tl.store(offsets + group, tl.where(group < groups, lower, count), group <= groups)


def _pointers(*dtypes: torch.dtype) -> tuple[Pointer, ...]:
    return tuple(Pointer(each, VECTOR_BYTES) for each in dtypes)


def plan_sort(
    entries: Sequence[Scratch], key_count: int, first_place: int, architecture: int
) -> tuple[list[Step], list[Scratch], Sequence[int]]:
    """Sorts `entries`, which are the keys and the sources, at `first_place` and the place after it.

    Returns the steps, the scratch memory that follows those two, and the places of the sorted pair.
    """
    (key, count), (source, _) = entries
    blocks, counter = ceil_div(count, tuning.SORT_BLOCK), torch.int32 if count < 1 << 30 else torch.int64
    old, new, tallies = (range(first_place + at, first_place + at + 2) for at in (0, 2, 4))

    def step(
        kernel: object, dtypes: Sequence[torch.dtype], places: Sequence[int], programs: int, *integers: int
    ) -> Step:
        variant = Variant(
            kernel, _pointers(*dtypes), (("BLOCK", tuning.SORT_BLOCK),), tuning.SORT_WARPS, stages=1
        )
        return Step(Launch(variant, programs, integers, architecture), places)

    steps = []
    for shift in range(0, (key_count - 1).bit_length(), 8):
        steps += [
            step(count_kernel, [key, counter], [old[0], tallies[0]], blocks, count, blocks, shift),
            step(scan_kernel, [counter] * 2, tallies, _DIGITS.value, blocks),
            step(
                move_kernel,
                [key, source] * 2 + [counter] * 2,
                [*old, *new, *tallies],
                blocks,
                count,
                blocks,
                shift,
            ),
        ]
        old, new = new, old
    return steps, [*entries, Scratch(counter, _DIGITS.value * blocks), Scratch(counter, _DIGITS.value)], old


def plan_offsets(keys: Scratch, groups: int, by_place: bool, architecture: int) -> Launch:
    """The launch takes the sorted keys, and room for one more offset than there are groups."""
    constants = ("BLOCK", tuning.SEARCH_BLOCK), ("BY_PLACE", by_place)
    variant = Variant(offsets_kernel, _pointers(keys.dtype, torch.int64), constants, 4, stages=1)
    integers = keys.elements, groups, keys.elements.bit_length()
    return Launch(variant, ceil_div(groups + 1, tuning.SEARCH_BLOCK), integers, architecture)
