"""Moves bytes between the ranks of a group. Gloo refuses some dtypes, so none is sent as itself."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NOTICE_BYTES = 768
_LONGEST_MESSAGE = 200


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise RuntimeError("this process is not in the group")
        backend = str(dist.get_backend(group))
        if backend == "nccl" and device.type != "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        self._wire = torch.device("cpu") if backend == "gloo" else device

    def all_to_all(self, sent: Tensor, sent_counts: Sequence[int], counts: Sequence[int]) -> Tensor:
        """Cuts the flat `sent` among the ranks, and returns what they sent here, back to back."""
        size = sent.itemsize
        received = torch.empty(sum(counts) * size, dtype=torch.uint8, device=self._wire)
        payload = sent.new_empty(len(sent)).copy_(sent) if sent.stride(0) != 1 else sent
        dist.all_to_all_single(
            received,
            payload.view(torch.uint8).to(self._wire),
            [count * size for count in counts],
            [count * size for count in sent_counts],
            self.group,
        )
        return received.to(sent.device).view(sent.dtype) if len(received) else sent.new_empty(0)

    def gather(self, mine: Tensor, counts: Sequence[int]) -> Tensor:
        """Every rank's tensor along dim 0, of which rank r has `counts[r]`."""
        each = mine.shape[1:].numel()
        sent = mine.reshape(1, mine.numel()).expand(self.count, -1).reshape(-1)
        flat = self.all_to_all(sent, [mine.numel()] * self.count, [count * each for count in counts])
        return flat.view(sum(counts), *mine.shape[1:])

    def agree(self, describe: Callable[[], tuple[dict[str, Any], int]]) -> list[int]:
        """Raises on every rank unless all give the same description. Returns the number each gave too."""
        failure = None
        try:
            notice: Any = describe()
        except Exception as error:
            failure, notice = error, ascii(error)[:_LONGEST_MESSAGE]
        text = bytearray(json.dumps(notice, separators=(",", ":")).encode().ljust(_NOTICE_BYTES))
        gathered = self.gather(torch.frombuffer(text, dtype=torch.uint8)[None], [1] * self.count)
        notices = [json.loads(bytes(row)) for row in gathered.tolist()]
        if failure is not None:
            raise failure
        for rank, each in enumerate(notices):
            if isinstance(each, str):
                raise RuntimeError(f"rank {rank} refused the call: {each}")
        for rank, (description, _) in enumerate(notices):
            for (key, first), other in zip(notices[0][0].items(), description.values(), strict=False):
                if other != first:
                    raise RuntimeError(
                        f"ranks disagree on the {key}: rank 0 has {first}, rank {rank} has {other}"
                    )
        return [number for _, number in notices]
