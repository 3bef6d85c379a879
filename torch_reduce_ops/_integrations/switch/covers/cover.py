"""A cover computes one of torch's operators from ours."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, INTEGERS
from torch_reduce_ops._core.torch_private.compiler import has_own_dispatch
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor

F = TypeVar("F", bound=Callable[..., Any])
redux = torch.ops.redux
_DTYPES = frozenset((*FLOATS, *INTEGERS, torch.bool))


class Level(Enum):
    AUTOGRAD = auto()  # Our operator's derivatives replace torch's too.
    KERNEL = auto()  # torch's derivatives stay. They call operators that are covered in turn.
    CPU = auto()  # Only the CPU's kernel, which the cover is handed first.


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


class Cover(NamedTuple):
    """`run` has the operator's parameters and changes no tensor.

    It returns NotImplemented for a call that has no sum, or that torch will refuse.
    """

    overload: str
    run: Callable[..., Any]
    level: Level
    is_namesake: bool = False

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        tensors = tensors_in(args, kwargs)
        # An elementwise function of integers may give floats.
        has_floats = self.level is Level.CPU or any(each.is_floating_point() for each in tensors)
        return has_floats and all(map(is_ours_to_take, tensors))


COVERS: list[Cover] = []


def covers(overloads: str, level: Level = Level.KERNEL) -> Callable[[F], F]:
    """Their in-place and `out=` forms are covered too."""

    def register(run: F) -> F:
        COVERS.extend(Cover(each, run, level) for each in overloads.split())
        return run

    return register


def namesakes(overloads: str) -> None:
    """Those whose arguments our operator of the same name takes as they are. It need not be defined yet."""
    for each in overloads.split():
        run = partial(lambda name, *args: getattr(redux, name).default(*args), each.partition(".")[0])
        COVERS.append(Cover(each, run, Level.AUTOGRAD, is_namesake=True))
