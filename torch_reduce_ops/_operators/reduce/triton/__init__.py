"""Reductions in Triton. This turns a strategy (strategies.py) into launches of the two kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import COMBINES, FINISHES, LIFTS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.program import Program, ProgramBuilder
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import Splits, plan_splits
from . import tuning
from .fold_kernel import fold_kernel
from .reduce_kernel import reduce_kernel
from .strategies import Strategy, choose_strategy


class Launches(NamedTuple):
    """The launches of each kernel, one for each phase (splits.py). Either list may be empty."""

    name: str
    splits: int
    reads: list[Launch]
    folds: list[Launch]


def _variants(
    problem: ReduceProblem, strategy: Strategy, splits: Splits, architecture: int
) -> tuple[Variant, Variant]:
    """Returns the variants of `reduce_kernel` and of `fold_kernel` to compile."""
    geometry, recipe = problem.geometry, problem.recipe
    shared: dict[str, Any] = {
        "COMBINE": COMBINES[recipe.combine],
        "FINISH": FINISHES[recipe.finish],
        "ORDERED": recipe.ordered,
        "INDEXED": recipe.indexed,
        "IDENTITY": recipe.identity,
        "PDL": has_pdl(architecture),
    }
    read_constants = shared | {
        "LIFT": LIFTS[recipe.lift],
        "ROWS": strategy.rows,
        "WIDTH": strategy.width,
        "UNROLL": strategy.unroll,
        "LOOPED": strategy.looped,
        "ALONG": strategy.along,
        "ACROSS": strategy.across,
        "HAS_OUTER": geometry.outer > 1,
        "HAS_RUNS": geometry.runs > 1,
        "DENSE_OUT": geometry.rows == 1
        or (geometry.out_inner_stride == 1 and geometry.out_outer_stride in (0, geometry.inner)),
    }
    per_chunk = CHUNK // splits.length if splits.count > 1 and recipe.ordered else 1
    tiles = max(1, tuning.FOLD_PREFETCH_CHUNKS // WARP // per_chunk)
    fold_constants = shared | {"PER_CHUNK": per_chunk, "TILES": tiles}

    input = Pointer(recipe.element, max(strategy.along, strategy.across, 1) * problem.element_size)
    out = Pointer(recipe.result, recipe.result.itemsize if problem.out_misalignment else VECTOR_BYTES)
    partials, indices = Pointer(recipe.accumulator, recipe.accumulator.itemsize), Pointer(torch.int64, 8)
    outputs = out, partials, indices
    read = Variant(reduce_kernel, (input, *outputs), tuple(read_constants.items()), strategy.warps)
    return read, Variant(fold_kernel, outputs, tuple(fold_constants.items()), warps=1)


def plan_launches(problem: ReduceProblem, architecture: int, strategy: Strategy | None = None) -> Launches:
    geometry, strategy = problem.geometry, strategy or choose_strategy(problem)
    splits = plan_splits(problem, strategy.name, strategy.split_length, architecture)
    read, fold = _variants(problem, strategy, splits, architecture)
    # `reduce_kernel` takes the fields of a Geometry, with the number of rows in place of `outer`.
    read_layout = geometry._replace(outer=geometry.rows)
    fold_layout = geometry.inner, geometry.length, geometry.out_outer_stride, geometry.out_inner_stride
    reads, folds = [], []
    for phase in splits.phases:
        if splits.has_reads:
            programs = ceil_div(geometry.rows, strategy.rows) * len(phase)
            read_integers = *read_layout, splits.length, splits.count, phase.start
            reads.append(Launch(read, programs, read_integers, architecture))
        if splits.has_folds:
            fold_integers = *fold_layout, splits.count, phase.start, phase.stop
            folds.append(Launch(fold, geometry.rows, fold_integers, architecture))
    return Launches(splits.name, splits.count, reads, folds)


def plan(problem: ReduceProblem, strategy: Strategy | None = None) -> Program:
    """Returns the problem's program. Only benchmarks pass a strategy."""
    name, splits, reads, folds = plan_launches(problem, architecture_of(problem.device), strategy)
    if not folds:
        return Program.of_one_step(name, reads[0], "input", "out", None, None)
    builder = ProgramBuilder(problem.device)
    if problem.folds_only:
        for fold in folds:
            builder.add_step(fold, "out", "input", None)
        return builder.build(name)
    shape = problem.geometry.rows, splits
    partials = builder.temporary(shape, problem.recipe.accumulator)
    indices = builder.temporary(shape, torch.int64) if problem.recipe.indexed else None
    for read, fold in zip(reads, folds, strict=True):
        builder.add_step(read, "input", "out", partials, indices)
        builder.add_step(fold, "out", partials, indices)
    return builder.build(name)
