"""Every private name of torch that the package relies on.

A later torch may lack any of them. So each is looked up for the feature that needs it.
A plain call needs none.
"""

from __future__ import annotations

import ctypes
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import DispatchKey
from torch.autograd import forward_ad

from ._geometry import contiguous_strides

if TYPE_CHECKING:
    Operator = torch._ops.OpOverload
else:
    Operator = Any
KeySet = torch.DispatchKeySet

_DERIVATIVES = "derivatives"
_OVERRIDE = "override_torch"
_DTENSOR = "DTensor support"


class TorchLacksError(RuntimeError):
    def __init__(self, feature: str, name: str) -> None:
        super().__init__(
            f"torch_reduce_ops needs {name} for {feature}, and torch {torch.__version__} lacks it. "
            "The rest of the package works; torch 2.11 to 2.16 have everything."
        )


def _optional(name: str, otherwise: Any = None) -> Any:
    """`name` is "module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


@cache
def _required(feature: str, name: str) -> Any:
    found = _optional(name)
    if found is None:
        raise TorchLacksError(feature, name.replace(":", "."))
    return found


# These four are only quicker than the public functions.
current_cuda_device: Callable[[], int] = _optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream: Callable[[int], int] = _optional(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_cpu, empty_on_cuda = (
    _optional(
        f"torch._C:_dynamo.guards._empty_strided_{device}",
        lambda shape, strides, dtype, on=device: torch.empty_strided(shape, strides, dtype=dtype, device=on),
    )
    for device in ("cpu", "cuda")
)

JaggedTensor = _optional("torch.nested._internal.nested_tensor:NestedTensor")

_has_in_thread = _optional("torch._C:_is_key_in_tls", lambda key: False)


def get_thread_state(key: str) -> Any:
    """Unlike Python's thread-local state, torch's follows a backward onto the device's thread."""
    return torch._C._get_obj_in_tls(key) if _has_in_thread(key) else None


@cache
def _stash() -> Callable[[str, Any], None]:
    stash, _, _ = (
        _required("use_backend", f"torch._C:{name}")
        for name in ("_stash_obj_in_tls", "_get_obj_in_tls", "_is_key_in_tls")
    )

    def with_a_reference(key: str, value: Any) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        stash(key, value)

    # torch 2.11 takes no reference to the value, and still releases one later.
    probe = object()
    before = sys.getrefcount(probe)
    with_a_reference("torch_reduce_ops.probe", probe)
    return with_a_reference if sys.getrefcount(probe) == before + 1 else stash


def set_thread_state(key: str, value: Any) -> None:
    _stash()(key, value)


def known(condition: bool | torch.SymBool) -> bool:
    """The condition, or False if it depends on data that a compiler cannot see."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


_transforms_are_active = _optional("torch._C:_are_functorch_transforms_active", lambda: True)


def forward_mode_may_be_on() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0 or _transforms_are_active()


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor, level=0).tangent is not None


def primal_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else forward_ad.unpack_dual(tensor, level=0).primal


_only_a_device_left: dict[int, bool] = {}


def only_a_device_is_left(keyset: KeySet) -> bool:
    """Whether nothing (a mode, a subclass, a lazy flag) stands between autograd and the real kernel."""
    bits = keyset.raw_repr()  # type: ignore[attr-defined]
    if bits not in _only_a_device_left:
        below = keyset.remove(DispatchKey.AutogradFunctionality).remove(DispatchKey.ADInplaceOrView)
        _only_a_device_left[bits] = below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)
    return _only_a_device_left[bits]


def call_below_autograd(op: Operator, keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
    feature = "derivatives, tracing and tensor subclasses"
    with _required(feature, "torch._C:_AutoDispatchBelowAutograd")():
        return op.redispatch(keyset & _required(feature, "torch._C:_after_autograd_keyset"), *args, **kwargs)


class SingleLevelFunction(_optional("torch.autograd.function:_SingleLevelFunction", object)):  # type: ignore[misc]
    """An autograd.Function for an Autograd kernel, which sees one level of torch.func at a time."""

    @classmethod
    def apply_at_one_level(cls, *args: Any) -> Any:
        _required(_DERIVATIVES, "torch.autograd.function:_SingleLevelFunction")
        if not _transforms_are_active():
            return cls.apply(*args)
        with _required(_DERIVATIVES, "torch._functorch.utils:enable_single_level_autograd_function")():
            return cls.apply(*args)

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)


def forward_mode_is_enabled() -> bool:
    return bool(_required(_DERIVATIVES, "torch._C:_is_fwd_grad_enabled")())


def forward_mode(enabled: bool) -> Any:
    """A Function's methods run with it off, but an outer torch.func transform needs it."""
    return _required(_DERIVATIVES, "torch.autograd.forward_ad:_set_fwd_grad_enabled")(enabled)


def function_may_return_a_view(tensor: torch.Tensor) -> bool:
    """An autograd.Function may not under `functionalize`, or if `vectorize=True` has batched its tangent."""
    functorch = _required(_DERIVATIVES, "torch._C:_functorch")
    if transforms := functorch.get_interpreter_stack():
        return all(each.key() != functorch.TransformType.Functionalize for each in transforms)
    tangent = forward_ad.unpack_dual(tensor).tangent
    return tangent is None or not functorch.is_legacy_batchedtensor(tangent)


