"""The loop of `distributed.accumulate`, and what keeps an unfinished one from training."""

from __future__ import annotations

import hashlib
import numbers
import warnings
import weakref
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_reduce_ops._core.exchange import Ranks
from torch_reduce_ops._core.torch_private.data_parallel import (
    fsdp_gathered_parameters,
    fsdp_groups,
    fsdp_process_group,
    unknown_wrappers,
)

from .replicated import Replicated, grad_dtype
from .sharded import Sharded
from .strays import Strays

Loop = Generator[int, None, None]


class _LeftEarlyError(RuntimeError):
    pass


class _Guard:
    """A generator cannot raise at a `break`. So the optimizer's next step does, unless the loop has ended."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.loop: weakref.ref[Loop] | None = None
        self._hook = register_optimizer_step_pre_hook(self._before_step)
        self.remove = weakref.finalize(model, self._hook.remove)

    def close(self) -> None:
        """A variable may keep an abandoned loop open, while the other ranks wait to hear from it."""
        if self.loop and (loop := self.loop()):
            loop.close()

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        model, stepped = self._model(), {each for group in optimizer.param_groups for each in group["params"]}
        if model is None or stepped.isdisjoint(model.parameters()):
            return
        self.close()
        if any(map(callable, (*args[1:], kwargs.get("closure")))):  # It will compute new gradients.
            return
        if all(each.grad is None for each in model.parameters()):  # Else another backward has run since.
            raise RuntimeError(
                "the loop over distributed.accumulate did not end, so there are no gradients to step with"
            )


_guards = weakref.WeakKeyDictionary[nn.Module, _Guard]()


def _fingerprint(model: nn.Module) -> str:
    parameters = [
        (tuple(each.shape), each.dtype, each.requires_grad and grad_dtype(each))
        for each in model.parameters()
    ]
    return hashlib.sha256(repr(parameters).encode()).hexdigest()[:16]


def _group_of(model: Any, group: dist.ProcessGroup | None) -> Any:
    if group is not None or not isinstance(model, nn.Module):
        return group
    if sharded := fsdp_groups(model):
        return fsdp_process_group(sharded[0])
    wrappers = [each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    return wrappers[0].process_group if wrappers else None


def _talking(model: Any, group: Any, gate: str | None = None) -> AbstractContextManager[Ranks | None]:
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return nullcontext()
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return Ranks(group, first, gate)


def _loop(model: nn.Module, way: Replicated | Sharded, group: Any, gate: str | None) -> Loop:
    model.zero_grad()
    groups = fsdp_groups(model)
    strays = Strays(model, lambda: (each for group in groups for each in fsdp_gathered_parameters(group)))
    try:
        with _talking(model, group, gate) as ranks:
            try:
                yield -1  # For `start`. A generator that has not begun could not report being dropped.
                with strays.watching(), closing(way.microbatches(ranks)) as indices:
                    for index in indices:
                        yield index
                        strays.check_microbatch()
            except GeneratorExit:
                raise _LeftEarlyError("it left the loop over distributed.accumulate early") from None
            gradients = way.gradients(ranks)
    except _LeftEarlyError:
        return
    finally:
        model.zero_grad()
    if all(grad is None for grad in gradients.values()):
        warnings.warn(
            "distributed.accumulate: no microbatch gave a gradient. Run each backward before taking the "
            "next index, so not over list(accumulate(...))",
            stacklevel=2,
        )
    for parameter, grad in gradients.items():
        parameter.grad = grad
    if guard := _guards.pop(model, None):
        guard.remove()


def start(model: nn.Module, microbatches: int, group: dist.ProcessGroup | None) -> Iterator[int]:
    if isinstance(model, nn.Module) and model in _guards:
        _guards[model].close()
    if isinstance(model, nn.Module) and (wrapper := next(unknown_wrappers(model), None)):
        raise ValueError(
            f"distributed.accumulate cannot sum the gradients of a model under {wrapper}. It takes a plain "
            "module, DDP, FSDP2 (fully_shard) and replicate_with_fsdp"
        )
    group, gate = _group_of(model, group), None
    with _talking(model, group) as ranks:
        if not isinstance(model, nn.Module):
            raise TypeError(f"distributed.accumulate: model must be a torch.nn.Module, but got {model!r:.80}")
        if isinstance(microbatches, bool) or not isinstance(microbatches, numbers.Integral):
            raise TypeError(
                f"distributed.accumulate: microbatches must be an int, but got {microbatches!r:.80}"
            )
        if microbatches < 1:
            raise ValueError(f"distributed.accumulate: microbatches must be positive, but got {microbatches}")
        way = (Sharded if fsdp_groups(model) else Replicated)(model, int(microbatches), ranks)
        if ranks:
            count, shapes = int(microbatches), _fingerprint(model)
            ranks.describe({"function": "accumulate", "number of microbatches": count, "model": shapes})
            gate = ranks.new_gate()
    if model not in _guards:
        _guards[model] = _Guard(model)
    loop = _loop(model, way, group, gate)
    next(loop)
    _guards[model].loop = weakref.ref(loop)
    return loop
