"""A cover fixes the bits of one of torch's operators, usually by computing it from ours."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, INTEGERS
from torch_reduce_ops._core.torch_private.compiler import has_own_dispatch, known
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor

F = TypeVar("F", bound=Callable[..., Any])
redux = torch.ops.redux
_DTYPES = frozenset((*FLOATS, *INTEGERS, torch.bool))


class Level(Enum):
    """Where in torch's dispatcher a cover takes a call."""

    AUTOGRAD = auto()  # Our operator's derivatives replace torch's too.
    KERNEL = auto()  # torch's derivatives stay. They call operators that are covered in turn.
    EAGER = auto()  # As KERNEL, but a compiler keeps torch's operator, so that it can fuse it.
    TRACED = auto()  # Only for a compiler. In eager code, torch's kernel calls one that is covered.
    CPU = auto()  # Only the CPU's kernel.


def tensors_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    found = []
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += tensors_in(each, {})
    return found


def is_dense(tensor: Tensor) -> bool:
    named = hasattr(tensor, "has_names") and tensor.has_names()  # Newer versions have no names.
    strided = tensor.layout == torch.strided and not tensor.is_nested
    return strided and (tensor.is_cpu or tensor.is_cuda) and tensor.dtype in _DTYPES and not named


def is_ours_to_take(tensor: Tensor) -> bool:
    """Another subclass calls the operator again on what it holds, and that call is taken."""
    return is_dense(tensor) and (not has_own_dispatch(tensor) or is_dtensor(tensor))


def has_floats(tensors: Sequence[Tensor], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call has a float or complex tensor, or asks for such a result."""
    dtypes = *(each.dtype for each in tensors), kwargs.get("dtype")
    return any(each is not None and (each.is_floating_point or each.is_complex) for each in dtypes)


class Cover(NamedTuple):
    """A cover replaces torch's kernel with `run`, or steers it with `around`, or does each for some calls.

    `run` has the operator's parameters. It returns NotImplemented for a call that has no sum, or that torch
    will refuse. `around` gets the other calls, with torch's kernel as one more parameter in front.
    """

    overload: str
    level: Level
    run: Callable[..., Any] | None = None
    around: Callable[..., Any] | None = None
    namesake: str = ""  # Our operator, if `run` only hands it the calls on plain floats.
    takes_integers: bool = False  # Whether it also has work to do in a call without floats.
    takes_complex: bool = False

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether `run` is to be asked."""
        tensors = tensors_in(args, kwargs)
        is_wanted = self.takes_integers or has_floats(tensors, kwargs)
        if self.takes_complex:
            tensors = [
                each.real if each.is_complex() and each.layout == torch.strided else each for each in tensors
            ]
        return is_wanted and all(map(is_ours_to_take, tensors))


COVERS: list[Cover] = []


def covers(overloads: str, level: Level = Level.KERNEL, **options: Any) -> Callable[[F], F]:
    """Registers a `run` for these overloads, and for their in-place and `out=` forms that have no cover."""

    def register(run: F) -> F:
        COVERS.extend(Cover(each, level, run, **options) for each in overloads.split())
        return run

    return register


def steers(overloads: str, level: Level = Level.KERNEL, **options: Any) -> Callable[[F], F]:
    """Registers an `around`, which also gets the calls of their in-place and `out=` forms."""

    def register(around: F) -> F:
        COVERS.extend(Cover(each, level, None, around, **options) for each in overloads.split())
        return around

    return register


def namesakes(overloads: str, level: Level = Level.AUTOGRAD, prefix: str = "") -> None:
    """Those whose arguments our operator of the same name takes as they are. It need not be defined yet."""
    for each in overloads.split():
        name = prefix + each.partition(".")[0]
        run = partial(lambda name, *args: getattr(redux, name).default(*args), name)
        COVERS.append(Cover(each, level, run, namesake=f"redux::{name}"))


def will_be_saved(*tensors: Tensor | None) -> bool:
    """Whether an eager call on these tensors saves some of them for its backward.

    Where torch's own operator saves a copy, a program may edit the tensor before the backward. A cover then
    copies it too. A compiler has turned such edits into new tensors already.
    """
    wants_gradient = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in tensors
    )
    return wants_gradient and not torch.compiler.is_compiling()


def write_results(returned: Any, targets: Sequence[Tensor], call_torch: Callable[[], Any]) -> Any:
    """Finishes an in-place or `out=` call, from what the functional form has returned."""
    results = returned if isinstance(returned, tuple) else (returned,)
    if any(
        (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device)
        for a, b in zip(targets, results, strict=True)
    ):
        call_torch()  # It resizes the target, or refuses it.
    written = tuple(map(Tensor.copy_, targets, results))
    return written if isinstance(returned, tuple) else written[0]


def without_repeats(tensor: Tensor, keep: int | None = None) -> Tensor:
    """A view with one element along each dim that `expand` has made, except the dim `keep`."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if dim != keep and known(stride == 0) and known(size > 1):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
