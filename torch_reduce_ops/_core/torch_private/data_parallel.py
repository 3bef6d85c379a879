"""The internals of DDP and FSDP2."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn


@contextmanager
def ddp_silenced(wrapper: Any) -> Iterator[None]:
    """Its forward and backward then send nothing, so ranks may run different numbers of them."""
    # An earlier step may have left it about to rebuild its buckets, or to average the next backward.
    wrapper.reducer._reset_state()
    wrapper.require_forward_param_sync = False
    with wrapper.no_sync():
        yield


def fsdp_groups(model: nn.Module) -> list[Any]:
    """Each holds the parameters that FSDP2 gathers together. They are left ready for a new step."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    states = [each._get_fsdp_state() for each in model.modules() if isinstance(each, kind)]  # type: ignore[operator]
    for state in states:  # After a step that failed, each rank stands at another point of it.
        if state._is_root and hasattr(state, "_reset_iter_state"):
            state._reset_iter_state()
    groups = [
        group
        for each in states
        for group in getattr(each, "_fsdp_param_groups", None) or [each._fsdp_param_group]
    ]
    found = [*dict.fromkeys(filter(None, groups))]
    for group in found:
        group._to_sharded()  # A forward that failed, or had no backward, leaves parameters whole.
    return found


def fsdp_parameters(group: Any) -> list[nn.Parameter]:
    """The sharded ones, which the optimizer holds."""
    for each in group.fsdp_params if group.is_sharded else ():
        each.reset_sharded_param()  # Loading a state may have replaced it.
    return [each.sharded_param for each in group.fsdp_params]


def fsdp_taken_gradients(group: Any) -> dict[nn.Parameter, torch.Tensor | None]:
    """The whole ones, by sharded parameter. FSDP2 no longer has them."""
    found = {}
    for each in group.fsdp_params:
        if each.sharded_param.requires_grad:
            whole = getattr(each, "_unsharded_param", None)
            found[each.sharded_param] = None if whole is None else whole.grad
            if whole is not None:
                whole.grad = None
    return found


@contextmanager
def fsdp_intercepted(
    groups: Sequence[Any], before_gathering: Callable[[int], None], take: Callable[..., None]
) -> Iterator[None]:
    """`take` gets a group's index, its whole gradients and their dtypes. FSDP2 then has none to reduce.

    `set_custom_reduce_scatter` would not do: it is not told whose gradients it has, nor called on one rank.
    """

    def unshard(group: Any, *args: Any, **kwargs: Any) -> Any:
        before_gathering(groups.index(group))
        return type(group).unshard(group, *args, **kwargs)

    @torch.compiler.disable
    @torch.no_grad()
    def post_backward(group: Any, *args: Any) -> Any:
        dtypes = {each.sharded_param: each.param_dtype for each in group.fsdp_params}
        take(groups.index(group), fsdp_taken_gradients(group), dtypes)
        return type(group).post_backward(group, *args)

    for group in groups:
        fsdp_taken_gradients(group)  # Those of a backward that failed, or was not synchronized.
        for each in group.fsdp_params:
            if each.unsharded_accumulated_grad is not None:  # In torch 2.16 it only mirrors those.
                each.unsharded_accumulated_grad = None
        group.unshard, group.post_backward = partial(unshard, group), partial(post_backward, group)
    try:
        yield
    finally:
        for group in groups:
            del group.unshard, group.post_backward
