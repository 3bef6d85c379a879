"""The internals of Dynamo, of tracing and of AOTInductor."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..swap import Swap
from .lookup import OpOverload, TorchLacksError, required, required_attribute

_OVERRIDE = "override_torch and invariant"
INDUCTOR_CONFIG = "torch._inductor.config"
_AS_EAGER = "emulate_precision_casts", "eager_numerics.division_rounding", "eager_numerics.disable_ftz"


def known(condition: bool | torch.SymBool) -> bool:
    """The condition, or False if it depends on data that a compiler cannot see."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that implements operators itself, other than the compiler's own."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    compilers_own = "fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor"
    return not any(isinstance(tensor, required(_OVERRIDE, f"torch._subclasses.{n}")) for n in compilers_own)


def resolved_kernels(operator: OpOverload) -> dict[Any, Any]:
    """Where the dispatcher that tracing uses remembers which key has an operator's kernel."""
    return required_attribute(_OVERRIDE, operator, "_dispatch_cache")  # type: ignore[no-any-return]


def compile_lock() -> AbstractContextManager[Any]:
    """Held by the thread that torch.compile is working on."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return required(_OVERRIDE, "torch._dynamo.convert_frame:compile_lock")  # type: ignore[no-any-return]


def is_compiling_here() -> bool:
    return "torch._dynamo" in sys.modules and bool(
        required_attribute(_OVERRIDE, compile_lock(), "_is_owned")()
    )


def free_compile_lock_after_fork() -> None:
    """In the child, where the thread that held it no longer exists."""
    if "torch._dynamo.convert_frame" in sys.modules and not is_compiling_here():
        required_attribute(_OVERRIDE, compile_lock(), "_at_fork_reinit")()


def compiler_records_this_call() -> bool:
    """Whether torch.compile is about to put the program's own call in a graph, not a decomposition's."""
    if not is_compiling_here() or torch.compiler.is_exporting():
        return False
    mode = required(_OVERRIDE, "torch.utils._python_dispatch:_get_current_dispatch_mode")()
    return isinstance(mode, tracing_mode()) and required_attribute(_OVERRIDE, mode, "decomp_layers") == 0


def tracing_mode() -> Any:
    """The type of the dispatch mode that records a graph."""
    return required(_OVERRIDE, "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode")


def before_tracing(operator: Any, listener: Callable[[], None]) -> None:
    """`listener` hears whenever a higher-order operator, such as `flex_attention`, is put in a graph."""
    rules = required_attribute(_OVERRIDE, operator, "python_key_table")
    record = rules[tracing_mode()]

    def tell_and_record(*args: Any, **kwargs: Any) -> Any:
        listener()
        return record(*args, **kwargs)

    rules[tracing_mode()] = tell_and_record
    resolved_kernels(operator).clear()


def is_freshly_compiled(function: Any) -> bool:
    """Of an AOTCompiledFunction that is being set up: whether it was compiled just now, and not loaded."""
    artifacts = required_attribute(_OVERRIDE, function, "_artifacts")
    return required_attribute(_OVERRIDE, artifacts, "guard_manager") is not None


def compiling_a_package() -> bool:
    """Whether AOTInductor is tracing."""
    if "torch._inductor.virtualized" not in sys.modules:
        return False
    state = required("AOTInductor", "torch._inductor.virtualized:V")
    return required_attribute("AOTInductor", state, "aot_compilation") is True


def guard_compiled_code(state: Callable[[], object], reason: str) -> None:
    """From now on, what Dynamo compiles or has compiled runs only while `state()` is as it was then.

    Dropping compiled code instead would free it under a thread that is about to run it.
    """
    checker = required(_OVERRIDE, "torch._dynamo.guards:CheckFunctionManager")
    frames = required(_OVERRIDE, "torch._dynamo.convert_frame:input_codes")
    entries_of = required(_OVERRIDE, "torch._dynamo.eval_frame:_debug_get_cache_entry_list")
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


def _setting(module: str, name: str, change: Callable[[Any], Any]) -> Swap:
    # In newer versions, assigning to a setting reaches only the current thread; its default reaches all.
    entries, config = required(_OVERRIDE, f"{module}:_config"), sys.modules[module]
    if name not in entries:
        raise TorchLacksError(_OVERRIDE, f"{module}.{name}")

    def write(values: tuple[Any, Any]) -> None:
        entries[name].default = values[0]
        if getattr(config, name) != values[1]:
            setattr(config, name, values[1])

    return Swap(
        lambda: (entries[name].default, getattr(config, name)), write, lambda old: (*map(change, old),)
    )


def compiler_cache_tag(tag: Callable[[], str]) -> Swap:
    """While it is held, what is compiled is kept apart on disk."""
    return _setting("torch.compiler.config", "cache_key_tag", lambda old: old + tag())


def tracing_every_graph() -> Swap:
    """While it is held, the compiler takes no graph from the disk without tracing it first."""
    return _setting("torch._functorch.config", "enable_autograd_cache", lambda _: False)


def inductor_rounding_as_eager() -> list[Swap]:
    """It then keeps each cast, contracts no multiply-add, and divides and treats denormals as eager code."""
    return [_setting(INDUCTOR_CONFIG, name, lambda _: True) for name in _AS_EAGER]
