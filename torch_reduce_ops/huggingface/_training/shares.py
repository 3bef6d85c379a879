"""Says which of a step's microbatches each rank runs.

A trainer's loss contains collectives, so all ranks must run equally many microbatches. A short step at the
end of an epoch is therefore filled up with *fillers*. A filler repeats the step's last microbatch, and its
loss is multiplied by zero. Zeros at the end of a sum in the fixed order change none of its bits.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._core.geometry import ceil_div


class Slot(NamedTuple):
    """A place among the microbatches of one step, on all ranks together."""

    place: int
    microbatches: int  # How many the step has, without its fillers.

    @property
    def is_filler(self) -> bool:
        return self.place >= self.microbatches

    @property
    def microbatch(self) -> int:
        """The index of the microbatch that runs in this slot."""
        return min(self.place, self.microbatches - 1)


class Shares(NamedTuple):
    """Deals slots to the ranks as `distributed.accumulate` does."""

    rank: int
    ranks: int
    full_step: int  # The number of microbatches in every step but an epoch's last.
    takes_turns: bool  # Under FSDP2 the ranks take the slots in turn. Otherwise each takes consecutive ones.

    def own_slots(self, microbatches: int) -> list[Slot]:
        count = ceil_div(microbatches, self.ranks)
        first, stride = (self.rank, self.ranks) if self.takes_turns else (self.rank * count, 1)
        return [Slot(first + turn * stride, microbatches) for turn in range(count)]
