"""Defines an operator in `torch.ops.redux`, and registers all of its dispatcher kernels.

Each kernel is derived from an `Operator` (rules.py), the object that holds the operator's schema, checks,
derivatives and `vmap` rule. `op.bind` turns torch's arguments into a *call*, which is a named tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import check_layout
from .._core.operand import Operand, check_out
from .._core.torch_private.eager import FunctionalTensorMode, JaggedTensor, without_key
from . import autograd, call_text, cpp_runtime, tracing
from .rules import OPERATORS, Operator, as_returned
from .run import allocate, run

_LIBRARY = torch.library.Library("redux", "DEF")
_OTHER_LAYOUTS = [
    "MkldnnCPU",
    *(
        layout + device
        for layout in ("Sparse", "SparseCsr", "NestedTensor")
        for device in ("CPU", "CUDA", "Meta")
    ),
]
_listeners: list[Callable[[Operator[Any]], None]] = []
_trace_listeners: list[Callable[[], None]] = []


def for_each_operator(listener: Callable[[Operator[Any]], None]) -> None:
    """Calls `listener` with each operator that is registered already, and with each later one."""
    for op in OPERATORS.values():
        listener(op)
    _listeners.append(listener)


def before_each_trace(listener: Callable[[], None]) -> None:
    """Calls `listener` whenever an operator meets fake tensors, which is the first thing a compiler does."""
    _trace_listeners.append(listener)


def _fake(op: Operator[Any], *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """The fake kernel. It checks the call, and returns tensors with the results' layouts and no data."""
    for listener in _trace_listeners:
        listener()
    results = op.results(op.map_tensors(op.bind(*args, **kwargs), Operand.of))
    if out is not None:
        return check_out(op.name, Operand.of(out), results[0])
    return as_returned([allocate(result) for result in results])


