"""Defines `torch.ops.redux.*` and registers every kernel, from the table of reductions."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from . import _autograd, _shortcut, _tracing, _vmap
from ._add import run_add
from ._after_import import after_import
from ._autocast import autocast_kernels
from ._calls import schema_parameters, with_schema
from ._derivatives import DERIVATIVES
from ._dtypes import check_layout
from ._fakes import fake_add, fake_reduction
from ._reduce import run_reduction
from ._reductions import OPERATORS, Reduction, Result
from ._torch_private import JaggedTensor

_LIBRARY = torch.library.Library("redux", "DEF")
_OTHER_LAYOUTS = [
    *(
        f"{layout}{device}"
        for layout in ("Sparse", "SparseCsr", "NestedTensor")
        for device in ("CPU", "CUDA", "Meta")
    ),
    "MkldnnCPU",
]

Function = Callable[..., Any]


def _refusing_layout(name: str) -> Function:
    def refuse(*args: Any, **kwargs: Any) -> None:
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Tensor):
                check_layout(name, each)

    return refuse


def _resolving_negation(op: Function) -> Function:
    """torch's own fallback for the lazy negative bit fails on an operator that returns nothing."""

    def resolve(*args: Any, out: torch.Tensor, **kwargs: Any) -> None:
        written = out.resolve_neg()
        op(
            *(each.resolve_neg() if isinstance(each, torch.Tensor) else each for each in args),
            **kwargs,
            out=written,
        )
        if written is not out:
            out.copy_(written)

    return resolve


def _define(name: str, positional: list[str], keywords: list[str], run: Function, fake: Function) -> Any:
    out = "Tensor(a!) out"
    tags = (torch.Tag.pt2_compliant_tag,)
    _LIBRARY.define(
        f"{name}({', '.join(positional + (['*', *keywords] if keywords else []))}) -> Tensor", tags=tags
    )
    _LIBRARY.define(f"{name}.out({', '.join([*positional, '*', *keywords, out])}) -> ()", tags=tags)
    refuse = _refusing_layout(name)
    for overload in (name, f"{name}.out"):
        _LIBRARY.impl(overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"redux::{overload}", fake, lib=_LIBRARY)
        for key in _OTHER_LAYOUTS:
            _LIBRARY.impl(overload, refuse, key)
        if JaggedTensor is not None:
            torch.library.register_torch_dispatch(
                f"redux::{overload}", JaggedTensor, lambda *call: refuse(*call[-2], **call[-1]), lib=_LIBRARY
            )
    packet = getattr(torch.ops.redux, name)
    _LIBRARY.impl(f"{name}.out", _resolving_negation(packet.out), "Negative")
    _LIBRARY.impl(f"{name}.out", _tracing.writing_a_copy(name, packet.default), "Functionalize")

    # Dynamo refuses a strided `out=`. This twin takes it by position, and dissolves into `.out`.
    _LIBRARY.define(
        f"_{name}_into({', '.join([out, *positional, *(['*', *keywords] if keywords else [])])}) -> ()"
    )
    _LIBRARY.impl(
        f"_{name}_into",
        lambda out, *args, **kwargs: packet.out(*args, **kwargs, out=out),
        "CompositeImplicitAutograd",
    )
    return packet


def _differentiate(name: str, packet: Any, kernel: Function, run: Function) -> None:
    _LIBRARY.impl(name, kernel, "Autograd", with_keyset=True)
    _LIBRARY.impl(f"{name}.out", _autograd.out_kernel(name, packet.out, run), "Autograd", with_keyset=True)


def _register_reduction(reduction: Reduction) -> None:
    name, run = reduction.name, with_schema(reduction, run_reduction)
    packet = _define(name, *schema_parameters(reduction), run, with_schema(reduction, fake_reduction))
    differentiable = name in DERIVATIVES
    if differentiable:
        _differentiate(name, packet, _autograd.reduction_kernel(reduction, packet.default, run), run)
    else:
        for overload in (name, f"{name}.out"):
            _LIBRARY.impl(overload, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_vmap(packet.default, _vmap.reduction_rule(reduction), lib=_LIBRARY)
    for key, kernel in autocast_kernels(reduction):
        _LIBRARY.impl(name, kernel, key)
    if reduction.takes_dtype or reduction.result is Result.TRUTH:
        _LIBRARY.impl(name, _tracing.with_storable_arguments(reduction), "Functionalize", with_keyset=True)
    _shortcut.register(name, differentiable)


def _register_add() -> None:
    packet = _define("add", ["Tensor self", "Tensor other"], [], run_add, fake_add)
    _differentiate("add", packet, _autograd.add_kernel(packet.default, run_add), run_add)
    torch.library.register_vmap(packet.default, _vmap.add_rule, lib=_LIBRARY)
    _shortcut.register("add", differentiable=True)


_register_add()
_LIBRARY.define("_from_text(Tensor self, str text) -> Tensor")
_LIBRARY.impl("_from_text", _tracing.call_from_text, "CompositeExplicitAutograd")
torch.library.register_fake("redux::_from_text", _tracing.call_from_text, lib=_LIBRARY)
for _reduction in OPERATORS.values():
    _register_reduction(_reduction)
after_import("torch.distributed.tensor", lambda: importlib.import_module(f"{__package__}._sharded.dtensor"))
