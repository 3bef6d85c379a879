"""A thread's place in its launch, and the launch's place in the stream."""

from __future__ import annotations

from cutlass import Int32, Int64, Uint8, cute

from .ptx import Value, asm, when


def _special(register: str) -> Value:
    return asm(f"mov.u32 $0, %{register};", [Int32])[0]


def sync_block() -> None:
    cute.arch.sync_threads()


def shared_memory() -> Value:
    return Int32(cute.arch.get_dyn_smem(Uint8, 16).toint())


class Thread:
    def __init__(self, pdl: bool) -> None:
        self._pdl = pdl
        self.x, self.y, self.z = (_special(f"tid.{axis}") for axis in "xyz")
        self.size_x, self.size_y, self.size_z = (_special(f"ntid.{axis}") for axis in "xyz")
        self.block = Int64(_special("ctaid.x"))

    def wait_for_previous_launch(self) -> None:
        if self._pdl:
            asm("griddepcontrol.wait;", [], effects=True)

    def let_next_launch_start(self) -> None:
        if self._pdl:
            asm("griddepcontrol.launch_dependents;", [], effects=True)

    def begin(self) -> None:
        # In this order, so that a later launch that does not wait still finds the input ready.
        self.wait_for_previous_launch()
        self.let_next_launch_start()

    def begin_phase(self, first_split: Value) -> None:
        """A phase after the first runs beside the fold before it."""
        # Its last block still waits, so that this launch cannot end before that fold.
        is_last = self.block == Int64(_special("nctaid.x") - 1)
        when(first_split == 0, self.wait_for_previous_launch)
        self.let_next_launch_start()
        when(is_last, self.wait_for_previous_launch)
