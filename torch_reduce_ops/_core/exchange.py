"""Moves bytes between the ranks of a process group, so that a failure on one rank is an error on all.

Before each transfer of data, and at the end of a call, every rank sends all the others a *notice*: a JSON
message of fixed size that says what it is doing. A rank that fails sends its error in place of its next
notice. So no rank waits for data that will not come, or takes the data of a later call.

That is not enough where the user's code runs between two notices, as in `distributed.accumulate`. The healthy
ranks may then be blocked in one of the user's own collectives. A failed rank that sent a notice would wait
for them while they wait for it. So such a call has a *gate*: a key in the group's key-value store, which
ranks can update without waiting for each other. Before notice n, each rank tries to change the key from n - 1
with a compare-and-set, and the first to arrive decides what happens:

    - A healthy rank writes n. All ranks then exchange notice n, and a failed rank sends its error in it.
    - A failed rank writes its error, and raises at once. The others raise that error when they reach the
      gate, and no notice is exchanged.

Nothing here wakes a healthy rank that is blocked in the user's collective. That rank gets its error from the
process group, when the failed rank's process exits or the group's timeout passes.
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
_LONGEST_ERROR_MESSAGE = 200


class CollectiveCall:
    """A context manager that guards one collective call, and has the methods that move its data.

    Every rank enters it with `with CollectiveCall(group, tensor) as ranks`. An exception inside it on one
    rank is raised on the others too. `rank` is this process's rank, and `count` is the group's size.

    `tensor` is the user's argument, whose device decides how the data travels. It may be any object, since
    checking it is part of the call. `gate` is a name from `new_gate`, for a call that runs the user's code.
    """

    def __init__(self, group: dist.ProcessGroup | None, tensor: object, gate: str | None = None) -> None:
        if not isinstance(group, dist.ProcessGroup | None) and group != dist.GroupMember.NON_GROUP_MEMBER:
            raise TypeError(f"group must be a ProcessGroup or None, but got {group!r}")
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise RuntimeError("this process is not in the group")
        self._notice_device, self._data_device = transfer_devices(dist.get_backend_config(group), tensor)
        self._description: dict[str, Any] = {}
        self._notice_number = 0
        # Whether the other ranks' next collective is an exchange of notices, in which this rank must report
        # any failure of its own. It is false in the middle of a collective, where a notice would be taken for
        # data, and once all ranks know of an error.
        self._must_report_failure = True
        self._gate = gate if self.count > 1 else None

    def __enter__(self) -> CollectiveCall:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._check_in("end")
            if self._gate and self.rank == 0:
                self._store().delete_key(self._gate)
        elif self._must_report_failure and isinstance(error, Exception):
            self._notice_number += 1
            message = ascii(error)[:_LONGEST_ERROR_MESSAGE]
            # If the gate holds an error, the others will raise that one. Otherwise they expect a notice.
            if not self._failure_at_gate(f"rank {self.rank} failed: {message}"):
                self._exchange_notices(message)

    def describe(self, description: dict[str, Any]) -> None:
        """Sets what every rank must be doing. Later notices compare it, and an error quotes its keys.

        A key is a phrase that fits in that error, such as "number of microbatches".
        """
        self._description = {**description, "device that carries the data": self._data_device.type}

    def new_gate(self) -> str:
        """Returns a name for the gate of a later call, which is the same on every rank."""
        return f"torch_reduce_ops/{self.gather_numbers(secrets.randbits(62))[0]}"

    def gather_numbers(self, number: int) -> list[int]:
        """Returns every rank's number. They travel inside the notices, so this takes one collective."""
        return self._check_in("numbers", number)

    def any_of(self, flags: Sequence[bool]) -> list[bool]:
        """Returns, for each flag, whether any rank has set it."""
        local_flags = torch.tensor([flags], dtype=torch.bool, device="cpu")
        return self.gather(local_flags, [1] * self.count).any(0).tolist()

    def all_to_all(self, sent: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        """Cuts the flat tensor `sent` among the ranks, and returns what they sent here, in rank order.

        Rank r gets the next `send_counts[r]` elements of `sent`, and sends `receive_counts[r]` elements here.
        """
        send_bytes = [count * sent.itemsize for count in send_counts]
        receive_bytes = [count * sent.itemsize for count in receive_counts]
        received = torch.empty(sum(receive_bytes), dtype=torch.uint8, device=self._data_device)
        payload = sent if sent.stride(0) == 1 else sent.new_empty(len(sent)).copy_(sent)
        payload = payload.view(torch.uint8).to(self._data_device)  # Gloo refuses some dtypes.
        self._check_in("data")
        self._must_report_failure = False
        dist.all_to_all_single(received, payload, receive_bytes, send_bytes, self.group)
        self._must_report_failure = True
        return received.to(sent.device).view(sent.dtype) if len(received) else sent.new_empty(0)

    def gather(self, local: Tensor, counts: Sequence[int]) -> Tensor:
        """Returns all ranks' tensors, concatenated along dim 0. Rank r's tensor has `counts[r]` rows."""
        row_shape = local.shape[1:]
        copies = local.reshape(1, local.numel()).expand(self.count, -1).reshape(-1)
        receive_counts = [count * row_shape.numel() for count in counts]
        received = self.all_to_all(copies, [local.numel()] * self.count, receive_counts)
        return received.view(sum(counts), *row_shape)

    def gather_into(self, out: Tensor, local: Tensor, counts: Sequence[int]) -> None:
        """Gathers flat tensors into `out`, which is written only once every rank has its part ready.

        Rank r's `local` has `counts[r]` elements, and the counts must add up to `out.numel()`.
        """
        # Raw bytes can go straight into `out` only if its memory holds its values in order. A lazily negated
        # view (`is_neg`) holds their negatives.
        can_receive_in_out = out.device == self._data_device and out.is_contiguous() and not out.is_neg()
        flat = out.view(-1) if can_receive_in_out else local.new_empty(out.numel(), device=self._data_device)
        parts = flat.split(list(counts))
        self._check_in("data")
        self._must_report_failure = False
        parts[self.rank].copy_(local)
        broadcasts: list[Any] = [
            dist.broadcast(part.view(torch.uint8), group=self.group, group_src=rank, async_op=True)
            for rank, part in enumerate(parts)
            if len(part)
        ]
        for broadcast in broadcasts:
            broadcast.wait()
        self._must_report_failure = True
        if not can_receive_in_out:
            out.copy_(flat.view(out.shape))

    def _store(self) -> Any:
        group: Any = self.group or dist.group.WORLD
        return group.get_group_store()

    def _failure_at_gate(self, own_failure: str | None = None) -> str | None:
        """Arrives at the gate, and returns the error that it holds, or None if notices are to be exchanged.

        A rank that has failed passes its error as `own_failure`, and gets it back if it arrives first. A call
        without a gate always exchanges notices.
        """
        if self._gate is None:
            return None
        previous = str(self._notice_number - 1) if self._notice_number > 1 else ""
        current = str(self._notice_number)
        gate_value = self._store().compare_set(self._gate, previous, own_failure or current).decode()
        return None if gate_value == current else gate_value

    def _exchange_notices(self, notice: object) -> list[bytes]:
        """Sends `notice` to every rank as JSON, and returns the text that each rank sent."""
        text = json.dumps(notice, separators=(",", ":")).encode().ljust(_NOTICE_BYTES)
        if len(text) > _NOTICE_BYTES:
            raise ValueError(f"the call has too many dims to describe to the other ranks: {notice}")
        sent = torch.frombuffer(bytearray(text * self.count), dtype=torch.uint8).to(self._notice_device)
        self._must_report_failure = False
        received = torch.zeros_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return [bytes(row) for row in received.view(self.count, -1).tolist()]

    def _check_in(self, purpose: str, number: int = 0) -> list[int]:
        """Exchanges notices, and returns the number in each. Raises unless all describe the same step."""
        self._notice_number += 1
        if failure := self._failure_at_gate():
            self._must_report_failure = False
            raise RuntimeError(failure)
        own_description = {**self._description, "step of the call": f"{self._notice_number} ({purpose})"}
        try:
            notices = [json.loads(text) for text in self._exchange_notices([own_description, number])]
        except (UnicodeDecodeError, json.JSONDecodeError):
            raise RuntimeError("the ranks are out of step: one has left a collective call out") from None
        for rank, notice in enumerate(notices):
            if isinstance(notice, str):
                raise RuntimeError(f"rank {rank} failed: {notice}")
        descriptions, numbers = zip(*notices, strict=True)
        for rank, description in enumerate(descriptions):
            for key, expected in descriptions[0].items():
                if (actual := description.get(key)) != expected:
                    raise RuntimeError(
                        f"ranks disagree on the {key}: rank 0 has {expected}, rank {rank} has {actual}"
                    )
        self._must_report_failure = True
        return list(numbers)


def transfer_devices(backend_config: str, tensor: object) -> tuple[torch.device, torch.device]:
    """Returns (device for notices, device for data), for a group with backends like "cpu:gloo,cuda:nccl".

    The type of the notices' device depends only on the group, and not on `tensor`. So ranks can tell each
    other of a mistake even if their tensors are on different devices. Data stays on the tensor's device if
    that device has a backend other than gloo, and otherwise travels as the notices do.
    """
    backend_by_device = dict(entry.split(":") for entry in backend_config.split(","))
    tensor_device = tensor.device if isinstance(tensor, Tensor) else torch.device("cpu")
    notice_type = "cpu" if "cpu" in backend_by_device else next(iter(backend_by_device))
    notice_device = tensor_device if tensor_device.type == notice_type else torch.device(notice_type)
    if backend_by_device.get(tensor_device.type, "gloo") == "gloo":
        return notice_device, notice_device
    return notice_device, tensor_device
