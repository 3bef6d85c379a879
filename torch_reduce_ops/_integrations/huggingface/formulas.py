"""Finds out what one of `transformers`' attention functions computes, by running it on a tiny input.

They differ. Gemma 2's eager function caps the scores, while `sdpa` is given the same cap and may ignore it.
gpt-oss reads its sinks from the module. So each option is tried by itself, and is replaced only if the
function's result matches the plain formula, either with that option or without it.
"""

from __future__ import annotations

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import assume_constant_result

from torch_reduce_ops._runtime.covers import Function

MODULE_SINKS = "module.sinks"
"""The option of a function that reads the sinks from its module. Every other option is a keyword."""

# Every function takes these, or hands them to `transformers`' own logging.
_COMMON_KEYWORDS = {"scaling", "dropout", "output_attentions"}


class Formula(NamedTuple):
    """What a function computes beyond `softmax(query @ key.mT * scaling + mask) @ value`."""

    applied: tuple[str, ...]  # The options that it applies as we would.
    unknown: tuple[str, ...]  # The keywords that it reads to some other effect, or that we have not tried.


# These two cannot be tried, since they need a GPU and another package, or a compiler.
_FIXED_FORMULAS = {
    "flash_attention_forward": Formula(
        ("softcap", "s_aux", "is_causal", "sliding_window", "cu_seq_lens_q"), ("indices",)
    ),
    "flex_attention_forward": Formula(("softcap", "s_aux", "position_bias"), ()),
}


def _plain_formula(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, option: str, setting: Any
) -> Tensor:
    scores = query @ key.mT * 0.7
    if option == "softcap":
        scores = (scores / setting).tanh() * setting
    if option == "position_bias":
        scores = scores + setting
    if option == "is_causal":
        mask = torch.full_like(scores, -torch.inf).triu(1)
    weights = (scores + mask).exp()
    total = weights.sum(-1, keepdim=True)
    if option in (MODULE_SINKS, "s_aux", "sinks"):
        total = total + setting.exp()[:, None, None]
    return (weights / total @ value).transpose(1, 2)


def _try_function(function: Function) -> Formula | None:
    """Runs the function with each option in turn. Returns None if even a call with no option is unknown."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    query, key, value = normal(3, 2, 4, 6, 8)
    mask = normal(2, 1, 6, 6)
    settings: dict[str, Any] = {
        "softcap": 1.5,
        "position_bias": normal(2, 4, 6, 6),
        "is_causal": True,
        "sliding_window": 2,
        **dict.fromkeys((MODULE_SINKS, "s_aux", "sinks"), normal(4)),
    }

    def effect_of(option: str) -> str:
        """Returns "applied", "ignored" or "unknown". The option "" stands for none."""
        # Some functions always read the module's sinks. Sinks of -inf change nothing.
        setting, no_sinks = settings.get(option), torch.full_like(settings["sinks"], -torch.inf)
        sinks = setting if option == MODULE_SINKS else no_sinks
        module = SimpleNamespace(
            training=False, num_key_value_groups=1, head_dim=8, is_causal=False, sinks=sinks
        )
        keywords = {option: setting} if option.isidentifier() else {}
        given_mask = None if option == "is_causal" else mask
        try:
            result = function(module, query, key, value, given_mask, scaling=0.7, dropout=0.0, **keywords)[0]
        except Exception:  # It needs something of the real module, or refuses the option.
            return "unknown"
        for effect, tried in ("ignored", ""), ("applied", option):
            expected = _plain_formula(query, key, value, mask * (given_mask is not None), tried, setting)
            if result.shape == expected.shape and torch.allclose(result, expected, atol=1e-4):
                return effect
        return "unknown"

    if effect_of("") != "ignored":
        return None
    effects = {option: effect_of(option) for option in settings}
    code = inspect.unwrap(function).__code__
    # A function can also take a keyword out of its `**kwargs`, whose name is then one of its constants.
    mentioned = [*code.co_varnames[5 : code.co_argcount + code.co_kwonlyargcount], *code.co_consts]
    keywords = {name for name in mentioned if isinstance(name, str) and name.isidentifier()}
    return Formula(
        tuple(option for option, effect in effects.items() if effect == "applied"),
        tuple(
            sorted(name for name in keywords - _COMMON_KEYWORDS if effects.get(name, "unknown") == "unknown")
        ),
    )


@cache
def _find_formula(function: Function) -> Formula | None:
    # A user's own function may have effects, such as recording its inputs, which a replacement would lose.
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers"):
        return None
    if function.__name__ in _FIXED_FORMULAS:
        return _FIXED_FORMULAS[function.__name__]
    # A new thread is free of this one's modes, such as autocast, fake tensors and checkpointing.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_try_function, function).result()


@assume_constant_result
def formula_of(function: Function) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Returns the fields of the function's `Formula`, or None if it computes something else.

    They are a plain tuple, since `torch.compile` keeps this result as a constant of the compiled code.
    """
    formula = _find_formula(function)
    return formula and (formula.applied, formula.unknown)
