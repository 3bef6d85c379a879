"""A reduction over groups as its kernels see it, and the index that says where the groups lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.recipe import Recipe


class GroupProblem(NamedTuple):
    """A kernel takes the input, the offsets or the index, and the result. Any size may be 0."""

    device: torch.device
    recipe: Recipe
    lines: Lines
    misalignment: int
    groups: int
    by_index: bool


def check_groups(problem: GroupProblem, given: Tensor) -> None:
    """It reads the values, so on a GPU it waits."""
    length, groups = problem.lines.length, problem.groups
    if problem.by_index:
        lowest, highest = map(int, torch.aminmax(given)) if length else (0, -1)
        if lowest < 0 or highest >= groups:
            bad = lowest if lowest < 0 else highest
            raise IndexError(f"redux::group_reduce: index {bad} is out of bounds for {groups} groups")
    elif bool((given[1:] < given[:-1]).any()):
        raise RuntimeError("redux::segment_reduce: offsets must not decrease")
    elif given[0] < 0 or given[-1] > length:
        span = f"{int(given[0])} to {int(given[-1])}"
        raise IndexError(
            f"redux::segment_reduce: offsets from {span} are out of bounds for a length of {length}"
        )


def with_offsets(
    problem: GroupProblem, run: Callable[[Tensor, Tensor, Tensor | None, Tensor], None]
) -> Callable[..., None]:
    """For `run(input, offsets, order, out)`: group g is the rows `order[offsets[g]:offsets[g + 1]]`.

    Both are contiguous int64. If an index is out of range, the last offset is -1.
    """
    if not problem.by_index:
        return lambda input, offsets, out: run(input, offsets.long().contiguous(), None, out)
    # A radix sort takes a pass for each byte, so the keys use every value of the narrowest type.
    groups, signed = problem.groups, (torch.int8, torch.int16, torch.int32, torch.int64)
    narrow = next(each for each in signed if groups <= 1 << 8 * each.itemsize)
    lowest = torch.iinfo(narrow).min

    def sort_and_run(input: Tensor, index: Tensor, out: Tensor) -> None:
        keys, order = (index.to(narrow) ^ lowest).sort(stable=True)
        offsets = torch.searchsorted(keys, torch.arange(groups + 1, device=keys.device).to(narrow) ^ lowest)
        if len(index):
            first, last = torch.aminmax(index)
            offsets[groups:].fill_(len(index)).masked_fill_((first < 0) | (last.long() >= groups), -1)
        run(input, offsets, order, out)

    return sort_and_run
