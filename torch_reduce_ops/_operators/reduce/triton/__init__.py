"""Reductions in Triton: turns a strategy into launches."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import WARP, has_pdl
from torch_reduce_ops._backends.triton import architecture_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant
from torch_reduce_ops._backends.triton.reducers import COMBINES, FINISHES, LIFTS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import phases
from .fold_kernel import fold_kernel
from .reduce_kernel import reduce_kernel
from .strategies import Strategy, choose_strategy


class ReducePlan(NamedTuple):
    name: str
    splits: int
    reads: list[Launch]
    folds: list[Launch]


def plan_launches(problem: ReduceProblem, architecture: int, strategy: Strategy | None = None) -> ReducePlan:
    g, recipe, s = problem.geometry, problem.recipe, strategy or choose_strategy(problem)
    if problem.folds_only:
        s = s._replace(split_length=CHUNK)
    splits = ceil_div(g.length, s.split_length)
    per_chunk = CHUNK // s.split_length if splits > 1 and recipe.ordered else 1
    common = (
        ("COMBINE", COMBINES[recipe.combine]),
        ("FINISH", FINISHES[recipe.finish]),
        ("ORDERED", recipe.ordered),
        ("INDEXED", recipe.indexed),
        ("IDENTITY", recipe.identity),
        ("PDL", has_pdl(architecture)),
    )
    dense_out = g.rows == 1 or (g.out_inner_stride == 1 and g.out_outer_stride in (0, g.inner))
    layout = (("OUTERS", g.outer > 1), ("RUNS", g.runs > 1), ("DENSE_OUT", dense_out))
    shape = tuple((name.upper(), getattr(s, name)) for name in s._fields[s._fields.index("rows") :])
    input = Pointer(recipe.element, max(s.along, s.across, 1) * problem.element_size)
    out = Pointer(recipe.result, recipe.result.itemsize if problem.out_misalignment else VECTOR_BYTES)
    scratch = Pointer(recipe.accumulator, recipe.accumulator.itemsize), Pointer(torch.int64, 8)
    read = Variant(
        reduce_kernel,
        (input, out, *scratch),
        (("LIFT", LIFTS[recipe.lift]), *common, *shape, *layout),
        s.warps,
    )
    tiles = max(1, tuning.FOLD_PREFETCH_CHUNKS // WARP // per_chunk)
    fold = Variant(fold_kernel, (out, *scratch), (*common, ("PER_CHUNK", per_chunk), ("TILES", tiles)), 1)

    launches = ReducePlan(s.name if splits == 1 else f"{s.name} + fold", splits, [], [])
    for covered in phases(problem, splits, per_chunk, architecture):
        integers = g.rows, *g[1:], s.split_length, splits, covered.start
        launches.reads.append(Launch(read, ceil_div(g.rows, s.rows) * len(covered), integers, architecture))
        if splits > 1 or problem.folds_only:
            folded = (
                g.inner,
                g.length,
                g.out_outer_stride,
                g.out_inner_stride,
                splits,
                covered.start,
                covered.stop,
            )
            launches.folds.append(Launch(fold, g.rows, folded, architecture))
    return launches


def plan(problem: ReduceProblem, strategy: Strategy | None = None) -> Kernel:
    name, splits, reads, folds = plan_launches(problem, architecture_of(problem.device), strategy)
    count, recipe = problem.geometry.rows * splits, problem.recipe

    def run_whole(input: torch.Tensor, out: torch.Tensor) -> None:
        reads[0](input, out, None, None)

    def run_split(input: torch.Tensor, out: torch.Tensor) -> None:
        partials = input.new_empty(count, dtype=recipe.accumulator)
        indices = input.new_empty(count, dtype=torch.int64) if recipe.indexed else None
        for read, fold in zip(reads, folds, strict=True):
            read(input, out, partials, indices)
            fold(out, partials, indices)

    def run_folds(chunks: torch.Tensor, out: torch.Tensor) -> None:
        for fold in folds:
            fold(out, chunks, None)

    if problem.folds_only:
        return Kernel("fold", run_folds)
    return Kernel(name, run_split if folds else run_whole)