def _refuse_layout(op: Operator[Any], *args: Any, **kwargs: Any) -> None:
    """The kernel for sparse, nested and oneDNN tensors, which raises an error that says what is wrong."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            check_layout(op.name, argument)


def _resolve_negation(op: Operator[Any], *args: Any, out: Tensor, **kwargs: Any) -> None:
    """The `.out` kernel for lazily negated tensors (`is_neg`), which makes the call on resolved copies.

    torch's own fallback for such tensors fails on an operator that returns nothing.
    """
    written = op(op.map_tensors(op.bind(*args, **kwargs), Tensor.resolve_neg), out.resolve_neg())
    if written is not out:
        out.copy_(written)


def _batch(
    op: Operator[Any], info: Any, in_dims: Sequence[Any], *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """The vmap rule. It moves each batch dim to the front, which is where `Operator.vmap` expects it."""
    call = op.bind(*args, **kwargs)
    batch_dims = dict(zip(op.argument_names, in_dims, strict=False))
    batched = {
        name: tensor.movedim(batch_dims[name], 0)
        for name, tensor in op.tensors(call).items()
        if batch_dims.get(name) is not None
    }
    results = op.vmap(call._replace(**batched), batched.keys(), info.batch_size)
    return results, as_returned([0] * len(op.result_names))


def _autocast(op: Operator[Any], key: str, *args: Any, **kwargs: Any) -> Any:
    """The autocast kernel. It makes the call that `op.autocast` returns, with this autocast key excluded."""
    with without_key(getattr(torch.DispatchKey, key), "autocast"):
        return op(op.autocast(op.bind(*args, **kwargs)))


def _define(
    op: Operator[Any], overload: str, schema: str, autograd_kernel: Callable[[Operator[Any]], Any]
) -> None:
    """Defines one overload, with the kernels that every overload has."""
    _LIBRARY.define(overload + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(overload, partial(run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"redux::{overload}", partial(_fake, op), lib=_LIBRARY)
    refuse = partial(_refuse_layout, op)
    for key in _OTHER_LAYOUTS:
        _LIBRARY.impl(overload, refuse, key)
    if JaggedTensor is not None:
        torch.library.register_torch_dispatch(
            f"redux::{overload}",
            JaggedTensor,
            lambda cls, func, types, args, kwargs: refuse(*args, **kwargs),
            lib=_LIBRARY,
        )
    if op.differentiable:
        _LIBRARY.impl(overload, autograd_kernel(op), "Autograd", with_keyset=True)
    else:
        _LIBRARY.impl(overload, torch.library.fallthrough_kernel, "Autograd")


def _define_out(op: Operator[Any]) -> None:
    """Defines the `.out` overload, and the form of it that torch.compile can trace."""
    name, out = f"{op.name}.out", "Tensor(a!) out"
    keyword_marker = "" if "*," in op.parameters else "*, "
    _define(op, name, f"({op.parameters}, {keyword_marker}{out}) -> ()", autograd.out_kernel)
    _LIBRARY.impl(name, partial(_resolve_negation, op), "Negative")
    # This is not a Functionalize kernel, because torch would then refuse to load the stored programs that
    # hold `.out` in its functionalized form.
    if FunctionalTensorMode is not None:
        torch.library.register_torch_dispatch(
            f"redux::{name}", FunctionalTensorMode, partial(tracing.write_a_copy, op), lib=_LIBRARY
        )

    # Dynamo refuses a strided `out=`. This operator takes it by position, and decomposes to `.out`.
    def into(out: Tensor, *args: Any, **kwargs: Any) -> None:
        op.overloads.out(*args, **kwargs, out=out)

    _LIBRARY.define(f"_{op.name}_into({out}, {op.parameters}) -> ()")
    _LIBRARY.impl(f"_{op.name}_into", into, "CompositeImplicitAutograd")


def register(op: Operator[Any]) -> None:
    """Defines `torch.ops.redux.<op.name>`, with its kernels for devices, autograd, tracing and transforms."""
    if op.takes_out and len(op.result_names) > 1:
        raise ValueError(f"{op.name}: only an operator with one result can take out=")
    keyword_only = filter(None, op.parameters.partition("*,")[2].split(","))
    if any("Tensor" in parameter or "=" not in parameter for parameter in keyword_only):
        raise ValueError(f"{op.name}: a keyword-only parameter needs a default, and cannot be a tensor")
    returns = ", ".join("Tensor" for _ in op.result_names)
    _define(op, op.name, f"({op.parameters}) -> ({returns})", autograd.kernel)
    if op.takes_out:
        _define_out(op)
    if op.result_names:
        _LIBRARY.impl(op.name, tracing.with_storable_arguments(op), "Functionalize", with_keyset=True)
        torch.library.register_vmap(op.overloads.default, partial(_batch, op), lib=_LIBRARY)
    for key in (f"Autocast{device.upper()}" for device in op.autocast_devices):
        _LIBRARY.impl(op.name, partial(_autocast, op, key), key)
    cpp_runtime.register(op)
    OPERATORS[op.name] = op
    for listener in _listeners:
        listener(op)


def register_composite(overload: str, schema: str, kernel: Callable[..., Any]) -> None:
    """Defines an operator whose kernel only calls others, from which it gets its derivatives and the rest."""
    _LIBRARY.define(overload + schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _LIBRARY.impl(overload, kernel, key)


def _backward(
    text: str,
    sizes: Sequence[int],
    saved: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The kernel of `redux::_backward`, through which csrc/runtime/backward.cpp calls `Operator.backward`.

    `text` and `sizes` describe the forward call (call_text.py). `needed` has a flag per input tensor that the
    call had. `saved` is empty, or has a tensor or None per input, followed by any saved results. Returns a
    gradient or None per input.
    """
    name, *values = call_text.read(text, sizes=sizes)
    op = OPERATORS[name]
    call, results = op.bind(*values[: len(op.argument_names)]), values[len(op.argument_names) :]
    inputs = list(op.tensors(call))
    saved_inputs = zip(inputs, saved, strict=False)
    call = call._replace(**{name: tensor for name, tensor in saved_inputs if tensor is not None})
    if op.saves_results:
        results = list(saved[len(inputs) :])
    by_name = autograd.gradients(op, call, results, grads, list(compress(inputs, needed)))
    return [by_name.get(name) for name in inputs]


_LIBRARY.define(
    "_backward(str call, SymInt[] sizes, Tensor?[] saved, Tensor?[] grads, bool[] needed) -> Tensor?[]"
)
_LIBRARY.impl("_backward", _backward, "CPU")
_LIBRARY.define("_from_text(Tensor[] inputs, str text) -> Tensor[]")
_LIBRARY.impl("_from_text", tracing.call_from_text, "CompositeExplicitAutograd")
torch.library.register_fake("redux::_from_text", tracing.call_from_text, lib=_LIBRARY)
