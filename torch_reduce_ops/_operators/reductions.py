"""One row for each reduction. Schemas, checks and kernels all follow from this table."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import (
    BOOL,
    FLOATS,
    INTEGER_OF_SIZE,
    INTEGERS,
    WIDE_UNSIGNED,
    check_dtype,
    dtype_name,
    widens,
)
from torch_reduce_ops._core.recipe import Combine, Finish, Lift, Recipe


class Result(Enum):
    SAME = auto()
    ARITHMETIC = auto()  # `dtype=` if given; else floats stay and the rest widen to int64.
    TRUTH = auto()  # bool, but uint8 stays.
    INDEX = auto()


class Options(NamedTuple):
    """A reduction's arguments after its input, whichever of them its schema has."""

    dim: Any = None  # An int for argmax and argmin, else a list; or None.
    keepdim: bool = False
    dtype: torch.dtype | None = None
    ord: float = 2

    @staticmethod
    def of(call: Any) -> Options:
        return Options(call.dim, call.keepdim, getattr(call, "dtype", None), getattr(call, "ord", 2))


@dataclass(frozen=True)
class Reduction:
    name: str
    takes: tuple[torch.dtype, ...]
    result: Result
    combine: Combine
    lift: Lift = Lift.SAME
    finish: Finish = Finish.NONE
    takes_ord: bool = False

    @property
    def takes_dtype(self) -> bool:
        return self.result is Result.ARITHMETIC

    def __call__(self, input: Tensor, options: Options, out: Tensor | None = None) -> Tensor:
        overloads, (dim, keepdim, dtype, ord) = getattr(torch.ops.redux, self.name), options
        args = (input, ord, dim, keepdim) if self.takes_ord else (input, dim, keepdim)
        keywords = {} if dtype is None else {"dtype": dtype}
        if out is None:
            return overloads.default(*args, **keywords)  # type: ignore[no-any-return]
        overloads.out(*args, **keywords, out=out)
        return out

    def result_dtype(self, source: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
        """Also refuses the dtypes that this reduction does not take."""
        converts_integers = self.finish is Finish.DIVIDE_BY_LENGTH and dtype is not None
        check_dtype(self.name, source, self.takes + INTEGERS + BOOL if converts_integers else self.takes)
        if dtype is not None:
            check_dtype(self.name, dtype, self.takes, "a requested result")
            if self.takes_ord and not widens(source, dtype):
                raise RuntimeError(
                    f"redux::{self.name}: the dtype of the input ({dtype_name(source)}) should be "
                    f"convertible without narrowing to the specified dtype ({dtype_name(dtype)})"
                )
            return dtype
        if self.result is Result.INDEX or (self.result is Result.ARITHMETIC and source not in FLOATS):
            return torch.int64
        return torch.bool if self.result is Result.TRUTH and source != torch.uint8 else source

    def steps(self, ord: float) -> tuple[Lift, Combine, Finish]:
        if not self.takes_ord or ord == 2:
            return self.lift, self.combine, self.finish
        if ord not in (1, math.inf):
            raise ValueError(f"redux::{self.name}: ord must be 1, 2 or inf, but got {ord}")
        return Lift.ABS, Combine.ADD if ord == 1 else Combine.MAX, Finish.NONE


_NUMBERS = INTEGERS + FLOATS
_ALL = BOOL + _NUMBERS
_BITS = BOOL + INTEGERS + WIDE_UNSIGNED

REDUCTIONS = {
    row.name: row
    for row in (
        Reduction("bitwise_or_reduce", _BITS, Result.SAME, Combine.OR),
        Reduction("bitwise_and_reduce", _BITS, Result.SAME, Combine.AND),
        Reduction("bitwise_xor_reduce", _BITS, Result.SAME, Combine.XOR),
        Reduction("amax", _ALL, Result.SAME, Combine.MAX),
        Reduction("amin", _ALL, Result.SAME, Combine.MIN),
        Reduction("any", _ALL, Result.TRUTH, Combine.OR, Lift.NONZERO),
        Reduction("all", _ALL, Result.TRUTH, Combine.AND, Lift.NONZERO),
        Reduction("sum", _ALL, Result.ARITHMETIC, Combine.ADD),
        Reduction("nansum", _ALL, Result.ARITHMETIC, Combine.ADD, Lift.DROP_NAN),
        Reduction("prod", _ALL, Result.ARITHMETIC, Combine.MULTIPLY),
        Reduction("mean", FLOATS, Result.ARITHMETIC, Combine.ADD, finish=Finish.DIVIDE_BY_LENGTH),
        Reduction(
            "vector_norm", FLOATS, Result.ARITHMETIC, Combine.ADD, Lift.SQUARE, Finish.SQUARE_ROOT, True
        ),
        Reduction("argmax", _NUMBERS, Result.INDEX, Combine.ARGMAX),
        Reduction("argmin", _NUMBERS, Result.INDEX, Combine.ARGMIN),
    )
}

PARTS_OF_A_NORM = {
    row.name: row
    for row in (
        Reduction("_sum_of_squares", FLOATS, Result.ARITHMETIC, Combine.ADD, Lift.SQUARE),
        Reduction("_root_of_sum", FLOATS, Result.ARITHMETIC, Combine.ADD, finish=Finish.SQUARE_ROOT),
    )
}
"""Private operators: a sharded norm runs one on each rank, and the other after the exchange."""

AUTOCAST_DEVICES = {"sum": ("cuda",), "prod": ("cuda", "cpu"), "vector_norm": ("cuda",)}
"""Where autocast gives torch's namesake a float32 result."""

_ON_TRUTH_VALUES = {Combine.MAX: Combine.OR, Combine.MIN: Combine.AND, Combine.MULTIPLY: Combine.AND}


def converts_first(source: torch.dtype, dtype: torch.dtype | None) -> bool:
    """Whether `dtype=` needs a converted copy. Wrapping commutes with integer sums and products."""
    if dtype is None or dtype == source or widens(source, dtype):
        return False
    return source in FLOATS or dtype not in INTEGERS


def recipe_for(
    steps: tuple[Lift, Combine, Finish], source: torch.dtype, result: torch.dtype, length: int
) -> Recipe:
    """The recipe's result may be another dtype than `result`; converting it is then exact, or wraps."""
    lift, combine, finish = steps
    if lift is Lift.DROP_NAN and source not in FLOATS:
        lift = Lift.SAME
    if lift is Lift.SQUARE and finish is Finish.SQUARE_ROOT and length == 1:
        lift, finish = Lift.ABS, Finish.NONE
    if source == torch.bool:
        # Any nonzero byte is true.
        lift = Lift.NONZERO
        combine = Combine.OR if combine is Combine.ADD and result == torch.bool else combine
        combine = _ON_TRUTH_VALUES.get(combine, combine)

    if combine in (Combine.OR, Combine.AND, Combine.XOR):
        element = source if source in FLOATS else INTEGER_OF_SIZE[source.itemsize]
        return Recipe(element, torch.uint8 if lift is Lift.NONZERO else element, lift, combine, finish)
    element = torch.uint8 if source == torch.bool else source
    if combine in (Combine.MAX, Combine.MIN):
        result = element
    elif source not in FLOATS:
        result = torch.int64
    return Recipe(element, result, lift, combine, finish)
