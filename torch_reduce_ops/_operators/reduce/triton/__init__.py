"""Plans reductions in Triton, by turning a choice of tile (strategies.py) into launches of two kernels.

A *row* is the elements that are reduced to one result. A long row is cut into *splits*. `reduce_kernel`
reduces each split to a *partial*, and `fold_kernel` combines each row's partials. A very long row takes
several *phases*, each of which launches both kernels for some of the splits (../splits.py). The kernels' own
files document their arguments.
"""

from __future__ import annotations

from typing import Any

import torch

from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, has_pdl
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TritonBuilder, pointer
from torch_reduce_ops._backends.triton.reducers import COMBINES, FINISHES, LIFTS
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.program import Argument, Program
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import ReduceProblem
from ..splits import plan_splits
from . import tuning
from .fold_kernel import fold_kernel
from .reduce_kernel import reduce_kernel
from .strategies import Strategy, choose_strategy


def plan(problem: ReduceProblem, gpu: DeviceInfo | None = None, strategy: Strategy | None = None) -> Program:
    """Returns the problem's program. Only tests pass a GPU, and only benchmarks a strategy."""
    gpu, strategy = gpu or target_of(problem.device), strategy or choose_strategy(problem)
    geometry, recipe, builder = problem.geometry, problem.recipe, TritonBuilder(problem.device, gpu)
    splits = plan_splits(problem, strategy.name, strategy.split_length, gpu.architecture)

    partials: Argument = "input" if problem.folds_only else None
    indices: Argument = None
    if splits.has_reads and splits.has_folds:
        partials = builder.temporary((geometry.rows, splits.count), recipe.accumulator)
        indices = builder.temporary(partials.shape, torch.int64) if recipe.indexed else None

    load_bytes = max(strategy.along, strategy.across, 1) * problem.element_size
    per_chunk = CHUNK // splits.length if splits.count > 1 and recipe.ordered else 1
    arguments: dict[str, Any] = dict(
        geometry._asdict(),
        input=pointer("input", recipe.element, load_bytes),
        out=pointer("out", recipe.result, None if problem.out_misalignment else VECTOR_BYTES),
        partials=pointer(partials, recipe.accumulator),
        partial_indices=pointer(indices, torch.int64),
        rows=geometry.rows,
        split_length=splits.length,
        splits=splits.count,
        LIFT=LIFTS[recipe.lift],
        COMBINE=COMBINES[recipe.combine],
        FINISH=FINISHES[recipe.finish],
        ORDERED=recipe.ordered,
        INDEXED=recipe.indexed,
        IDENTITY=recipe.identity,
        PDL=has_pdl(gpu.architecture),
        ROWS=strategy.rows,
        WIDTH=strategy.width,
        UNROLL=strategy.unroll,
        LOOPED=strategy.looped,
        ALONG=strategy.along,
        ACROSS=strategy.across,
        HAS_OUTER=geometry.outer > 1,
        HAS_RUNS=geometry.runs > 1,
        DENSE_OUT=geometry.has_dense_results,
        PER_CHUNK=per_chunk,
        TILES=max(1, tuning.FOLD_PREFETCH_CHUNKS // WARP // per_chunk),
    )
    for phase in splits.phases:
        if splits.has_reads:
            programs = ceil_div(geometry.rows, strategy.rows) * len(phase)
            builder.launch(reduce_kernel, programs, strategy.warps, first_split=phase.start, **arguments)
        if splits.has_folds:
            # The fold has one block per row, of one warp.
            builder.launch(fold_kernel, geometry.rows, 1, first=phase.start, end=phase.stop, **arguments)
    return builder.build(splits.name)
