"""Collects every cover, and finds the operators of torch that each applies to.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). Each *kind* of operator, which is a folder of `_operators/`, keeps its own covers.
This folder has the covers that belong to no kind.
"""

from __future__ import annotations

from functools import cache

from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import aten_operator, writing_forms
from torch_reduce_ops._integrations import import_from_every_kind
from torch_reduce_ops._runtime.covers import COVERS, Cover

from . import (  # noqa: F401  (they register their covers)
    batch_norms,
    cumprod,
    elementwise,
    grid_sample,
    opaque,
    planes,
    remainder_loops,
    selections,
)

import_from_every_kind("covers")

DEFINING_MODULES = {"torch_attn": "torch.nn.attention.varlen"}
"""For each namespace with covers besides `aten`, the module whose import defines its operators."""

COVERS_OUTSIDE_ATEN = {cover.overload: cover for cover in COVERS if "::" in cover.overload}
"""By the full name of their operator, which may not be defined yet. They have no in-place or `out=` forms."""


@cache
def registered_covers(in_override: bool) -> list[tuple[Cover, OpOverload]]:
    """Returns the covers that `override_torch` uses, or else all others in `aten`, each with its operator.

    A cover is left out if this version of torch lacks its operator.
    """
    in_aten = [cover for cover in COVERS if cover.overload not in COVERS_OUTSIDE_ATEN]
    pairs = [(cover, aten_operator(cover.overload)) for cover in in_aten if cover.in_override == in_override]
    return [(cover, operator) for cover, operator in pairs if operator is not None]


def implied_writing_forms(cover: Cover, operator: OpOverload) -> list[OpOverload]:
    """Returns the in-place and `out=` forms that a cover takes besides its operator.

    Those are the forms that have no cover of their own on the same side of autograd.
    """
    has_own_cover = _named_operators(cover.in_override, cover.level.is_above_autograd)
    return [form for form in writing_forms(operator) if form not in has_own_cover]


@cache
def _named_operators(in_override: bool, is_above_autograd: bool) -> set[OpOverload]:
    """Returns the overloads that some cover names itself, among the covers with these two properties."""
    pairs = registered_covers(in_override)
    return {operator for cover, operator in pairs if cover.level.is_above_autograd == is_above_autograd}
