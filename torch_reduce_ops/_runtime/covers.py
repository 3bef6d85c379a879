"""The registry of covers.

A *cover* stands in for one of torch's operators and makes its bits reproducible, usually by computing it from
ours. Each folder of `_operators/` registers its covers when its `covers` module is imported. That changes
nothing in torch. `_integrations/switch/` puts them in torch's dispatcher: all of them under `invariant`, and
those that are marked `in_override` under `override_torch`.

To cover an operator, write a function with its parameters. That also covers its in-place and `out=` forms:

    @covers("vdot")
    def _vdot(left, right):
        return torch.ops.redux._dot.default(left, right)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from .._core.torch_private.compiler import compiler_records_this_call, is_compiling_here
from .._core.torch_private.dtensor import is_dtensor
from .._core.torch_private.lookup import OpOverload
from .cover_utils import has_floats, is_supported, tensors_in

Function = Callable[..., Any]
FunctionT = TypeVar("FunctionT", bound=Function)

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Condition = Callable[[Args, Kwargs], bool]
"""A test of a call's positional and keyword arguments."""

AUTOGRAD_KEYS = "AutogradCPU", "AutogradCUDA"

BACKEND_SELECT = "BackendSelect"
"""The last dispatch key that every call passes, whatever its device and whether or not autograd is on."""

PYTHON_KEY = "Python"
"""The dispatch key at which a mode or a subclass takes a call, which then reaches no device's kernel."""


class Level(NamedTuple):
    """Where in torch's dispatcher a cover intercepts calls."""

    keys: tuple[str, ...]  # The dispatch keys for the operator itself.
    writing_keys: tuple[str, ...] = ()  # The dispatch keys for its in-place and `out=` forms.
    # Which of the calls at `PYTHON_KEY` are intercepted. By default, those that torch.compile is recording.
    python_condition: Condition = lambda args, kwargs: compiler_records_this_call()

    @property
    def is_above_autograd(self) -> bool:
        return AUTOGRAD_KEYS[0] in self.keys


def _skips_autograd(args: Args, kwargs: Kwargs) -> bool:
    """Whether a call may have passed no autograd key: a compiler's, or a DTensor's in inference mode."""
    return is_compiling_here() or any(map(is_dtensor, tensors_in(args, kwargs)))


ABOVE_AUTOGRAD = Level((BACKEND_SELECT, *AUTOGRAD_KEYS, PYTHON_KEY), (BACKEND_SELECT,), _skips_autograd)
"""The cover runs before autograd, so our operator's derivatives replace torch's too."""

BELOW_AUTOGRAD = Level((BACKEND_SELECT, PYTHON_KEY), (BACKEND_SELECT,))
"""The cover runs after autograd, so torch's derivatives stay. The operators that they call have covers."""

EAGER_ONLY = Level((BACKEND_SELECT,), (BACKEND_SELECT,))
"""As `BELOW_AUTOGRAD`, but a compiler keeps torch's operator, so that it can fuse it."""

TRACED_ONLY = Level((PYTHON_KEY,))
"""Only the calls that a compiler records. Eager calls run torch's kernel."""

CPU_KERNEL = Level(("CPU",), ("CPU",))
"""Only the calls that reach the CPU's kernel."""


class FastPath(NamedTuple):
    """A C++ function that takes a cover's usual calls without entering Python (csrc/switch/fast_path.h)."""

    name: str  # As given to `RegisterFastPath`.
    target: str = ""  # The operator that it calls, such as "redux::sum", if it needs to be told.


class Cover(NamedTuple):
    """How the switch handles one overload of torch's, and its in-place and `out=` forms.

    A cover has `compute`, `wrapper` or both. `compute` replaces torch's kernel, and has the operator's
    parameters. It gets the calls that the cover `accepts`, and `invariant` warns of the others. It returns
    NotImplemented for a call whose bits depend on no order, or that torch will refuse.

    `wrapper` gets every call that `compute` has not answered, with torch's kernel as one more parameter in
    front. It may change the kernel's arguments or its results.
    """

    overload: str  # Such as "sum.dim_IntList" in `aten`, or in full, such as "torch_attn::_varlen_attn".
    level: Level
    compute: Function | None = None
    wrapper: Function | None = None
    condition: Condition | None = None  # Replaces the usual test in `accepts`.
    with_integers: bool = False  # Whether it also has work to do in a call without floats.
    with_complex: bool = False  # Whether `compute` also takes complex tensors.
    dtype_from_out: bool = False  # Whether `dtype=` defaults to the dtype of `out`.
    in_override: bool = False  # Whether `override_torch` uses it too.
    fast_path: FastPath | None = None
    writing_fast_path: FastPath | None = None  # For the in-place and `out=` forms.
    # Completes the cover for one of those forms, or for the operator itself, as it is put in the dispatcher.
    # It is for work that would slow the package's import.
    prepare: Callable[[Cover, OpOverload], Cover] | None = None

    def accepts(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether `compute` gets this call. By default, it gets calls on floats in supported tensors."""
        if self.condition:
            return self.condition(args, kwargs)
        tensors = tensors_in(args, kwargs)
        if not (self.with_integers or has_floats(tensors, kwargs)):
            return False
        if self.with_complex:
            tensors = [_real_part(tensor) for tensor in tensors]
        return all(map(is_supported, tensors))


def _real_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.real if tensor.is_complex() and tensor.layout == torch.strided else tensor


COVERS: list[Cover] = []


def add_covers(overloads: str, level: Level = BELOW_AUTOGRAD, **fields: Any) -> None:
    """Registers a `Cover` with these fields for each overload in a list that is separated by spaces."""
    COVERS.extend(Cover(overload, level, **fields) for overload in overloads.split())


def _decorator(
    field: str, overloads: str, level: Level = BELOW_AUTOGRAD, **fields: Any
) -> Callable[[FunctionT], FunctionT]:
    def register(function: FunctionT) -> FunctionT:
        add_covers(overloads, level, **fields, **{field: function})
        return function

    return register


covers = partial(_decorator, "compute")
"""As `add_covers`, but as a decorator of the covers' `compute`."""

wraps_kernel = partial(_decorator, "wrapper")
"""As `add_covers`, but as a decorator of the covers' `wrapper`."""


def redirect(overload: str, our_name: str, level: Level = BELOW_AUTOGRAD) -> None:
    """Covers an overload with our operator that takes the same arguments, which need not be defined yet."""

    @covers(overload, level, fast_path=FastPath("redirect", f"redux::{our_name}"))
    def call_ours(*args: Any) -> Any:
        return getattr(torch.ops.redux, our_name).default(*args)
