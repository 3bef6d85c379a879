"""Finding torch's operators, and reading their schemas."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..swap import Swap, wrapped_attribute
from .eager import schema_of
from .lookup import OpOverload, required

_INVARIANT = "invariant and audit"


def _find(name: str) -> OpOverload | None:
    """Such as "aten::sum.out"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def aten_operator(name: str) -> OpOverload | None:
    return _find(f"aten::{name}")


def all_operators(in_namespace: Callable[[str], bool]) -> list[Any]:
    """Every registered operator in those namespaces, except those of this package."""
    names = required(_INVARIANT, "torch._C:_dispatch_get_all_op_names")()
    wanted = [
        each for each in names if in_namespace(each.partition("::")[0]) and not each.startswith("redux")
    ]
    return [*filter(None, map(_find, wanted))]


def _has_kernel(operator: OpOverload, key: str) -> bool:
    return bool(required(_INVARIANT, "torch._C:_dispatch_has_kernel_for_dispatch_key")(operator.name(), key))


def has_cpu_kernel(operator: OpOverload) -> bool:
    return _has_kernel(operator, "CPU")


def is_composite(operator: OpOverload) -> bool:
    """Whether it only calls other operators, whatever its device."""
    has_own = any(_has_kernel(operator, key) for key in ("CPU", "CUDA"))
    return _has_kernel(operator, "CompositeImplicitAutograd") and not has_own


def vmap_decomposition_keys(operator: OpOverload) -> list[str]:
    """Where vmap would take a composite operator apart."""
    keys = ["FuncTorchBatched", *["FuncTorchVmapMode"] * _has_kernel(operator, "FuncTorchVmapMode")]
    return keys if is_composite(operator) else []


@cache
def tensor_parameters(operator: OpOverload) -> list[int]:
    return [at for at, each in enumerate(schema_of(operator).arguments) if str(each.type) == "Tensor"]


def reaches_a_device(operator: OpOverload) -> bool:
    """Whether it has kernels of its own that read tensors. A factory chooses its device itself."""
    if not required(_INVARIANT, "torch._C:_dispatch_has_kernel")(operator.name()):
        return False
    arguments = schema_of(operator).arguments
    is_factory = any(each.name == "pin_memory" for each in arguments)
    return any("Tensor" in str(each.type) for each in arguments) and not (
        is_factory or is_composite(operator)
    )


@cache
def out_names(operator: OpOverload) -> list[str]:
    return [each.name for each in schema_of(operator).arguments if each.is_out]


def writing_forms(operator: OpOverload) -> list[OpOverload]:
    """The in-place and `out=` overloads with the same parameters."""

    def parameters(each: OpOverload) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type))
            for argument in schema_of(each).arguments
            if not argument.is_out
        ]

    name = operator.name().partition("::")[2].partition(".")[0]
    packets = filter(None, (getattr(torch.ops.aten, each, None) for each in (name, f"{name}_")))
    forms = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [
        each
        for each in forms
        if each is not operator
        and schema_of(each).is_mutable
        and parameters(each) == parameters(operator)
        and reaches_a_device(each)
    ]


def hearing_of_new_operators(listener: Callable[[list[Any]], None]) -> Swap:
    """While it is held, `listener` hears of other packages' operators before Python first calls them.

    Python must find an operator through `torch.ops` before it can call it, and does so only once.
    """

    def telling(find: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def find_and_tell(namespace: Any, name: str) -> Any:
            packet = find(namespace, name)
            if namespace.name != "aten" and not namespace.name.startswith("redux"):
                listener([getattr(packet, each) for each in packet.overloads()])
            return packet

        return find_and_tell

    return wrapped_attribute(required(_INVARIANT, "torch._ops:_OpNamespace"), "__getattr__", telling)