def without_key(key: DispatchKey, feature: str) -> Any:
    return _required(feature, "torch._C:_ExcludeDispatchKeyGuard")(KeySet(key))


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that implements operators itself, other than the compiler's own."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    compilers_own = "fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor"
    return not any(isinstance(tensor, _required(_OVERRIDE, f"torch._subclasses.{n}")) for n in compilers_own)


def define_twin(library: torch.library.Library, operator: Operator) -> str:
    """Defines an operator with the same schema in another namespace, and returns its name there."""
    library.define(str(operator._schema).partition("::")[2])
    return str(operator.name()).partition("::")[2]


def forget_resolved_kernels(operators: Iterable[Operator]) -> None:
    """The dispatcher that tracing uses remembers which key has an operator's kernel."""
    for operator in operators:
        getattr(operator, "_dispatch_cache", {}).clear()


def compile_lock() -> AbstractContextManager[Any]:
    """Held by the thread that torch.compile is working on."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return _required(_OVERRIDE, "torch._dynamo.convert_frame:compile_lock")  # type: ignore[no-any-return]


def compiler_records_this_call() -> bool:
    """Whether torch.compile is about to put the program's own call in a graph, not a decomposition's."""
    mode = _required(_OVERRIDE, "torch.utils._python_dispatch:_get_current_dispatch_mode")()
    if getattr(mode, "decomp_layers", None) != 0 or torch.compiler.is_exporting():
        return False
    return bool(getattr(compile_lock(), "_is_owned", bool)())


def compiling_a_package() -> bool:
    """Whether AOTInductor is tracing."""
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    return getattr(state, "aot_compilation", False) is True


def guard_compiled_code(state: Callable[[], object], reason: str) -> None:
    """From now on, what Dynamo compiles or has compiled runs only while `state()` is as it was then.

    Dropping compiled code instead would free it under a thread that is about to run it.
    """
    checker = _required(_OVERRIDE, "torch._dynamo.guards:CheckFunctionManager")
    frames = _required(_OVERRIDE, "torch._dynamo.convert_frame:input_codes")
    entries_of = _required(_OVERRIDE, "torch._dynamo.eval_frame:_debug_get_cache_entry_list")
    build = checker.__init__

    def add_guard(guards: Any) -> None:
        then = state()
        for root in filter(None, (guards.root, guards.diff_guard_root)):
            root.add_lambda_guard(lambda _: state() == then, [f"False  # {reason}"], None)

    def build_and_guard(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        add_guard(self.guard_manager)

    checker.__init__ = build_and_guard
    for code in filter(None, (reference() for reference in frames.seen)):
        for entry in entries_of(code):
            add_guard(entry.guard_manager)


@contextmanager
def compiler_cache_tag(tag: str) -> Iterator[None]:
    """Keeps what is compiled meanwhile apart on disk."""
    # In newer versions, assigning to a setting reaches only the current thread; its default reaches all.
    entry = _required(_OVERRIDE, "torch.compiler.config:_config")["cache_key_tag"]
    config: Any = torch.compiler.config
    default, current = entry.default, config.cache_key_tag
    entry.default += tag
    assigned = config.cache_key_tag == current
    if assigned:
        config.cache_key_tag = current + tag
    try:
        yield
    finally:
        entry.default = default
        if assigned:
            config.cache_key_tag = current


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return _required(_DTENSOR, "torch._C:_distributed_c10d._resolve_process_group")(name)  # type: ignore[no-any-return]


def handle_dtensors(operators: Iterable[Operator], handler: Callable[..., Any]) -> None:
    """`register_sharding` would not do: its cache ignores `dim`, and it cannot exchange partial results."""
    handlers = _required(_DTENSOR, "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers")
    handlers.update(dict.fromkeys(operators, handler))


def _dtensor_name(name: str) -> Any:
    return _required(_DTENSOR, f"torch.distributed.tensor.{name}")


def local_tensor(tensor: Any, placements: Sequence[Any]) -> torch.Tensor:
    """This rank's part of a DTensor once it has these placements, below autograd."""
    local: torch.Tensor = tensor._local_tensor
    if tuple(placements) != tuple(tensor.placements):
        spec = tensor._spec
        wanted = _dtensor_name("_dtensor_spec:DTensorSpec")(spec.mesh, tuple(placements), spec.tensor_meta)
        local = _dtensor_name("_redistribute:redistribute_local_tensor")(local, spec, wanted)
    return local


def dtensor_of(
    local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> torch.Tensor:
    """A contiguous DTensor, made below autograd."""
    from torch.distributed.tensor import DTensor

    meta = _dtensor_name("_dtensor_spec:TensorMeta")(
        torch.Size(shape), contiguous_strides(shape), local.dtype
    )
    spec = _dtensor_name("_dtensor_spec:DTensorSpec")(mesh, tuple(placements), meta)
    return DTensor(local, spec, requires_grad=False)  # type: ignore[call-arg, arg-type]
