"""The internals of Dynamo, of tracing and of AOTInductor."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from .lookup import OpOverload, required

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


def forget_resolved_kernels(operator: OpOverload) -> None:
    """The dispatcher that tracing uses remembers which key has an operator's kernel."""
    getattr(operator, "_dispatch_cache", {}).clear()


def compile_lock() -> AbstractContextManager[Any]:
    """Held by the thread that torch.compile is working on."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return required(_OVERRIDE, "torch._dynamo.convert_frame:compile_lock")  # type: ignore[no-any-return]


def is_compiling_here() -> bool:
    return bool(getattr(compile_lock(), "_is_owned", bool)())


def compiler_records_this_call() -> bool:
    """Whether torch.compile is about to put the program's own call in a graph, not a decomposition's."""
    mode = required(_OVERRIDE, "torch.utils._python_dispatch:_get_current_dispatch_mode")()
    if getattr(mode, "decomp_layers", None) != 0 or torch.compiler.is_exporting():
        return False
    return is_compiling_here()


def compiling_a_package() -> bool:
    """Whether AOTInductor is tracing."""
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    return getattr(state, "aot_compilation", False) is True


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


@contextmanager
def _changed_setting(module: str, name: str, change: Callable[[Any], Any]) -> Iterator[None]:
    # In newer versions, assigning to a setting reaches only the current thread; its default reaches all.
    entry, config = required(_OVERRIDE, f"{module}:_config")[name], sys.modules[module]
    default, current = entry.default, getattr(config, name)
    entry.default = change(default)
    assigned = getattr(config, name) != change(current)
    if assigned:
        setattr(config, name, change(current))
    try:
        yield
    finally:
        entry.default = default
        if assigned:
            setattr(config, name, current)


def compiler_cache_tag(tag: str) -> AbstractContextManager[None]:
    """Keeps what is compiled meanwhile apart on disk."""
    return _changed_setting("torch.compiler.config", "cache_key_tag", lambda old: old + tag)


@contextmanager
def inductor_rounding_as_eager() -> Iterator[None]:
    """It then keeps each cast, contracts no multiply-add, and divides and treats denormals as eager code."""
    with ExitStack() as undo:
        for name in _AS_EAGER:
            if name in getattr(sys.modules.get(INDUCTOR_CONFIG), "_config", ()):
                undo.enter_context(_changed_setting(INDUCTOR_CONFIG, name, lambda _: True))
        yield
