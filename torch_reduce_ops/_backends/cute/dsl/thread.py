"""A thread's indices, its block's shared memory, and how its kernel overlaps with others in the stream."""

from __future__ import annotations

from cutlass import Int32, Int64, Uint8, cute

from .control import if_then
from .ptx import Value, asm


def _special_register(name: str) -> Value:
    return asm(f"mov.u32 $0, %{name};", [Int32])[0]


def sync_block() -> None:
    cute.arch.sync_threads()


def shared_memory() -> Value:
    """Returns the address of the block's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Uint8, 16).toint())


class Thread:
    """CUDA's threadIdx (`x`, `y`, `z`), blockDim (`size_x`, ...) and blockIdx.x (`block`).

    With `pdl`, programmatic dependent launch, a kernel starts while the previous one still runs. It must
    then wait for that one before it touches global memory.
    """

    def __init__(self, pdl: bool) -> None:
        self._pdl = pdl
        self.x, self.y, self.z = (_special_register(f"tid.{axis}") for axis in "xyz")
        self.size_x, self.size_y, self.size_z = (_special_register(f"ntid.{axis}") for axis in "xyz")
        self.block = Int64(_special_register("ctaid.x"))

    def wait_for_previous_launch(self) -> None:
        if self._pdl:
            asm("griddepcontrol.wait;", [], effects=True)

    def let_next_launch_start(self) -> None:
        if self._pdl:
            asm("griddepcontrol.launch_dependents;", [], effects=True)

    def begin(self) -> None:
        """Waits for the previous launch, and only then lets the next one start.

        In this order, the input is complete even for a next launch that does not wait (see `begin_phase`).
        """
        self.wait_for_previous_launch()
        self.let_next_launch_start()

    def begin_phase(self, first_split: Value) -> None:
        """Replaces `begin` in a kernel that may read a long row in several launches, called phases.

        After each phase, a *fold* kernel combines that phase's partial totals
        (`_operators/reduce/splits.py`). Only the first phase, whose `first_split` is 0, waits for the
        previous launch. A later phase runs beside the preceding fold, which is safe because it reads only the
        input and writes other partial totals. Its last block does wait, so that the phase cannot end before
        that fold has ended.
        """
        is_last_block = self.block == Int64(_special_register("nctaid.x") - 1)
        if_then(first_split == 0, self.wait_for_previous_launch)
        self.let_next_launch_start()
        if_then(is_last_block, self.wait_for_previous_launch)
