"""The internals of DDP, FSDP2 and torch's other wrappers for data parallelism, for `distributed.accumulate`.

`accumulate` sums gradients over microbatches, with the same bits on any number of ranks. So it must stop the
wrappers from reducing gradients themselves, and take the gradients from them.

FSDP2 keeps parameters in groups, each of which it gathers and reduces together. Each parameter exists twice.
The sharded one is a DTensor, which the optimizer holds. The unsharded one is gathered for the forward, and
gets the gradient.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..swap import Swap, wrapped_attribute

# With one of these options, DDP sends gradients even under `no_sync()`, the context that should stop it. Each
# key is an argument of DDP's constructor, and its value names the attribute in which DDP keeps it.
_DDP_OPTIONS_THAT_SEND = {
    "static_graph": "static_graph",
    "delay_all_reduce_named_params": "_delay_all_reduce_params",
    "mixed_precision": "mixed_precision",
}


def unsupported_wrappers(model: nn.Module) -> Iterator[str]:
    """Yields the name of whatever in `model` handles gradients by itself, in a way we cannot take over."""
    composable_ddp = getattr(sys.modules.get("torch.distributed._composable.replicate"), "DDP", ())
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            options = _DDP_OPTIONS_THAT_SEND.items()
            yield from (f"DDP with {option}" for option, attribute in options if getattr(module, attribute))
        elif isinstance(module, composable_ddp):
            yield "the composable `replicate`"
        # A class with a `no_sync` method, such as FSDP1, is taken for a wrapper that reduces gradients.
        elif isinstance(module, nn.DataParallel) or hasattr(type(module), "no_sync"):
            yield type(module).__name__
    for parameter in model.parameters():
        if hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened"):
            yield "FullyShardedDataParallel"
        if hasattr(parameter, "_in_backward_optimizers"):
            yield "an optimizer that steps in the backward"


def ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def before_each_ddp_forward(check: Callable[[DistributedDataParallel], None]) -> Swap:
    """Returns a patch of DDP that, while it is active, passes each wrapper to `check` before its forward.

    The patch is a Swap, which `set_active` applies and undoes.
    """

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @torch._disable_dynamo  # type: ignore[attr-defined]
        def pre_forward(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
            check(wrapper)
            return original(wrapper, *args, **kwargs)

        return pre_forward

    return wrapped_attribute(DistributedDataParallel, "_pre_forward", wrap)


@contextmanager
def ddp_without_sync(wrapper: Any) -> Iterator[None]:
    """Keeps DDP's forward and backward from sending anything, so ranks may run different numbers of them."""
    # An earlier step may have left it about to rebuild its buckets, or to average the next backward.
    wrapper.reducer._reset_state()
    wrapper.require_forward_param_sync = False
    with wrapper.no_sync():
        yield


def reset_fsdp_groups(model: nn.Module) -> list[Any]:
    """Makes FSDP2 ready for a new step, and returns the model's groups. A model without FSDP2 has none."""
    fsdp_module: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    groups: list[Any] = []
    for module in model.modules():
        if isinstance(module, fsdp_module):
            state = module._get_fsdp_state()
            if state._is_root and hasattr(state, "_reset_iter_state"):
                # After a failed step, the ranks may have stopped at different points of it.
                state._reset_iter_state()
            groups += getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    groups = list(dict.fromkeys(filter(None, groups)))
    for group in groups:
        group._to_sharded()  # A forward that failed, or had no backward, leaves parameters unsharded.
    return groups


def fsdp_process_group(group: Any) -> Any:
    """Returns the process group over which an FSDP2 parameter group is sharded or replicated.

    It is replicated under `replicate_with_fsdp`, which uses FSDP2's code but shards nothing.
    """
    mesh = group.mesh_info
    return mesh.replicate_process_group if mesh.shard_mesh_dim is None else mesh.shard_process_group


def fsdp_unsharded_parameters(groups: Sequence[Any]) -> list[nn.Parameter]:
    """Returns the unsharded parameters that exist so far. Each is made when it is first gathered."""
    entries = [entry for group in groups for entry in group.fsdp_params]
    return [entry._unsharded_param for entry in entries if hasattr(entry, "_unsharded_param")]


def fsdp_sharded_parameters(groups: Sequence[Any]) -> Iterator[Any]:
    """Yields the sharded parameters of these FSDP2 groups: the DTensors that the optimizer holds."""
    for group in groups:
        for entry in group.fsdp_params:
            if group.is_sharded:
                entry.reset_sharded_param()  # Loading a state dict may have replaced it.
            yield entry.sharded_param


def take_fsdp_gradients(group: Any) -> dict[nn.Parameter, torch.Tensor | None]:
    """Takes the unsharded gradients away from FSDP2, and returns them by sharded parameter."""
    grads = dict.fromkeys(entry.sharded_param for entry in group.fsdp_params)
    for entry in group.fsdp_params:
        if hasattr(entry, "_unsharded_param"):
            grads[entry.sharded_param], entry._unsharded_param.grad = entry._unsharded_param.grad, None
    return grads


@contextmanager
def fsdp_intercepted(
    groups: Sequence[Any], before_all_gather: Callable[[int], None], reduce_gradients: Callable[..., None]
) -> Iterator[None]:
    """Calls `before_all_gather` before FSDP2 gathers a group, and `reduce_gradients` after its backward.

    Both get the group's index. The second also gets the unsharded gradients and the parameters' compute
    dtypes, each by sharded parameter. FSDP2 is then left with no gradient to reduce.

    `set_custom_reduce_scatter` would not do. Its function is not told which parameters the gradients belong
    to, and FSDP2 does not call it when the process group has only one rank.
    """

    def unshard(group: Any, *args: Any, **kwargs: Any) -> Any:
        before_all_gather(groups.index(group))
        return type(group).unshard(group, *args, **kwargs)

    @torch.compiler.disable
    @torch.no_grad()
    def post_backward(group: Any, *args: Any) -> Any:
        dtypes = {entry.sharded_param: entry.param_dtype for entry in group.fsdp_params}
        reduce_gradients(groups.index(group), take_fsdp_gradients(group), dtypes)
        return type(group).post_backward(group, *args)

    for group in groups:
        take_fsdp_gradients(group)  # This drops those of a backward that failed, or was not synchronized.
        for entry in group.fsdp_params:
            # Before torch 2.16, FSDP2 may keep such a gradient in this attribute instead. In 2.16 the
            # attribute only reflects the gradient dropped above, so it is None already and is not assigned.
            if entry.unsharded_accumulated_grad is not None:
                entry.unsharded_accumulated_grad = None
        group.unshard, group.post_backward = partial(unshard, group), partial(post_backward, group)
    try:
        yield
    finally:
        for group in groups:
            del group.unshard, group.post_backward
