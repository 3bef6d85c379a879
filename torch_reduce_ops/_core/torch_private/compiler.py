"""The internals of torch.compile: Dynamo, tracing, Inductor's settings and AOTInductor.

Most of this serves the switch (`invariant` and `override_torch`), which must also hold in compiled code. The
functions that only ask a question do not import the compiler, which takes seconds.

A *swap* (`Swap`) is a change to one of torch's settings, which `set_active` makes and undoes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..swap import Swap
from .lookup import OpOverload, TorchLacksError, required, required_attribute

_SWITCH = "override_torch and invariant"  # The feature that an error names if torch lacks something.
INDUCTOR_CONFIG = "torch._inductor.config"


def known(condition: bool | torch.SymBool) -> bool:
    """Returns a condition on sizes, or False if it depends on data that a compiler cannot see.

    While a compiler traces, the compiled code is guarded on the answer.
    """
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's subclass implements operators itself, and is not one of the compiler's."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    fake = required(_SWITCH, "torch._subclasses.fake_tensor:FakeTensor")
    functional = required(_SWITCH, "torch._subclasses.functional_tensor:FunctionalTensor")
    return not isinstance(tensor, (fake, functional))


def has_values(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor's elements can be read. Those of a meta tensor or a compiler's cannot."""
    is_fake = required("FlopCounterMode", "torch._subclasses.fake_tensor:is_fake")
    return not (tensor.is_meta or is_fake(tensor))


def resolved_kernels(operator: OpOverload) -> dict[Any, Any]:
    """Returns the cache in which the Python dispatcher, which tracing uses, keeps an operator's kernels."""
    return required_attribute(_SWITCH, operator, "_dispatch_cache")  # type: ignore[no-any-return]


def compile_lock() -> AbstractContextManager[Any]:
    """Returns the lock that a thread holds while torch.compile works on it."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return required(_SWITCH, "torch._dynamo.convert_frame:compile_lock")  # type: ignore[no-any-return]


def is_compiling_here() -> bool:
    """Returns whether torch.compile is at work on this thread.

    `torch.compiler.is_compiling` would not do, since it is true on all threads.
    """
    return "torch._dynamo" in sys.modules and bool(required_attribute(_SWITCH, compile_lock(), "_is_owned")())


def free_compile_lock_after_fork() -> None:
    """Frees the compile lock in a forked child, where the thread that held it does not exist."""
    if "torch._dynamo.convert_frame" in sys.modules and not is_compiling_here():
        required_attribute(_SWITCH, compile_lock(), "_at_fork_reinit")()


def compiler_records_this_call() -> bool:
    """Returns whether torch.compile is about to record the current operator call in its graph.

    It is false for the calls that one of the compiler's own decompositions makes.
    """
    if not is_compiling_here() or torch.compiler.is_exporting():
        return False
    mode = required(_SWITCH, "torch.utils._python_dispatch:_get_current_dispatch_mode")()
    return isinstance(mode, _tracing_mode()) and required_attribute(_SWITCH, mode, "decomp_layers") == 0


def _tracing_mode() -> Any:
    """Returns the type of the dispatch mode that records a graph."""
    return required(_SWITCH, "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode")


def before_tracing(operator: Any, listener: Callable[[], None]) -> None:
    """Calls `listener` whenever a higher-order operator, such as `flex_attention`, is put in a graph."""
    kernels = required_attribute(_SWITCH, operator, "python_key_table")
    record = kernels[_tracing_mode()]

    def notify_and_record(*args: Any, **kwargs: Any) -> Any:
        listener()
        return record(*args, **kwargs)

    kernels[_tracing_mode()] = notify_and_record
    resolved_kernels(operator).clear()


def is_freshly_compiled(function: Any) -> bool:
    """Returns whether an AOTCompiledFunction that is being set up was compiled here, and not loaded."""
    artifacts = required_attribute(_SWITCH, function, "_artifacts")
    return required_attribute(_SWITCH, artifacts, "guard_manager") is not None


def is_aot_compiling() -> bool:
    """Returns whether AOTInductor, which compiles a model to a package, is tracing."""
    if "torch._inductor.virtualized" not in sys.modules:
        return False
    state = required("AOTInductor", "torch._inductor.virtualized:V")
    return required_attribute("AOTInductor", state, "aot_compilation") is True


def guard_compiled_code(state: Callable[[], object], reason: str) -> None:
    """Makes Dynamo run compiled code only while `state()` is what it was when that code was compiled.

    Code that was compiled before this call is guarded on the present state. It is not discarded instead,
    since that could free it while another thread is about to run it. `reason` shows in Dynamo's logs.
    """
    guard_builder = required(_SWITCH, "torch._dynamo.guards:CheckFunctionManager")
    compiled_codes = required(_SWITCH, "torch._dynamo.convert_frame:input_codes")
    cache_entries_of = required(_SWITCH, "torch._dynamo.eval_frame:_debug_get_cache_entry_list")
    original_init = guard_builder.__init__

    def add_guard(guards: Any) -> None:
        expected = state()
        for root in filter(None, (guards.root, guards.diff_guard_root)):
            root.add_lambda_guard(lambda _: state() == expected, [f"False  # {reason}"], None)

    def init_and_guard(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        add_guard(self.guard_manager)

    guard_builder.__init__ = init_and_guard
    for code in filter(None, (reference() for reference in compiled_codes.seen)):
        for entry in cache_entries_of(code):
            add_guard(entry.guard_manager)


def _changed_setting(module: str, name: str, change: Callable[[Any], Any]) -> Swap:
    """Returns a swap that applies `change` to a setting of one of torch's config modules, on all threads.

    In newer versions, assigning to a setting reaches only the current thread, while its default reaches all.
    So both are changed.
    """
    entries, config = required(_SWITCH, f"{module}:_config"), sys.modules[module]
    if name not in entries:
        raise TorchLacksError(_SWITCH, f"{module}.{name}")

    def read() -> tuple[Any, Any]:
        return entries[name].default, getattr(config, name)

    def write(default_and_value: tuple[Any, Any]) -> None:
        entries[name].default, value = default_and_value
        if getattr(config, name) != value:
            setattr(config, name, value)

    return Swap(read, write, lambda default_and_value: tuple(map(change, default_and_value)))


def compiler_cache_tag(tag: Callable[[], str]) -> Swap:
    """Returns a swap that adds `tag()` to the keys of the compiler's disk caches."""
    return _changed_setting("torch.compiler.config", "cache_key_tag", lambda old: old + tag())


def tracing_every_graph() -> Swap:
    """Returns a swap under which the compiler takes no graph from the disk without tracing it first."""
    return _changed_setting("torch._functorch.config", "enable_autograd_cache", lambda _: False)


def inductor_rounding_as_eager() -> list[Swap]:
    """Returns the swaps under which Inductor rounds as eager code does.

    It then keeps each cast, contracts no multiply-add, divides exactly and does not flush denormals.
    """
    names = "emulate_precision_casts", "eager_numerics.division_rounding", "eager_numerics.disable_ftz"
    return [_changed_setting(INDUCTOR_CONFIG, name, lambda _: True) for name in names]
