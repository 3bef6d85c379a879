"""Recognizes the three sorts of layer that the adapter reaches without a registry.

A *mixer* mixes its tokens by a causal convolution, and usually by a recurrence after it (mixers.py). The
second sort computes attention by hand (handwritten.py), and the third picks each query's keys (indexed.py).
"""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

from torch import nn

_MODELS = "transformers.models."

CONVOLUTIONS = "causal_conv1d_fn", "causal_conv1d_update"
RECURRENCES = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
    *("mamba2_chunk_scan", "mamba2_selective_state_update", "mamba2_split_conv1d_scan_combined"),
    *("mamba_selective_scan", "mamba_selective_state_update", "mamba_inner_fn"),
)
"""The functions of a model's file that a mixer calls. recurrences.py has ours under the same names."""

HANDWRITTEN_ATTENTION = {
    "bloom": "BloomAttention",
    "codegen": "CodeGenAttention",
    "falcon": "FalconAttention",
    "gpt_neox_japanese": "GPTNeoXJapaneseAttention",
    "gptj": "GPTJAttention",
    "mvp": "MvpAttention",
    "trocr": "TrOCRAttention",
    "xglm": "XGLMAttention",
}
"""The classes that handwritten.py mends, by their model's folder. A test runs each model in every way."""

INDEXED_ATTENTION = {
    "axk2": "AXK2Attention",
    "deepseek_v32": "DeepseekV32Attention",
    "dots3_note": "Dots3NoteTextAttention",
    "glm_moe_dsa": "GlmMoeDsaAttention",
    "hy_v4": "HYV4Attention",
    "qwen4": "Qwen4TextAttention",
    "qwen4_moe": "Qwen4MoeTextAttention",
}
"""The same for indexed.py. In `transformers` 5.17 these take an ordinary mask, and need none of that file."""
MASK_FROM_INDICES = "build_attention_mask_from_topk"


def _names_in(function: Any, file: Any, seen: set[str]) -> set[str]:
    """Adds the global names that a function uses, also through its file's helpers named `*_forward`."""
    if isinstance(function, nn.Module):  # A function that a Hub kernel may replace is wrapped in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    code = getattr(inspect.unwrap(function), "__code__", None)
    for name in set(code.co_names if code else ()) - seen:
        seen.add(name)
        if name.endswith("_forward") and name in vars(file):
            _names_in(vars(file)[name], file, seen)
    return seen


def file_of(layer_class: Any) -> Any:
    return sys.modules.get(getattr(inspect.unwrap(layer_class.forward), "__module__", ""))


@cache
def mixing_functions(layer_class: Any) -> frozenset[str]:
    """Returns those of CONVOLUTIONS and RECURRENCES that a class's `forward` calls."""
    file = file_of(layer_class)
    if file is None or not file.__name__.startswith(_MODELS):
        return frozenset()
    return frozenset(_names_in(layer_class.forward, file, set()) & {*CONVOLUTIONS, *RECURRENCES})


def is_known_mixer(layer: nn.Module) -> bool:
    """Whether we replace all that mixes a layer's tokens, which always includes a convolution.

    A layer that calls only the convolution, but has parameters beside its sublayers, has its own recurrence.
    """
    layer_class: type = type(layer)
    names = mixing_functions(layer_class)
    has_no_other_recurrence = not names.isdisjoint(RECURRENCES) or not list(layer.parameters(recurse=False))
    return not names.isdisjoint(CONVOLUTIONS) and has_no_other_recurrence


def _folder_of(layer: nn.Module) -> str:
    return type(layer).__module__.removeprefix(_MODELS).partition(".")[0]


def _is_listed(layer: nn.Module, classes: dict[str, str]) -> bool:
    return classes.get(_folder_of(layer)) == type(layer).__name__


def is_indexer(layer: nn.Module) -> bool:
    return _folder_of(layer) in INDEXED_ATTENTION and type(layer).__name__.endswith("Indexer")


def has_indexed_attention(layer: nn.Module) -> bool:
    return _is_listed(layer, INDEXED_ATTENTION) and hasattr(file_of(type(layer)), MASK_FROM_INDICES)


def has_handwritten_attention(layer: nn.Module) -> bool:
    # With this option, Falcon has a bias that counts on through a packed row.
    has_alibi = getattr(getattr(layer, "config", None), "alibi", False)
    return _is_listed(layer, HANDWRITTEN_ATTENTION) and not has_alibi
