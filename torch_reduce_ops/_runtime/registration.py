"""Defines an operator in `torch.ops.redux`, and registers every kernel that follows from its rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import check_layout
from .._core.operand import Operand, check_out
from .._core.torch_private.eager import FunctionalTensorMode, JaggedTensor, without_key
from . import autograd, description, shortcut, tracing
from .plans import run
from .rules import Operator, as_returned

OPERATORS: dict[str, Operator] = {}

_LIBRARY = torch.library.Library("redux", "DEF")
_OTHER_LAYOUTS = [
    "MkldnnCPU",
    *(
        layout + device
        for layout in ("Sparse", "SparseCsr", "NestedTensor")
        for device in ("CPU", "CUDA", "Meta")
    ),
]
_listeners: list[Callable[[Operator], None]] = []
_trace_listeners: list[Callable[[], None]] = []


def for_each_operator(listener: Callable[[Operator], None]) -> None:
    """For those that are registered already, and for later ones."""
    for op in OPERATORS.values():
        listener(op)
    _listeners.append(listener)


def before_each_trace(listener: Callable[[], None]) -> None:
    """It hears whenever an operator is called on fake tensors, which a compiler does before anything else."""
    _trace_listeners.append(listener)


def _fake(op: Operator, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    for listener in _trace_listeners:
        listener()
    results = op.results(op.map_inputs(op.bind(*args, **kwargs), Operand.of))
    if out is not None:
        return check_out(op.name, Operand.of(out), results[0])
    return as_returned(
        [torch.empty_strided(r.shape, r.strides, dtype=r.dtype, device=r.device) for r in results]
    )


def _refuse_layout(op: Operator, *args: Any, **kwargs: Any) -> None:
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            check_layout(op.name, each)


def _resolve_negation(op: Operator, *args: Any, out: Tensor, **kwargs: Any) -> None:
    """torch's own fallback for the lazy negative bit fails on an operator that returns nothing."""
    written = op(op.map_inputs(op.bind(*args, **kwargs), Tensor.resolve_neg), out.resolve_neg())
    if written is not out:
        out.copy_(written)


def _batch(op: Operator, info: Any, in_dims: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    call = op.bind(*args, **kwargs)
    dims = [in_dims[at] if at < len(in_dims) else None for at in op.input_places]
    inputs = [
        each if dim is None else each.movedim(dim, 0) for each, dim in zip(op.inputs(call), dims, strict=True)
    ]
    results = op.vmap(op.with_inputs(call, inputs), [dim is not None for dim in dims], info.batch_size)
    return results, as_returned([0] * op.result_count)


def _autocast(op: Operator, key: str, *args: Any, **kwargs: Any) -> Any:
    with without_key(getattr(torch.DispatchKey, key), "autocast"):
        return op(op.autocast(op.bind(*args, **kwargs)))


def _define(op: Operator, overload: str, schema: str, autograd_kernel: Callable[[Operator], Any]) -> None:
    _LIBRARY.define(overload + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(overload, partial(run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"redux::{overload}", partial(_fake, op), lib=_LIBRARY)
    refuse = partial(_refuse_layout, op)
    for key in _OTHER_LAYOUTS:
        _LIBRARY.impl(overload, refuse, key)
    if JaggedTensor is not None:
        torch.library.register_torch_dispatch(
            f"redux::{overload}", JaggedTensor, lambda *call: refuse(*call[-2], **call[-1]), lib=_LIBRARY
        )
    if op.differentiable:
        _LIBRARY.impl(overload, autograd_kernel(op), "Autograd", with_keyset=True)
    else:
        _LIBRARY.impl(overload, torch.library.fallthrough_kernel, "Autograd")


def _define_out(op: Operator) -> None:
    name, out = f"{op.name}.out", "Tensor(a!) out"
    _define(
        op,
        name,
        f"({op.parameters}, {'' if '*,' in op.parameters else '*, '}{out}) -> ()",
        autograd.out_kernel,
    )
    _LIBRARY.impl(name, partial(_resolve_negation, op), "Negative")
    # Not a Functionalize kernel: with one, torch refuses stored programs that hold `.out` functionalized.
    if FunctionalTensorMode is not None:
        torch.library.register_torch_dispatch(
            f"redux::{name}", FunctionalTensorMode, partial(tracing.write_a_copy, op), lib=_LIBRARY
        )

    # Dynamo refuses a strided `out=`. This twin takes it by position, and decomposes to `.out`.
    def into(out: Tensor, *args: Any, **kwargs: Any) -> None:
        op.overloads.out(*args, **kwargs, out=out)

    _LIBRARY.define(f"_{op.name}_into({out}, {op.parameters}) -> ()")
    _LIBRARY.impl(f"_{op.name}_into", into, "CompositeImplicitAutograd")


def register(op: Operator) -> None:
    if op.takes_out and op.result_count > 1:
        raise ValueError(f"{op.name}: only an operator with one result can take out=")
    keywords = op.parameters.partition("*,")[2]
    if "Tensor" in keywords or keywords.count("=") < len(keywords.split(",")) * bool(keywords):
        raise ValueError(f"{op.name}: a keyword-only parameter needs a default, and cannot be a tensor")
    _define(op, op.name, f"({op.parameters}) -> ({', '.join(['Tensor'] * op.result_count)})", autograd.kernel)
    if op.takes_out:
        _define_out(op)
    if op.result_count:
        _LIBRARY.impl(op.name, tracing.with_storable_arguments(op), "Functionalize", with_keyset=True)
        torch.library.register_vmap(op.overloads.default, partial(_batch, op), lib=_LIBRARY)
    for key in (f"Autocast{device.upper()}" for device in op.autocast_devices):
        _LIBRARY.impl(op.name, partial(_autocast, op, key), key)
    shortcut.register(op)
    OPERATORS[op.name] = op
    for listener in _listeners:
        listener(op)


def _backward(
    text: str,
    sizes: Sequence[int],
    saved: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """For csrc/shortcut/backward.cpp. `saved` is empty, or has each input's place and then any results."""
    name, *every = description.read(text, sizes)
    op = OPERATORS[name]
    call, results = op.bind._make(every[: -op.result_count]), every[-op.result_count :]
    described = op.inputs(call)
    if saved:
        inputs = [each if tensor is None else tensor for each, tensor in zip(described, saved, strict=False)]
        call, results = op.with_inputs(call, inputs), saved[len(inputs) :] or results  # type: ignore[assignment]
    found = autograd.gradients(op, call, results, grads, needed)
    return [grad for grad, each in zip(found, described, strict=True) if each]


_LIBRARY.define(
    "_backward(str call, SymInt[] sizes, Tensor?[] saved, Tensor?[] grads, bool[] needed) -> Tensor?[]"
)
_LIBRARY.impl("_backward", _backward, "CPU")
_LIBRARY.define("_from_text(Tensor[] inputs, str text) -> Tensor[]")
_LIBRARY.impl("_from_text", partial(tracing.call_from_text, OPERATORS), "CompositeExplicitAutograd")
torch.library.register_fake("redux::_from_text", partial(tracing.call_from_text, OPERATORS), lib=_LIBRARY)
