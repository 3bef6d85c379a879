"""Stops a checkpoint from running its function again outside `invariant`, if its values would change.

Most calls change only their last bits outside. A few give other values altogether, as attention's dropout
does, and the gradients would then be those of another function. torch notices that by itself, except in the
*reentrant* kind of checkpoint.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from torch_reduce_ops._core.swap import Swap, wrapped_attribute

from .covers import Function


class _Counter(threading.local):
    differing_calls = 0


_counter = _Counter()


def note_other_values() -> None:
    """Notes that the running call would give other values outside `invariant`."""
    if not torch.compiler.is_compiling():
        _counter.differing_calls += 1


def _guard(is_invariant: Callable[[], bool], forward: Function) -> Function:
    def guarded_forward(ctx: Any, function: Function, *args: Any) -> Any:
        def run_again(*inputs: Any) -> Any:
            if not is_invariant():
                raise RuntimeError(
                    "Call backward() inside torch_reduce_ops.invariant. This checkpoint's forward pass ran "
                    "there, and would compute other values outside it, so the gradients would be wrong."
                )
            return function(*inputs)

        before = _counter.differing_calls
        outputs = forward(ctx, function, *args)
        if _counter.differing_calls != before:
            ctx.run_function = run_again
        return outputs

    return staticmethod(guarded_forward)


def guarding_checkpoints(is_invariant: Callable[[], bool]) -> Swap:
    """Returns the change to torch's reentrant checkpoint that makes such a backward pass raise."""
    return wrapped_attribute(CheckpointFunction, "forward", partial(_guard, is_invariant))
