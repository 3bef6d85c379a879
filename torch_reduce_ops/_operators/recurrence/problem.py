"""`Recurrence`, which describes one pass over some sequences' tokens to a backend, by layouts alone.

Each head of each sequence has a float32 *state*, a matrix S. A token has vectors with an entry for each of
its rows (query, key and probe), and vectors with an entry for each of its columns (value, beta and grad).
Its g has either sort. A pass takes these steps for each token, and leaves out those whose inputs it lacks:

    forwards                             backwards, from the last token to the first
    S = S * exp(g)                       S = S + outer(query, grad * scale)
    probed = probe @ S                   probed = probe @ S
    update = value                       update = value
    S = S + outer(key, update)           S = S + outer(key, update)
    out = (query @ S) * scale            S = S * exp(g)

With `beta`, the second and third steps are instead `probed = value - key @ S` and `update = probed * beta`.

Each addition of an outer product is one fused multiply-add. A sum over the rows is made of CHAINS chains of
fused multiply-adds that start from +0.0, and row k belongs to chain `k % CHAINS`. The chains are then added
as a binary tree.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from torch_reduce_ops._core.operand import Operand

CHAINS = 8


class Pass(IntEnum):
    """Which steps a pass takes. The first two are the operator itself, and the others serve its gradients."""

    DELTA = 0  # With beta.
    PLAIN = 1  # With neither beta nor a probe.
    UPDATES = 2  # With beta. It writes each `update` to `out`, and also writes `probed`.
    UPDATES_BACK = 3  # The same, backwards.
    PROBE = 4  # With a probe. It writes both `out` and `probed`.
    PROBE_BACK = 5  # With a probe, backwards. It writes only `probed`.

    @property
    def runs_back(self) -> bool:
        return self in (Pass.UPDATES_BACK, Pass.PROBE_BACK)

    @property
    def writes_updates(self) -> bool:
        return self in (Pass.UPDATES, Pass.UPDATES_BACK)


class Recurrence(NamedTuple):
    """Each of the first nine tensors has the shape (batch, tokens, heads, channels), and any float dtype.

    An input may have fewer heads than the states. Each of its heads then serves several neighbouring ones.
    """

    query: Operand | None
    key: Operand
    probe: Operand | None
    value: Operand
    g: Operand
    beta: Operand | None
    grad: Operand | None
    out: Operand | None
    probed: Operand | None
    initial_state: Operand | None  # The states have the shape (sequences, heads, rows, columns).
    final_state: Operand  # It is contiguous, and not empty.
    offsets: Operand | None  # Contiguous int64. With them, the sequences are packed into a batch of one.
    which: Pass
    decays_rows: bool  # Whether g has an entry for each row. Otherwise it has one for each column.
    scale: float

    @property
    def tensors(self) -> tuple[Operand | None, ...]:
        return tuple(getattr(self, name) for name in TENSORS)


TENSORS = Recurrence._fields[:12]
VECTORS = TENSORS[:9]
