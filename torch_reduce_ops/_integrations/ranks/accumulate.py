"""The loop of `distributed.accumulate`, and the guard that stops an optimizer after an unfinished loop.

The loop is a generator of this rank's microbatch indices. The user's forward and backward run between its
yields. It holds a `CollectiveCall` open meanwhile, which makes an error on one rank raise on all.
"""

from __future__ import annotations

import hashlib
import numbers
import warnings
import weakref
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._core.torch_private import data_parallel

from .replicated import ReplicatedSum, grad_dtype
from .sharded import ShardedSum
from .strays import StrayDetector

Loop = Generator[int, None, None]


class _LeftEarlyError(RuntimeError):
    """Tells the other ranks that this one has left the loop. It never reaches this rank's user."""


class _StepGuard:
    """Makes an optimizer's step raise while the model's last loop is unfinished.

    A generator cannot raise at the user's `break`, so the next step does. A loop that ends removes the guard.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.loop: weakref.ref[Loop] | None = None
        self.remove = weakref.finalize(model, register_optimizer_step_pre_hook(self._before_step).remove)

    def close_loop(self) -> None:
        """Closes an abandoned loop that a variable keeps alive. The other ranks wait to hear from it."""
        if self.loop and (loop := self.loop()):
            loop.close()

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        model = self._model()
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if model is None or stepped.isdisjoint(model.parameters()):
            return
        self.close_loop()
        if any(map(callable, (*args[1:], kwargs.get("closure")))):  # A closure will compute new gradients.
            return
        # Closing the loop cleared the gradients, so any that exist come from a later backward.
        if all(parameter.grad is None for parameter in model.parameters()):
            raise RuntimeError(
                "the loop over distributed.accumulate did not end, so there are no gradients to step with"
            )


_guards = weakref.WeakKeyDictionary[nn.Module, _StepGuard]()


def _fingerprint(model: nn.Module) -> str:
    """Returns a short hash of the parameters' shapes and dtypes, and of which ones are trained."""
    parameters = [
        (tuple(parameter.shape), parameter.dtype, parameter.requires_grad and grad_dtype(parameter))
        for parameter in model.parameters()
    ]
    return hashlib.sha256(repr(parameters).encode()).hexdigest()[:16]


def _default_group(model: nn.Module, fsdp_groups: list[Any]) -> Any:
    """Returns the process group of the model's FSDP2 or DDP wrapper, or None if it has neither."""
    if fsdp_groups:
        return data_parallel.fsdp_process_group(fsdp_groups[0])
    return next((wrapper.process_group for wrapper in data_parallel.ddp_wrappers(model)), None)


def _collective_call(model: nn.Module, group: Any, gate: str | None = None) -> AbstractContextManager[Any]:
    """Returns a context that gives a `CollectiveCall`, or None in a program that has no process group.

    `gate` names a key in the group's store, through which a failed rank can report its error without waiting
    for the others (_core/exchange.py).
    """
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return nullcontext()
    return CollectiveCall(group, next(model.parameters(), None), gate)


def _loop(
    model: nn.Module,
    gradient_sum: ReplicatedSum | ShardedSum,
    strays: StrayDetector,
    collective_call: AbstractContextManager[Any],
) -> Loop:
    """Yields a dummy -1, and then this rank's microbatch indices. At the end it puts each sum in `.grad`."""
    model.zero_grad()
    try:
        with collective_call as ranks:
            try:
                # `start` consumes this dummy, so that the generator is inside the `try` before the user has
                # it. If it had not begun, dropping it would run no code, and tell no other rank.
                yield -1
                with strays.watching(), closing(gradient_sum.microbatches(ranks)) as indices:
                    for index in indices:
                        yield index
                        strays.check_microbatch()
            except GeneratorExit:
                raise _LeftEarlyError("it left the loop over distributed.accumulate early") from None
            gradients = gradient_sum.finish(ranks)
    except _LeftEarlyError:
        return
    finally:
        model.zero_grad()
    if not gradients:
        warnings.warn(
            "distributed.accumulate: no microbatch gave a gradient. Run each backward before taking the "
            "next index, so not over list(accumulate(...))",
            stacklevel=2,
        )
    for parameter, grad in gradients.items():
        parameter.grad = grad
    if guard := _guards.pop(model, None):
        guard.remove()


def _check_arguments(model: object, microbatches: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"distributed.accumulate: model must be a torch.nn.Module, but got {model!r:.80}")
    if isinstance(microbatches, bool) or not isinstance(microbatches, numbers.Integral):
        raise TypeError(f"distributed.accumulate: microbatches must be an int, but got {microbatches!r:.80}")
    if microbatches < 1:
        raise ValueError(f"distributed.accumulate: microbatches must be positive, but got {microbatches}")


def start(model: nn.Module, microbatches: int, group: dist.ProcessGroup | None) -> Loop:
    """Checks the call on every rank, and returns its loop."""
    # A wrong `model` is refused inside the collective call, so that the other ranks raise too.
    module = model if isinstance(model, nn.Module) else nn.Module()
    if module in _guards:
        _guards[module].close_loop()
    if wrapper := next(data_parallel.unsupported_wrappers(module), None):
        raise ValueError(
            f"distributed.accumulate cannot sum the gradients of a model under {wrapper}. It takes a plain "
            "module, DDP, FSDP2 (fully_shard) and replicate_with_fsdp"
        )
    fsdp = data_parallel.reset_fsdp_groups(module)  # FSDP2's groups of parameters, if the model has any.
    group = _default_group(module, fsdp) if group is None else group
    gate = None
    # This first collective call checks the arguments, and agrees on the gate for the loop's own call.
    with _collective_call(module, group) as ranks:
        _check_arguments(model, microbatches)
        count = int(microbatches)
        gradient_sum = ShardedSum(model, count, ranks, fsdp) if fsdp else ReplicatedSum(model, count, ranks)
        if ranks:
            shapes = _fingerprint(model)
            ranks.describe({"function": "accumulate", "number of microbatches": count, "model": shapes})
            gate = ranks.new_gate()
    if model not in _guards:
        _guards[model] = _StepGuard(model)
    loop = _loop(model, gradient_sum, StrayDetector(model, fsdp), _collective_call(model, group, gate))
    next(loop)
    _guards[model].loop = weakref.ref(loop)
    return loop
