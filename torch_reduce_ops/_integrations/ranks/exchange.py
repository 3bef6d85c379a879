"""Moves bytes between the ranks of a group, so that a failure on one is an error on all.

The ranks exchange notices before each transfer of data, and at the end of the call. A rank that fails sends
its error in place of its next notice. So none waits for data that will not come, or takes a later call's.

Where the user's code runs between notices, the others may be waiting in a collective of that code, and a
rank that failed must not wait for them. There the ranks first pass a gate, which is a key in the group's
store. The first to reach it writes either the notice's number, and then all exchange, or its error, and
then none does.
"""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NOTICE_BYTES = 768
_LONGEST_MESSAGE = 200


class Ranks:
    """One collective call, as a context manager. `tensor` is what the user passed, and may be anything."""

    def __init__(self, group: dist.ProcessGroup | None, tensor: object, gate: str | None = None) -> None:
        if not isinstance(group, dist.ProcessGroup | None) and group != dist.GroupMember.NON_GROUP_MEMBER:
            raise TypeError(f"group must be a ProcessGroup or None, but got {group!r}")
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise RuntimeError("this process is not in the group")
        self._notice_wire, self._data_wire = wires(dist.get_backend_config(group), tensor)
        self._description: dict[str, Any] = {}
        self._step, self._in_step = 0, True
        self._gate = gate if self.count > 1 else None

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._check_in("end")
            if self._gate and self.rank == 0:
                self._store().delete_key(self._gate)
        elif self._in_step and isinstance(error, Exception):
            self._step += 1
            message = ascii(error)[:_LONGEST_MESSAGE]
            if not self._failure_at_gate(f"rank {self.rank} failed: {message}"):
                self._exchange(self._encoded(message))

    def new_gate(self) -> str:
        """A name for the gate of a later call, the same on every rank."""
        return f"torch_reduce_ops/{self.gather_numbers(secrets.randbits(62))[0]}"

    def _store(self) -> Any:
        group: Any = self.group or dist.group.WORLD
        return group.get_group_store()

    def _failure_at_gate(self, failure: str | None = None) -> str | None:
        """The failure that reached this step's gate before any notice did. It may be this rank's own."""
        if self._gate is None:
            return None
        before, notice = str(self._step - 1) if self._step > 1 else "", str(self._step)
        first = self._store().compare_set(self._gate, before, failure or notice).decode()
        return None if first == notice else first

    def describe(self, description: dict[str, Any]) -> None:
        """What every rank must be doing. The next notices compare it."""
        self._description = {**description, "device that carries the data": self._data_wire.type}

    def gather_numbers(self, number: int) -> list[int]:
        return self._check_in("numbers", number)

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it."""
        mine = torch.tensor([flags], dtype=torch.bool, device="cpu")
        return self.gather(mine, [1] * self.count).any(0).tolist()

    def all_to_all(self, sent: Tensor, sent_counts: Sequence[int], counts: Sequence[int]) -> Tensor:
        """Cuts the flat `sent` among the ranks, and returns what they sent here, back to back."""
        size = sent.itemsize
        received = torch.empty(sum(counts) * size, dtype=torch.uint8, device=self._data_wire)
        payload = sent.new_empty(len(sent)).copy_(sent) if sent.stride(0) != 1 else sent
        payload = payload.view(torch.uint8).to(self._data_wire)  # Gloo refuses some dtypes.
        self._check_in("data")
        self._in_step = False
        sizes = [count * size for count in counts], [count * size for count in sent_counts]
        dist.all_to_all_single(received, payload, *sizes, self.group)
        self._in_step = True
        return received.to(sent.device).view(sent.dtype) if len(received) else sent.new_empty(0)

    def gather(self, mine: Tensor, counts: Sequence[int]) -> Tensor:
        """Every rank's tensor along dim 0, of which rank r has `counts[r]`."""
        each = mine.shape[1:].numel()
        sent = mine.reshape(1, mine.numel()).expand(self.count, -1).reshape(-1)
        flat = self.all_to_all(sent, [mine.numel()] * self.count, [count * each for count in counts])
        return flat.view(sum(counts), *mine.shape[1:])

    def gather_into(self, out: Tensor, mine: Tensor, counts: Sequence[int]) -> None:
        """As `gather` of flat tensors. `out` is written only once every rank has its part ready."""
        direct = out.device == self._data_wire and out.is_contiguous() and not out.is_neg()
        flat = out.view(-1) if direct else torch.empty(out.numel(), dtype=out.dtype, device=self._data_wire)
        parts = flat.split(list(counts))
        self._check_in("data")
        self._in_step = False
        parts[self.rank].copy_(mine)
        works: list[Any] = [
            dist.broadcast(part.view(torch.uint8), group=self.group, group_src=rank, async_op=True)
            for rank, part in enumerate(parts)
            if len(part)
        ]
        for work in works:
            work.wait()
        self._in_step = True
        if not direct:
            out.copy_(flat.view(out.shape))

    def _encoded(self, notice: object) -> Tensor:
        text = json.dumps(notice, separators=(",", ":")).encode().ljust(_NOTICE_BYTES)
        if len(text) > _NOTICE_BYTES:
            raise ValueError(f"the call has too many dims to describe to the other ranks: {notice}")
        return torch.frombuffer(bytearray(text * self.count), dtype=torch.uint8).to(self._notice_wire)

    def _exchange(self, sent: Tensor) -> list[bytes]:
        self._in_step = False
        received = torch.zeros_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return [bytes(row) for row in received.view(self.count, -1).tolist()]

    def _check_in(self, purpose: str, number: int = 0) -> list[int]:
        """Raises on every rank unless all are at the same step of the same call."""
        self._step += 1
        if failure := self._failure_at_gate():
            self._in_step = False
            raise RuntimeError(failure)
        mine = {**self._description, "step of the call": f"{self._step} ({purpose})"}
        try:
            notices = [json.loads(each) for each in self._exchange(self._encoded([mine, number]))]
        except (UnicodeDecodeError, json.JSONDecodeError):
            raise RuntimeError("the ranks are out of step: one has left a collective call out") from None
        for rank, each in enumerate(notices):
            if isinstance(each, str):
                raise RuntimeError(f"rank {rank} failed: {each}")
        for rank, (description, _) in enumerate(notices):
            for key, first in notices[0][0].items():
                if (other := description.get(key)) != first:
                    raise RuntimeError(
                        f"ranks disagree on the {key}: rank 0 has {first}, rank {rank} has {other}"
                    )
        self._in_step = True
        return [number for _, number in notices]


def wires(backends: str, tensor: object) -> tuple[torch.device, torch.device]:
    """The devices that carry notices and data, for a group with backends such as "cpu:gloo,cuda:nccl".

    The first depends on the group alone, so that ranks can always tell each other of a mistake.
    """
    by_device = dict(each.split(":") for each in backends.split(","))
    device = tensor.device if isinstance(tensor, Tensor) else torch.device("cpu")
    kind = "cpu" if "cpu" in by_device else next(iter(by_device))
    notices = device if device.type == kind else torch.device(kind)
    return notices, notices if by_device.get(device.type, "gloo") == "gloo" else device
