"""Turns a strategy into the launches of a reduction."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._geometry import ceil_div
from ..._problem import CHUNK, PACK_BYTES, Kernel, ReduceProblem
from ..gpu import can_overlap, phases
from .fold_kernel import fold_kernel
from .launch import Launch, Pointer, Variant
from .reduce_kernel import reduce_kernel
from .reducers import COMBINES, FINISHES, LIFTS
from .strategies import Strategy, choose_strategy

_CHUNKS_FETCHED_AHEAD = 256


class ReducePlan(NamedTuple):
    name: str
    pieces: int
    reads: list[Launch]
    folds: list[Launch]


def plan_launches(problem: ReduceProblem, architecture: int, strategy: Strategy | None = None) -> ReducePlan:
    g, recipe, s = problem.geometry, problem.recipe, strategy or choose_strategy(problem)
    pieces = ceil_div(g.length, s.piece_length)
    per_chunk = CHUNK // s.piece_length if pieces > 1 and recipe.ordered else 1
    common = (
        ("COMBINE", COMBINES[recipe.combine]),
        ("FINISH", FINISHES[recipe.finish]),
        ("ORDERED", recipe.ordered),
        ("INDEXED", recipe.indexed),
        ("IDENTITY", recipe.identity),
        ("OVERLAP", can_overlap(architecture)),
    )
    dense_out = g.rows == 1 or (g.out_inner_stride == 1 and g.out_outer_stride in (0, g.inner))
    layout = (("OUTERS", g.outer > 1), ("RUNS", g.runs > 1), ("DENSE_OUT", dense_out))
    shape = tuple((name.upper(), getattr(s, name)) for name in s._fields[s._fields.index("rows") :])
    input = Pointer(recipe.element, max(s.along, s.across, 1) * problem.element_size)
    out = Pointer(recipe.result, recipe.result.itemsize if problem.out_misalignment else PACK_BYTES)
    scratch = Pointer(recipe.accumulator, recipe.accumulator.itemsize), Pointer(torch.int64, 8)
    read = Variant(
        reduce_kernel,
        (input, out, *scratch),
        (("LIFT", LIFTS[recipe.lift]), *common, *shape, *layout),
        s.warps,
    )
    tiles = max(1, _CHUNKS_FETCHED_AHEAD // 32 // per_chunk)
    fold = Variant(fold_kernel, (out, *scratch), (*common, ("PER_CHUNK", per_chunk), ("TILES", tiles)), 1)

    plan = ReducePlan(s.name if pieces == 1 else f"{s.name} + fold", pieces, [], [])
    for covered in phases(problem, pieces, per_chunk, architecture):
        integers = g.rows, *g[1:], s.piece_length, pieces, covered.start
        plan.reads.append(Launch(read, ceil_div(g.rows, s.rows) * len(covered), integers, architecture))
        if pieces > 1:
            folded = (
                g.inner,
                g.length,
                g.out_outer_stride,
                g.out_inner_stride,
                pieces,
                covered.start,
                covered.stop,
            )
            plan.folds.append(Launch(fold, g.rows, folded, architecture))
    return plan


def plan_reduce(problem: ReduceProblem, architecture: int, strategy: Strategy | None = None) -> Kernel:
    name, pieces, reads, folds = plan_launches(problem, architecture, strategy)
    count, recipe = problem.geometry.rows * pieces, problem.recipe

    def run_whole(input: torch.Tensor, out: torch.Tensor) -> None:
        reads[0](input, out, None, None)

    def run_split(input: torch.Tensor, out: torch.Tensor) -> None:
        partials = input.new_empty(count, dtype=recipe.accumulator)
        indices = input.new_empty(count, dtype=torch.int64) if recipe.indexed else None
        for read, fold in zip(reads, folds, strict=True):
            read(input, out, partials, indices)
            fold(out, partials, indices)

    return Kernel(name, run_split if folds else run_whole)
