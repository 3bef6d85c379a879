"""The gradients of `gated_delta_rule`, from four more passes over the tokens, which store no states.

Write S for a token's new state, P for the decayed state before its update u, and dS for the gradient of S.

1. Forwards again, which gives each token's update `u = error * beta`.
2. Backwards, with dS as the state. It obeys the delta rule too: the gradient of u is `key @ dS`, and that of
   P is `dS - outer(key, dvalue)`. This gives the gradients of the value, of beta and of the initial state.
3. Forwards on the transposed state, since the sums now run over the value's channels. The query's gradient is
   `S @ grad`, and reading the state gives the key a gradient of `-P @ dvalue`.
4. Backwards on the transposed dS. Writing to the state gives the key a gradient of `dS @ u`.

Without beta, u is the value and the key reads nothing, so the first pass is not needed.

The gradient of a token's g is `(dP * P).sum(-1)`, which needs a state and its gradient at once. But from one
token to the one before, that sum changes only by `query * dquery + key * (reading's - writing's gradient)`.
So it is a running total from the last token back. If a head has a single g, that change is summed over its
channels, where the second product comes to `-value * dvalue`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .problem import Pass
from .shapes import DeltaRuleCall

# Where g is lower than this, its gradient is smaller than the rounding error of the running total. It is
# then taken as 0, which also starts the total afresh. So a g of -inf parts two sequences exactly.
_LOWEST_G_WITH_A_GRADIENT = -20


def _sum(tensor: Tensor, dim: int) -> Tensor:
    total: Tensor = torch.ops.redux.sum.default(tensor, [dim], False)
    return total


def _constant(value: float, like: Tensor, *shape: int) -> Tensor:
    """Only the last dim takes memory, which the CUDA kernel wants contiguous."""
    shape = shape or like.shape
    return like.new_full(shape[-1:], value, dtype=torch.float32).expand(shape)


def _run(
    which: Pass, offsets: Tensor | None, decays_rows: bool = False, scale: float = 1.0, **tensors: Any
) -> Any:
    """Returns a pass's `out`, `probed` and final state."""
    names = "query", "key", "probe", "value", "g", "beta", "grad", "initial_state"
    return torch.ops.redux._recurrence.default(
        *map(tensors.get, names), offsets, int(which), decays_rows, scale
    )


def _g_gradient(g: Tensor, changes: Tensor, after_the_end: Tensor | None, offsets: Tensor | None) -> Tensor:
    """Returns each sequence's running total of `changes`, from its last token back.

    That is a recurrence too, whose state has one row. Each head's channels become its columns.
    """
    batch, tokens = g.shape[:2]
    is_cut = g < _LOWEST_G_WITH_A_GRADIENT
    restarts = torch.zeros_like(changes).masked_fill(is_cut, -torch.inf).flatten(2)[:, :, None]
    ones, zeros = _constant(1, g, batch, tokens, 1, 1), _constant(0, restarts)
    start = None if after_the_end is None else after_the_end.flatten(1)[:, None, None]
    vectors: dict[str, Any] = {"query": ones, "key": ones, "probe": ones, "value": zeros, "g": restarts}
    totals: Tensor = _run(
        Pass.PROBE_BACK, offsets, **vectors, grad=changes.flatten(2)[:, :, None], initial_state=start
    )[1]
    return totals.view(g.shape).masked_fill(is_cut, 0)


def gradients(
    call: DeltaRuleCall[Any], grad: Tensor | None, state_grad: Tensor | None, needed: Collection[str]
) -> dict[str, Tensor]:
    """Returns at least the `needed` gradients, in float32, given those of the result and the final state."""
    query, key, value, g, beta, scale, initial_state, offsets = call
    scale, decays_rows = key.shape[3] ** -0.5 if scale is None else scale, g.dim() == 4
    zeros = _constant(0, value)
    grad = zeros if grad is None else grad

    def transposed(state: Tensor | None) -> Tensor | None:
        return None if state is None else state.mT

    # Without beta, a beta of 0 lets the same pass find the updates' gradients.
    vectors = {"key": key, "g": g, "beta": _constant(0, g, *g.shape[:3]) if beta is None else beta}
    minus_value_grad, minus_update_grad, initial_grad = _run(
        Pass.UPDATES_BACK,
        offsets,
        decays_rows,
        scale,
        **vectors,
        query=query,
        value=zeros,
        grad=grad,
        initial_state=state_grad,
    )
    value_share = minus_update_grad if beta is None else minus_value_grad
    found = {"value": -value_share.to(value.dtype), "initial_state": initial_grad}
    if set(needed) <= found.keys():
        return found
    value_share = _sum(value_share * value, 3) if "g" in needed and not decays_rows else zeros

    update = value
    if beta is not None:
        update, error, _ = _run(
            Pass.UPDATES, offsets, decays_rows, **vectors, value=value, initial_state=initial_state
        )
        found["beta"] = -_sum(error * minus_update_grad, 3)
        del error
    del minus_update_grad

    probe = None if beta is None else minus_value_grad
    query_grad, reading_grad, final_state = _run(
        Pass.PLAIN if beta is None else Pass.PROBE,
        offsets,
        scale=scale,
        query=grad,
        key=update,
        probe=probe,
        value=key,
        g=g,
        initial_state=transposed(initial_state),
    )
    writing_grad = _run(
        Pass.PROBE_BACK,
        offsets,
        scale=scale,
        query=grad,
        key=minus_value_grad,
        probe=update,
        value=key,
        g=g,
        grad=query,
        initial_state=transposed(state_grad),
    )[1]
    del update, probe, minus_value_grad

    def by_key_head(tensor: Tensor) -> Tensor:
        """Gives the value heads that share a key head a dim of their own."""
        return torch.unflatten(tensor, 2, (key.shape[2], -1))

    if "g" in needed:
        changes = by_key_head(query_grad) * query[:, :, :, None]
        after_the_end = None if state_grad is None else _sum(state_grad * final_state.mT, 3)
        if decays_rows:
            difference = -writing_grad if beta is None else reading_grad - writing_grad
            changes = (changes + by_key_head(difference) * key[:, :, :, None]).flatten(2, 3)
        else:
            changes = _sum(changes.flatten(2, 3), 3) + value_share
            after_the_end = None if after_the_end is None else _sum(after_the_end, 2)
        found["g"] = _g_gradient(g, changes, after_the_end, offsets)
    key_grad = writing_grad if beta is None else writing_grad + reading_grad
    for name, for_each_value_head in (("query", query_grad), ("key", key_grad)):
        is_shared = key.shape[2] != value.shape[2]
        found[name] = _sum(by_key_head(for_each_value_head), 3) if is_shared else for_each_value_head
    return found
