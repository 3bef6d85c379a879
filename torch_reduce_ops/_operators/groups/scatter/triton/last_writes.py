"""`_last_writes` in Triton, which lets the last write win where an index names a position more than once.

An *entry* is one element of the index, and its *destination* is the position that it names. The index is seen
as (outer, length, inner), and a *line* is `index[o, :, i]`. For each entry, the result is the position of the
last entry of its line with the same destination. So the line [3, 1, 3] gives [2, 1, 2].

Each line has its own *slots* in a table. There is one per destination, unless there are over twice as many
destinations as entries, and then the slots are a hash table. The work has three stages: clear the table,
raise each slot to the greatest position that claims it, and read each entry's slot. The atomics are on
integers, and a maximum does not depend on their order.
"""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton import architecture_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program, ProgramBuilder

from ..problem import LastWritesProblem
from . import tuning
from .kernels import to_destination

_STAGES = "CLEARS", "CLAIMS", "READS"
_FREE = tl.constexpr(-1)  # What a slot holds until it is claimed.
_NEVER_STORED = tl.constexpr(-2)  # No slot ever holds this, so a compare-and-swap that expects it fails.


@triton.jit
def _claim_slots(table, index, position, stride, destinations, slots, mask, HASHED: tl.constexpr):
    """Leaves each destination's last position in its slot, and returns each entry's slot.

    A hash table must have more slots than the line has entries, so that every search ends. A negative index
    counts from the end.
    """
    destination = to_destination(tl.load(index + position * stride, mask, 0), destinations, True)
    if HASHED:
        # Fibonacci hashing with linear probing. A slot stores only a position, so the destination that owns
        # it is found by reading the index at that position.
        slot = ((destination.to(tl.uint64) * 0x9E3779B97F4A7C15) >> 20).to(tl.int64) % slots
        searching = mask
        while tl.max(searching.to(tl.int32)) > 0:
            # `atomic_cas` takes no mask, so entries that have found their slots make a swap that must fail.
            slot_pointer = table + slot
            expected = tl.where(searching, _FREE, _NEVER_STORED).to(position.dtype)
            owner = tl.atomic_cas(slot_pointer, expected, position, sem="relaxed")
            is_taken = searching & (owner >= 0)
            owner_destination = to_destination(
                tl.load(index + owner * stride, is_taken, 0), destinations, True
            )
            searching = is_taken & (owner_destination != destination)
            slot = tl.where(searching, (slot + 1) % slots, slot)
    else:
        slot = tl.minimum(tl.maximum(destination, 0), slots - 1)
    tl.atomic_max(table + slot, position, mask, sem="relaxed")
    return slot


@triton.jit
def last_writes_kernel(
    index,
    table,
    out,
    outer,  # The index's three sizes, and then its three strides.
    length,
    inner,
    outer_stride,
    stride,
    inner_stride,
    destinations,
    slots,  # Per line.
    BLOCK: tl.constexpr,
    HASHED: tl.constexpr,
    CLEARS: tl.constexpr,
    CLAIMS: tl.constexpr,
    READS: tl.constexpr,
):
    """Runs the stages whose flags are set, with BLOCK entries for each Triton program.

    If claiming and reading are separate launches, `out` keeps each entry's slot between the two. A launch
    may run several stages only if it has one program, since the barriers do not reach other programs.
    """
    POSITION: tl.constexpr = table.dtype.element_ty
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if CLEARS:
        for first in range(0, outer * inner * slots, tl.num_programs(0).to(tl.int64) * BLOCK):
            free = tl.full((BLOCK,), _FREE, POSITION)
            tl.store(table + first + entry, free, first + entry < outer * inner * slots)
        tl.debug_barrier()
    mask = entry < outer * length * inner
    safe_entry = tl.where(mask, entry, 0)
    outer_index = safe_entry // (length * inner)
    position, column = safe_entry // inner % length, safe_entry % inner
    table += (outer_index * inner + column) * slots
    if CLAIMS:
        index += outer_index * outer_stride + column * inner_stride
        slot = _claim_slots(table, index, position.to(POSITION), stride, destinations, slots, mask, HASHED)
        if not READS:
            tl.store(out + entry, slot, mask)
        tl.debug_barrier()
    elif READS:
        slot = tl.load(out + entry, mask, 0)
    if READS:  # ".cg" reads from the L2 cache, where the atomics took effect.
        tl.store(out + entry, tl.load(table + slot, mask, 0, cache_modifier=".cg").to(tl.int64), mask)


def plan_last_writes(problem: LastWritesProblem) -> Program:
    lines, block, builder = problem.lines, tuning.LAST_WRITES_BLOCK_ENTRIES, ProgramBuilder(problem.device)
    is_hashed = problem.destinations > 2 * lines.length
    slots = 2 * lines.length if is_hashed else problem.destinations
    position_dtype = torch.int32 if lines.length < 1 << 31 else torch.int64
    table = builder.temporary([lines.outer, lines.inner, slots], position_dtype)
    dtypes = problem.index_element, position_dtype, torch.int64
    pointers = tuple(Pointer(dtype, dtype.itemsize) for dtype in dtypes)
    programs = ceil_div(lines.outer * lines.length * lines.inner, block)
    integers = *lines, problem.destinations, slots

    # Each stage must end before the next begins. A single block ensures that with barriers, in one launch.
    for stages in [_STAGES] if programs == 1 else [[stage] for stage in _STAGES]:
        constants = ("BLOCK", block), ("HASHED", is_hashed), *((name, name in stages) for name in _STAGES)
        variant = Variant(last_writes_kernel, pointers, constants, warps=8, stages=1)
        launch = Launch(variant, programs, integers, architecture_of(problem.device))
        builder.add_step(launch, "index", table, "out")
    return builder.build("hash table")
