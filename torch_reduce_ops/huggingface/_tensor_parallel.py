"""Plans for tensor parallelism in inference that keep one device's bits, and send no weight.

The usual plan splits every second linear layer by its inputs (*rowwise*), and adds up the ranks' partial
sums. These plans split every linear layer by its outputs (*colwise*), so that one rank makes each whole sum.
They gather the activations instead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, ColwiseParallel, TensorParallelLayer

_GATHER_OUTPUT, _GATHER_BOTH = "colwise_gather_output", "colwise_gather_input_and_output"
# A *style* says how a layer is split. A layer that stays whole needs one too, since `transformers` may give a
# layer that our plan leaves out the style from the model's own plan.
_WHOLE = "not_split"
# This maps each style of a model's own plan to the one that replaces it.
_STYLES = {
    "colwise": "colwise",
    "rowwise": _GATHER_BOTH,
    _GATHER_BOTH: _GATHER_BOTH,
    **dict.fromkeys((_GATHER_OUTPUT, "colwise_rep", "rowwise_rep", "rowwise_split_input"), _GATHER_OUTPUT),
    **dict.fromkeys(("embedding_rowwise", "replicated_with_grad_allreduce", _WHOLE), _WHOLE),
}


class _GatherBoth(ColwiseParallel):  # type: ignore[misc]
    """`transformers`' own colwise style assumes in inference that every rank has the whole input."""

    def transform_inputs_pre_forward(self, module: Any, args: Any, kwargs: Any, mesh: Any) -> Any:
        whole = DTensor.from_local(args[0], mesh, [Shard(-1)]).full_tensor()
        return super().transform_inputs_pre_forward(module, (whole, *args[1:]), kwargs, mesh)


ALL_PARALLEL_STYLES.register(_GATHER_BOTH, _GatherBoth(output_layouts=Replicate()))
ALL_PARALLEL_STYLES.register(_WHOLE, TensorParallelLayer())


def tp_plan(model: Any) -> dict[str, str]:
    """Returns a plan for `transformers`' tensor parallelism, under which a model has one device's logits.

    Args:
        model: A model of `transformers`, or the config of a causal language model.

    Returns:
        The value for `DistributedConfig(tp_plan=...)`. It maps patterns of layers' names to styles.

    Raises:
        ValueError: If the model has no plan of its own, or that plan splits experts.

    Example:
        >>> from transformers import LlamaConfig
        >>> tp_plan(LlamaConfig())["model.layers.*.mlp.down_proj"]
        'colwise_gather_input_and_output'
    """
    if isinstance(model, PreTrainedConfig):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a model of transformers or its config, but got {type(model).__name__}")
    if not model.tp_plan:
        raise ValueError(f"{type(model).__name__} has no tp_plan of its own, from which ours is made")
    if unknown := sorted(set(model.tp_plan.values()) - _STYLES.keys()):
        raise ValueError(
            f"cannot split {type(model).__name__} by outputs: its tp_plan has {', '.join(unknown)}"
        )
    plan = {layers: _STYLES[style] for layers, style in model.tp_plan.items()}
    if "lm_head" in plan and getattr(model.config, "tie_word_embeddings", False):
        plan["lm_head"] = _WHOLE  # Its weight is the embedding's.
    return plan


def parallelize_plan(model: Any) -> dict[str, parallel.ParallelStyle]:
    """Returns the plan of `tp_plan` in the form that torch's `parallelize_module` takes.

    Args:
        model: A model of `transformers`, or the config of a causal language model.

    Returns:
        A dict that maps patterns of layers' names to torch's parallel styles.

    Example:
        On each of the ranks that `torchrun` starts::

            mesh = init_device_mesh("cuda", (torch.distributed.get_world_size(),))
            parallelize_module(model, mesh, parallelize_plan(model))
    """
    styles = {
        "colwise": parallel.ColwiseParallel(),
        _GATHER_OUTPUT: parallel.ColwiseParallel(output_layouts=Replicate()),
        _GATHER_BOTH: parallel.ColwiseParallel(input_layouts=Shard(-1), output_layouts=Replicate()),
    }
    return {layers: styles[style] for layers, style in tp_plan(model).items() if style != _WHOLE}
