"""Notices gradients that `accumulate` cannot sum, and that would silently stay each rank's own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from torch_reduce_ops._core.torch_private.autograd import before_each_backward
from torch_reduce_ops._core.torch_private.data_parallel import before_each_ddp_forward

_watching: list[Strays] = []
_lock = threading.RLock()  # The garbage collector may end a loop while this thread holds it.


def _of_this_thread() -> list[Strays]:
    """Only the innermost loop counts: an outer one does not own what an inner one trains."""
    return [each for each in _watching if each.thread == threading.get_ident()][-1:]


def _before_backward(leaves: Iterator[Tensor]) -> None:
    for each in _of_this_thread():
        each.reached.update(leaves)


def _before_ddp_forward(wrapper: DistributedDataParallel) -> None:
    if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
        for each in _of_this_thread():
            if not each.parameters.isdisjoint(wrapper.parameters()):
                raise ValueError(
                    "distributed.accumulate: the loop calls a DDP wrapper that is outside `model`, which "
                    "would average the gradients. Pass the wrapper as `model`"
                )


_swaps = [before_each_backward(_before_backward), before_each_ddp_forward(_before_ddp_forward)]


class Strays:
    """`stand_ins` gives the tensors that take gradients for the model's parameters, as under FSDP2."""

    def __init__(self, model: nn.Module, stand_ins: Callable[[], Iterable[Tensor]]) -> None:
        self.thread = threading.get_ident()
        self.parameters: set[Tensor] = set(model.parameters())
        self.reached: set[Tensor] = set()
        self._stand_ins = stand_ins
        self._reached_before = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _lock:
            _watching.append(self)
            for each in _swaps:
                each.hold(True)
        try:
            yield
        finally:
            with _lock:
                _watching.remove(self)
                for each in _swaps:
                    each.hold(bool(_watching))

    def check_microbatch(self) -> None:
        """A plain tensor that only one microbatch reaches is that microbatch's input, and needs no sum."""
        outside, self.reached = self.reached - self.parameters - set(self._stand_ins()), set()
        for leaf in (each for each in outside if each.grad is not None):
            if isinstance(leaf, nn.Parameter) or leaf in self._reached_before:
                raise RuntimeError(
                    f"distributed.accumulate: a tensor of shape {tuple(leaf.shape)} got a gradient, but was "
                    "no parameter of `model` when the loop began, so each rank would keep its own. Pass a "
                    "module that holds it too, or freeze it, or give `backward` its `inputs`"
                )
            self._reached_before[leaf] = True
