"""The table of reductions, from which their schemas, their checks and their kernels' recipes all follow.

A *recipe* (`_core/recipe.py`) tells a kernel its dtypes and three steps: *lift* each element to an
accumulator, *combine* accumulators two at a time, and *finish* the total. A 2-norm squares, adds and takes
the root.

Reductions over dims, reductions over groups and scans all share this table.
"""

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
    """How the result's dtype follows from the input's."""

    SAME = auto()
    ARITHMETIC = auto()  # It is `dtype=` if given. Otherwise a float stays, and the rest widen to int64.
    TRUTH = auto()  # It is bool, except that uint8 stays.
    INDEX = auto()  # It is int64.


class Options(NamedTuple):
    """A reduction's arguments besides its input. Those that its schema lacks keep their defaults."""

    dim: Any = None  # None, or an int for argmax and argmin, or else a list of ints.
    keepdim: bool = False
    dtype: torch.dtype | None = None
    ord: float = 2

    @staticmethod
    def of(call: Any) -> Options:
        """Returns the options of a `ReduceCall` (reduce/rules.py)."""
        return Options(call.dim, call.keepdim, call.dtype, call.ord)


@dataclass(frozen=True)
class Reduction:
    """One entry of the table: an operator's name, its dtypes, and the steps of its recipe."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # The dtypes that its input may have.
    result: Result
    combine: Combine
    lift: Lift = Lift.SAME
    finish: Finish = Finish.NONE
    takes_ord: bool = False  # If so, the steps above are those of the 2-norm.

    @property
    def takes_dtype(self) -> bool:
        return self.result is Result.ARITHMETIC

    def __call__(self, input: Tensor, options: Options, out: Tensor | None = None) -> Tensor:
        """Calls the operator `torch.ops.redux.<name>`."""
        overloads, (dim, keepdim, dtype, ord) = getattr(torch.ops.redux, self.name), options
        args = (input, ord, dim, keepdim) if self.takes_ord else (input, dim, keepdim)
        keywords = {} if dtype is None else {"dtype": dtype}
        if out is None:
            return overloads.default(*args, **keywords)  # type: ignore[no-any-return]
        overloads.out(*args, **keywords, out=out)
        return out

    def result_dtype(self, source: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
        """Checks the input's dtype and the argument `dtype`, and returns the result's dtype."""
        # A mean takes integers only if it is told which float to convert them to.
        converts_integers = self.finish is Finish.DIVIDE_BY_LENGTH and dtype is not None
        check_dtype(self.name, source, self.dtypes + INTEGERS + BOOL if converts_integers else self.dtypes)
        if dtype is not None:
            check_dtype(self.name, dtype, self.dtypes, "a requested result")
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
        """Checks `ord`, and returns the steps that it selects. Only the norm looks at it."""
        if not self.takes_ord or ord == 2:
            return self.lift, self.combine, self.finish
        if ord not in (1, math.inf):
            raise ValueError(f"redux::{self.name}: ord must be 1, 2 or inf, but got {ord}")
        return Lift.ABS, Combine.ADD if ord == 1 else Combine.MAX, Finish.NONE


_NUMBERS = INTEGERS + FLOATS
_ALL = BOOL + _NUMBERS
_BITS = BOOL + INTEGERS + WIDE_UNSIGNED
_TWO_NORM = Combine.ADD, Lift.SQUARE, Finish.SQUARE_ROOT

REDUCTIONS = {
    reduction.name: reduction
    for reduction in (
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
        Reduction("vector_norm", FLOATS, Result.ARITHMETIC, *_TWO_NORM, takes_ord=True),
        Reduction("argmax", _NUMBERS, Result.INDEX, Combine.ARGMAX),
        Reduction("argmin", _NUMBERS, Result.INDEX, Combine.ARGMIN),
    )
}

SUM_OF_SQUARES = Reduction("_sum_of_squares", FLOATS, Result.ARITHMETIC, Combine.ADD, Lift.SQUARE)
ROOT_OF_SUM = Reduction("_root_of_sum", FLOATS, Result.ARITHMETIC, Combine.ADD, finish=Finish.SQUARE_ROOT)
TWO_NORM_HALVES = SUM_OF_SQUARES, ROOT_OF_SUM
"""The two halves of a 2-norm as private operators, for a norm whose input is sharded across ranks.

Each rank runs SUM_OF_SQUARES on its shard, and ROOT_OF_SUM after the ranks have exchanged their totals.
"""

AUTOCAST_DEVICES = {"sum": ("cuda",), "prod": ("cuda", "cpu"), "vector_norm": ("cuda",)}
"""The devices on which autocast gives torch's operator of the same name a float32 result."""

_COMBINE_OF_BOOLS = {Combine.MAX: Combine.OR, Combine.MIN: Combine.AND, Combine.MULTIPLY: Combine.AND}


def converts_first(source: torch.dtype, dtype: torch.dtype | None) -> bool:
    """Returns whether the argument `dtype` needs a converted copy of an input of dtype `source`.

    Kernels widen a float as they read it. Integers need no copy either, since wrapping their sum or product
    gives the same as wrapping each of them first.
    """
    if dtype is None or dtype == source or widens(source, dtype):
        return False
    return source in FLOATS or dtype not in INTEGERS


def recipe_for(
    steps: tuple[Lift, Combine, Finish], source: torch.dtype, result: torch.dtype, length: int
) -> Recipe:
    """Returns the recipe that reduces rows of `length` elements from dtype `source` to dtype `result`.

    Equivalent reductions get the same recipe, so that few kernels are compiled. The recipe may therefore
    write another dtype than `result`, such as int64 for an int16 sum. Converting that to `result` is exact,
    or wraps as integers do.
    """
    lift, combine, finish = steps
    if lift is Lift.DROP_NAN and source not in FLOATS:
        lift = Lift.SAME
    if lift is Lift.SQUARE and finish is Finish.SQUARE_ROOT and length == 1:
        lift, finish = Lift.ABS, Finish.NONE  # The norm is exact, even if the square would overflow.
    if source == torch.bool:
        lift = Lift.NONZERO  # Any byte but zero means True.
        combine = Combine.OR if combine is Combine.ADD and result == torch.bool else combine
        combine = _COMBINE_OF_BOOLS.get(combine, combine)

    if combine in (Combine.OR, Combine.AND, Combine.XOR):
        element = source if source in FLOATS else INTEGER_OF_SIZE[source.itemsize]
        return Recipe(element, torch.uint8 if lift is Lift.NONZERO else element, lift, combine, finish)
    element = torch.uint8 if source == torch.bool else source
    if combine in (Combine.MAX, Combine.MIN):
        result = element
    elif source not in FLOATS:
        result = torch.int64
    return Recipe(element, result, lift, combine, finish)
