"""The private parts of torch's dispatcher with which `invariant` and `audit` find and inspect operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..swap import Swap, wrapped_attribute
from .eager import schema_of
from .lookup import KeySet, OpOverload, required

_FEATURE = "invariant and audit"


def find_operator(name: str) -> OpOverload | None:
    """Returns the overload with a name such as "aten::sum.out", or None if there is none."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def aten_operator(name: str) -> OpOverload | None:
    return find_operator(f"aten::{name}")


def base_name(operator: OpOverload) -> str:
    """Returns an operator's name without its overload: "aten::sum" for `aten.sum.out`."""
    return str(operator.name()).partition(".")[0]


def all_operators(is_wanted_namespace: Callable[[str], bool]) -> list[OpOverload]:
    """Returns every registered operator in the wanted namespaces, except those of this package."""
    names = required(_FEATURE, "torch._C:_dispatch_get_all_op_names")()
    wanted = [
        name
        for name in names
        if is_wanted_namespace(name.partition("::")[0]) and not name.startswith("redux")
    ]
    return list(filter(None, map(find_operator, wanted)))


def _has_kernel_for(operator: OpOverload, key: str) -> bool:
    return bool(required(_FEATURE, "torch._C:_dispatch_has_kernel_for_dispatch_key")(operator.name(), key))


def is_composite(operator: OpOverload) -> bool:
    """Whether an operator only calls other operators, on the CPU and on CUDA."""
    has_device_kernel = _has_kernel_for(operator, "CPU") or _has_kernel_for(operator, "CUDA")
    return _has_kernel_for(operator, "CompositeImplicitAutograd") and not has_device_kernel


def has_own_kernels(operator: OpOverload) -> bool:
    """Whether an operator has kernels of its own that read tensors: it is neither composite nor a factory."""
    if not required(_FEATURE, "torch._C:_dispatch_has_kernel")(operator.name()):
        return False
    parameters = schema_of(operator).arguments
    takes_tensors = any("Tensor" in str(parameter.type) for parameter in parameters)
    is_factory = any(parameter.name == "pin_memory" for parameter in parameters)
    return takes_tensors and not is_factory and not is_composite(operator)


def vmap_decomposition_keys(operator: OpOverload) -> list[str]:
    """Returns the dispatch keys at which vmap would take an operator apart. It does so to composite ones."""
    if not is_composite(operator):
        return []
    has_mode_kernel = _has_kernel_for(operator, "FuncTorchVmapMode")
    return ["FuncTorchBatched", "FuncTorchVmapMode"] if has_mode_kernel else ["FuncTorchBatched"]


def tensor_parameters(operator: OpOverload) -> list[int]:
    """Returns the positions of the parameters that must be tensors."""
    parameters = schema_of(operator).arguments
    return [position for position, parameter in enumerate(parameters) if str(parameter.type) == "Tensor"]


def out_names(operator: OpOverload) -> list[str]:
    """Returns the names of an `out=` overload's outputs, and nothing for any other overload."""
    return [parameter.name for parameter in schema_of(operator).arguments if parameter.is_out]


def _inputs_of(operator: OpOverload) -> list[tuple[str, str]]:
    parameters = schema_of(operator).arguments
    return [(parameter.name, str(parameter.type)) for parameter in parameters if not parameter.is_out]


@cache
def writing_forms(operator: OpOverload) -> list[OpOverload]:
    """Returns an aten operator's in-place and `out=` overloads, such as `add_.Tensor` and `add.out`.

    Only the overloads that take the same inputs, and have kernels of their own, are included.
    """
    name = base_name(operator).removeprefix("aten::")
    packets = filter(None, (getattr(torch.ops.aten, name, None), getattr(torch.ops.aten, f"{name}_", None)))
    forms = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    writing = [form for form in forms if form is not operator and schema_of(form).is_mutable]
    return [form for form in writing if _inputs_of(form) == _inputs_of(operator) and has_own_kernels(form)]


def cpu_out_form(operator: OpOverload) -> OpOverload | None:
    """Returns an aten operator's `out=` overload, if that has a CPU kernel."""
    return next(
        (form for form in writing_forms(operator) if out_names(form) and _has_kernel_for(form, "CPU")), None
    )


def define_like(library: torch.library.Library, operator: OpOverload) -> str:
    """Defines an operator with the same name and schema in a library's namespace. Returns its name there."""
    library.define(str(schema_of(operator)).partition("::")[2])
    return str(operator.name()).partition("::")[2]


def destroy_library(library: torch.library.Library) -> None:
    """Removes all that a library has defined and registered."""
    library._destroy()


def below_backend_select(operator: OpOverload) -> Callable[..., Any]:
    """Returns a function that takes a key set and the operator's arguments, and calls the device's kernel."""
    lower_keys = required(_FEATURE, "torch._C:_dispatch_keyset_full_after")(torch.DispatchKey.BackendSelect)

    def redispatch(keyset: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        return operator.redispatch(keyset & lower_keys, *args, **kwargs)

    return redispatch


def on_new_operators(listener: Callable[[list[OpOverload]], None]) -> Swap:
    """Returns a patch of torch that shows `listener` other packages' operators before Python calls them.

    The patch hooks the lookup in `torch.ops`, which comes before an operator's first call, and which torch
    then caches.
    """

    def wrap(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def look_up_and_tell(namespace: Any, name: str) -> Any:
            packet = look_up(namespace, name)
            if namespace.name != "aten" and not namespace.name.startswith("redux"):
                listener([getattr(packet, overload) for overload in packet.overloads()])
            return packet

        return look_up_and_tell

    return wrapped_attribute(required(_FEATURE, "torch._ops:_OpNamespace"), "__getattr__", wrap)
