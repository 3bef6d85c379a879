"""The internals of DDP, FSDP2 and the other wrappers for data parallelism."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_reduce_ops._core.swap import Swap, wrapped_attribute

# With one of these options, DDP sends gradients even under `no_sync`. The values name its attributes.
_DDP_OPTIONS_THAT_SEND = {
    "static_graph": "static_graph",
    "delay_all_reduce_named_params": "_delay_all_reduce_params",
    "mixed_precision": "mixed_precision",
}


def unknown_wrappers(model: nn.Module) -> Iterator[str]:
    """Names whatever in `model` handles gradients by itself, in a way that we cannot take over."""
    composable = getattr(sys.modules.get("torch.distributed._composable.replicate"), "DDP", ())
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            options = _DDP_OPTIONS_THAT_SEND.items()
            yield from (f"DDP with {name}" for name, attribute in options if getattr(module, attribute))
        elif isinstance(module, composable):
            yield "the composable `replicate`"
        elif isinstance(module, nn.DataParallel) or hasattr(type(module), "no_sync"):
            yield type(module).__name__
    for parameter in model.parameters():
        if hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened"):
            yield "FullyShardedDataParallel"
        if hasattr(parameter, "_in_backward_optimizers"):
            yield "an optimizer that steps in the backward"


def before_each_ddp_forward(check: Callable[[DistributedDataParallel], None]) -> Swap:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @torch._disable_dynamo  # type: ignore[attr-defined]
        def pre_forward(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            check(wrapper)
            return original(wrapper, *args, **kwargs)

        return pre_forward

    return wrapped_attribute(DistributedDataParallel, "_pre_forward", wrap)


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


def fsdp_process_group(group: Any) -> Any:
    """`replicate_with_fsdp` uses FSDP2's machinery, but shards nothing."""
    mesh = group.mesh_info
    return mesh.replicate_process_group if mesh.shard_mesh_dim is None else mesh.shard_process_group


def fsdp_gathered_parameters(group: Any) -> list[nn.Parameter]:
    """The whole ones, which the forward uses. Each is made when it is first gathered."""
    return [each._unsharded_param for each in group.fsdp_params if hasattr(each, "_unsharded_param")]


def fsdp_parameters(group: Any) -> list[nn.Parameter]:
    """The sharded ones, which the optimizer holds."""
    for each in group.fsdp_params if group.is_sharded else ():
        each.reset_sharded_param()  # Loading a state may have replaced it.
    return [each.sharded_param for each in group.fsdp_params]


def fsdp_taken_gradients(group: Any) -> dict[nn.Parameter, torch.Tensor | None]:
    """The whole ones, by sharded parameter. FSDP2 no longer has them."""
    found = {}
    for each in group.fsdp_params:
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
