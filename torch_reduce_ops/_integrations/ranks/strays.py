"""Detects stray gradients: those that `accumulate` cannot sum, and that would silently differ between ranks.

A gradient strays if it goes to a tensor outside the model, or if a DDP wrapper outside the model averages it.
While any loop runs, two hooks in torch report each backward and each DDP forward to that loop's detector.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from torch_reduce_ops._core.torch_private import data_parallel
from torch_reduce_ops._core.torch_private.autograd import before_each_backward

_active_detectors: list[StrayDetector] = []
_lock = threading.RLock()  # The garbage collector may end a loop while this thread holds the lock.


def _current_detector() -> StrayDetector | None:
    """Returns the detector of this thread's innermost loop. Outer loops ignore what an inner one trains."""
    thread = threading.get_ident()
    return next((detector for detector in _active_detectors[::-1] if detector.thread == thread), None)


def _before_backward(leaves: Iterator[Tensor]) -> None:
    if detector := _current_detector():
        detector.leaves.update(leaves)


def _before_ddp_forward(wrapper: DistributedDataParallel) -> None:
    will_average = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
    detector = _current_detector()
    if will_average and detector and not detector.parameters.isdisjoint(wrapper.parameters()):
        raise ValueError(
            "distributed.accumulate: the loop calls a DDP wrapper that is outside `model`, which "
            "would average the gradients. Pass the wrapper as `model`"
        )


_hooks = [before_each_backward(_before_backward), data_parallel.before_each_ddp_forward(_before_ddp_forward)]


class StrayDetector:
    """Watches one loop of `accumulate`. `fsdp_groups` are the model's, and are empty without FSDP2."""

    def __init__(self, model: nn.Module, fsdp_groups: list[Any]) -> None:
        self.thread = threading.get_ident()
        self.parameters: set[Tensor] = set(model.parameters())
        self.leaves: set[Tensor] = set()  # The leaves that this microbatch's backwards have reached.
        self._fsdp_groups = fsdp_groups
        # The tensors outside the model that got a gradient from an earlier microbatch.
        self._earlier_leaves = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _lock:
            _active_detectors.append(self)
            for hook in _hooks:
                hook.set_active(True)
        try:
            yield
        finally:
            with _lock:
                _active_detectors.remove(self)
                for hook in _hooks:
                    hook.set_active(bool(_active_detectors))

    def check_microbatch(self) -> None:
        """Raises if the microbatch that has just ended gave a gradient to a trained tensor outside the model.

        A plain tensor that only one microbatch reaches is that microbatch's input, and needs no sum.
        """
        own = self.parameters.union(data_parallel.fsdp_unsharded_parameters(self._fsdp_groups))
        outside, self.leaves = self.leaves - own, set()
        for leaf in (leaf for leaf in outside if leaf.grad is not None):
            if isinstance(leaf, nn.Parameter) or leaf in self._earlier_leaves:
                raise RuntimeError(
                    f"distributed.accumulate: a tensor of shape {tuple(leaf.shape)} got a gradient, but was "
                    "no parameter of `model` when the loop began, so each rank would keep its own. Pass a "
                    "module that holds it too, or freeze it, or give `backward` its `inputs`"
                )
            self._earlier_leaves[leaf] = True
