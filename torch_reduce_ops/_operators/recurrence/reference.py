"""A recurrence for the `reference` backend, which takes problem.py's steps with plain torch operators."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.elementary import exp
from torch_reduce_ops._core.fused import fma32
from torch_reduce_ops._core.program import Program

from .problem import CHAINS, VECTORS, Pass, Recurrence


def _times_state(vector: Tensor, state: Tensor) -> Tensor:
    chains = state.new_zeros(*state.shape[:2], CHAINS, state.shape[-1])
    for factors, rows in zip(vector.split(CHAINS, -1), state.split(CHAINS, -2), strict=True):
        chains[:, :, : rows.shape[2]] = fma32(factors[..., None], rows, chains[:, :, : rows.shape[2]])
    while chains.shape[2] > 1:
        chains = chains[:, :, 0::2] + chains[:, :, 1::2]
    return chains[:, :, 0]


def _with_outer(state: Tensor, for_rows: Tensor, for_columns: Tensor) -> Tensor:
    return fma32(for_rows[..., None], for_columns[..., None, :], state)


def _step(recurrence: Recurrence, state: Tensor, token: dict[str, Any]) -> Tensor:
    """Takes one token of each sequence, and returns the new states. `token` has its vectors, by name."""
    which, scale = recurrence.which, recurrence.scale
    decay = exp(-token["g"].abs())
    decay = torch.where(token["g"] > 0, torch.ones_like(decay) / decay, decay)
    decay = decay.unsqueeze(-1 if recurrence.decays_rows else -2)
    state = _with_outer(state, token["query"], token["grad"] * scale) if which.runs_back else state * decay
    update = token["value"]
    if recurrence.beta:
        probed = update - _times_state(token["key"], state)
        update = probed * token["beta"]
    elif recurrence.probe:
        probed = _times_state(token["probe"], state)
    state = _with_outer(state, token["key"], update)
    if recurrence.probed:
        token["probed"].copy_(probed)
    if which is not Pass.PROBE_BACK:
        token["out"].copy_(update if which.writes_updates else _times_state(token["query"], state) * scale)
    return state * decay if which.runs_back else state


def _run(recurrence: Recurrence, *tensors: Any) -> None:
    *vectors, initial_state, final_state, offsets = tensors
    named = {name: tensor for name, tensor in zip(VECTORS, vectors, strict=True) if tensor is not None}
    for name in named.keys() - {"out", "probed"}:
        named[name] = named[name].float().repeat_interleave(final_state.shape[1] // named[name].shape[2], 2)
    final_state.zero_() if initial_state is None else final_state.copy_(initial_state)
    bounds = [0, named["key"].shape[1]] if offsets is None else offsets.tolist()
    states = [final_state] if offsets is None else final_state.split(1)
    for state, (start, end) in zip(states, itertools.pairwise(bounds), strict=True):
        for index in range(start, end)[:: -1 if recurrence.which.runs_back else 1]:
            state.copy_(_step(recurrence, state, {name: tensor[:, index] for name, tensor in named.items()}))


def plan(recurrence: Recurrence) -> Program:
    return Program.of_one_step("formula", partial(_run, recurrence), *recurrence.tensors)
