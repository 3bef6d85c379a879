"""Finds the parts of a model that the adapter cannot vouch for, from its modules and its config.

The rules here err towards a warning, since a silent difference is worse.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .layers import has_handwritten_attention, has_indexed_attention, is_known_mixer

Risk = tuple[str, str]
"""The name and the explanation that a warning gives."""

CHECK_IT = "Use huggingface.verify to see which ways of running it hold"
SPARSE_LAYER_TYPE = "deepseek_sparse_attention"
"""A layer that hides all but each query's best keys. It scores those by operators that the switch covers."""

# The layers of these packages call only torch's operators, whose calls the switch sees.
_PLAIN_PACKAGES = {"torch", "transformers", "peft", "accelerate", "timm", "trl", "torch_reduce_ops"}
_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", SPARSE_LAYER_TYPE}
_PLAIN_LAYER_TYPES |= {"mlp", "moe"}  # These mix no tokens.
_MIXER_TYPES = {"linear_attention", "conv", "mamba", "hybrid"}
_PLAIN_EXPERTS = None, "auto", "eager", "grouped_mm", "batched_mm"


class Inspection(NamedTuple):
    """What is known of a model before it runs."""

    risks: tuple[Risk, ...]
    parameters: tuple[str, ...]  # The names of the parameters of its `forward`.
    length_limit: int | None  # Past this many tokens, a formula depends on the length of the batch.


@cache
def _uses_the_registry(layer_class: Any) -> bool:
    """Whether a method of the class looks its attention function up in `transformers`' registry."""
    methods = (method for base in layer_class.__mro__ for method in vars(base).values())
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return any("ALL_ATTENTION_FUNCTIONS" in function.__code__.co_names for function in functions)


def _is_replaced(layer: nn.Module) -> bool:
    layer_class: type = type(layer)
    return _uses_the_registry(layer_class) or is_known_mixer(layer) or has_handwritten_attention(layer)


def _has_its_own_attention(layer: nn.Module) -> bool:
    layer_class = type(layer)
    return (
        "Attention" in layer_class.__name__
        and not layer_class.__module__.startswith("torch.")
        and any(True for _ in layer.children())
        and not any(map(_is_replaced, layer.modules()))
    )


@cache
def _foreign_package(module_name: str | None) -> str | None:
    """Returns the installed package of a Python module, unless that is a plain one or the user's own code."""
    package = (module_name or "").partition(".")[0]
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return package if is_installed and package not in _PLAIN_PACKAGES else None


def _risks_of_layer(layer: nn.Module) -> Iterator[Risk]:
    if _has_its_own_attention(layer):
        yield (
            f"transformers::{type(layer).__name__}",
            f"it has attention code of its own, whose bits may depend on padding or the cache. {CHECK_IT}",
        )
    forward = layer.forward.func if isinstance(layer.forward, partial) else layer.forward
    if package := _foreign_package(getattr(forward, "__module__", None)):
        yield (
            f"{package}::{type(layer).__name__}",
            f"it may run kernels of {package}, whose bits may depend on the batch. Load the model without it",
        )


def _risks_of_mixing(model: Any) -> Iterator[Risk]:
    """Yields the layers of a language model that mix its tokens in some way that we do not replace."""
    layers = list(_own_layers(model))
    for layer in layers:
        convolutions = [child for child in layer.children() if isinstance(child, nn.Conv1d)]
        if any(child.kernel_size[0] > 1 for child in convolutions) and not is_known_mixer(layer):
            yield (
                f"transformers::{type(layer).__name__}",
                f"it convolves its tokens by code of its own, which may read padding. {CHECK_IT}",
            )
    known = _PLAIN_LAYER_TYPES | (_MIXER_TYPES if any(map(is_known_mixer, model.modules())) else set())
    known |= {"indexed_attention"} if any(map(has_indexed_attention, model.modules())) else set()
    for layer_type in sorted(set(map(str, getattr(model.config, "layer_types", None) or ())) - known):
        yield (
            f"transformers::{layer_type}",
            f"such a layer may give other bits when it is decoded, padded or packed. {CHECK_IT}",
        )


def _risks_of_config(config: Any) -> Iterator[Risk]:
    if (experts := getattr(config, "_experts_implementation", None)) not in _PLAIN_EXPERTS:
        yield (
            f"transformers::{experts}",
            "its bits may depend on the batch. Load the model with experts_implementation='grouped_mm'",
        )
    if getattr(config, "recurrent_kv_cache_mode", None) == "last_loop":
        yield (
            "transformers::last_loop",
            "its earlier loops read the last loop's cache, so decoding computes other values than a prefill. "
            "Load the model with recurrent_kv_cache_mode='per_loop'",
        )


def _risks_of_splitting(model: Any) -> Iterator[Risk]:
    styles = set(model.tp_plan.values()) if (getattr(model, "tp_size", None) or 1) > 1 else set()
    if any("rowwise" in style for style in styles - {"embedding_rowwise"}):
        yield (
            "transformers::tp_plan",
            "its rowwise layers add the ranks' partial sums. Use the plan from huggingface.tp_plan",
        )


def _length_limits(config: Any) -> Iterator[int]:
    """Yields the lengths past which positions are encoded by the longest row, or counted with the padding."""
    rope = vars(config).get("rope_parameters") or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            yield parameters["original_max_position_embeddings"]
        elif "dynamic" in str(parameters.get("rope_type")):
            yield config.max_position_embeddings
    if getattr(config, "attn_temperature_tuning", False):
        yield config.floor_scale - 1


def _is_forward_replaced(layer: nn.Module) -> bool:
    """Whether a layer runs some other method in place of its class's `forward`.

    Trainers and Accelerate wrap `forward` in functions that still call it. That is no replacement.
    """
    # Accelerate's hooks move a layer's `forward` to `_old_forward`.
    method = getattr(layer, "_old_forward", layer.forward)
    if not inspect.ismethod(method):
        return False
    return inspect.unwrap(method.__func__) is not inspect.unwrap(type(layer).forward)


def _has_kernels_from_the_hub(model: Any) -> bool:
    """Whether a kernel from the Hugging Face Hub has replaced one of the model's layers or functions.

    The flag `use_kernels` is not enough, since later versions set it even where no kernel fits the device.
    """
    if not getattr(model, "use_kernels", False):
        return False
    layers = [
        part for layer in model.modules() for part in (layer, *vars(layer).get("_kernel_funcs", {}).values())
    ]
    return any(map(_is_forward_replaced, layers)) or getattr(model, "kernel_config", None) is not None


def _own_layers(layer: nn.Module) -> Iterator[nn.Module]:
    """Yields a model's layers, but not the models inside it. Those are inspected if they are ever called."""
    yield layer
    for child in layer.children():
        if not isinstance(child, sys.modules["transformers.modeling_utils"].PreTrainedModel):
            yield from _own_layers(child)


def inspect_model(model: Any) -> Inspection:
    risks = [risk for layer in _own_layers(model) for risk in _risks_of_layer(layer)]
    risks += _risks_of_config(model.config)
    risks += _risks_of_splitting(model)
    if _has_kernels_from_the_hub(model):
        risk = "kernels from the Hub have bits that may depend on the batch. Load it with use_kernels=False"
        risks.append(("transformers::use_kernels", risk))
    parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
    if "input_ids" in parameters:
        risks += _risks_of_mixing(model)
    return Inspection(
        tuple(dict.fromkeys(risks)), parameters, min(_length_limits(model.config), default=None)
    )
