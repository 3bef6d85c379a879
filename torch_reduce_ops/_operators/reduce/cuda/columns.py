"""Chooses the family for a reduction along a dim that is not the fastest."""

from __future__ import annotations

import torch

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.geometry import VECTOR_BYTES
from torch_reduce_ops._core.recipe import Finish

from ..problem import ReduceProblem
from .narrow_columns import NARROW_DEPTH, fits_narrow_tile, schedule_narrow_columns
from .schedule import SHORT_COLUMN, Schedule
from .staged_columns import in_many_tiles, in_one_tile
from .walked_columns import Loads, schedule_walked_columns


def _loads_for(problem: ReduceProblem) -> Loads:
    g, recipe, size = problem.geometry, problem.recipe, problem.element_size
    if g.inner_stride != 1 or g.inner * size < VECTOR_BYTES:
        return Loads.SCALAR
    if problem.aligned(g.inner, g.reduce_stride, g.outer_stride):
        return Loads.ALIGNED
    # Shifting pays where whole words combine, or where the results leave in vectors.
    wordwise = not recipe.arithmetic and not recipe.indexed
    if size == 1:
        return Loads.SHIFTED if wordwise else Loads.SCALAR
    stores_vectors = g.outer == 1 and g.length <= tuning.COLUMN_DEPTH and recipe.result.itemsize == size
    return Loads.SHIFTED if size == 2 and stores_vectors else Loads.SCALAR


def _staged(problem: ReduceProblem, gpu: DeviceInfo, loads: Loads, narrow: bool) -> Schedule | None:
    """Where it is the fastest way."""
    g, recipe, size = problem.geometry, problem.recipe, problem.element_size
    small = problem.input_bytes < tuning.STAGED_BYTES_PER_MULTIPROCESSOR * gpu.multiprocessors
    if size > 2 or g.inner_stride != 1 or g.inner == 1 or small:
        return None
    short, wide_results = g.length <= SHORT_COLUMN, recipe.result == torch.int64
    if loads is Loads.ALIGNED:
        # There, a thread's results would be many vectors, or its loads would each touch another cache line.
        many_vectors = wide_results and (short or (size == 1 and recipe.arithmetic))
        scattered = (
            g.inner * size <= tuning.SCATTERED_ROW_BYTES
            and SHORT_COLUMN < g.length <= tuning.SCATTERED_LENGTH
        )
        return in_one_tile(problem, gpu) if many_vectors or scattered else None
    if narrow:
        return in_one_tile(problem, gpu) if recipe.indexed or g.length % NARROW_DEPTH else None
    one_batch_or_so = short or (size == 2 and g.length <= tuning.ONE_BATCH_LENGTH)
    if loads is Loads.SHIFTED and g.outer == 1 and one_batch_or_so and recipe.finish is Finish.NONE:
        return None
    if (found := in_one_tile(problem, gpu)) or size == 2 or recipe.indexed:
        return found
    return in_many_tiles(problem, gpu)


def _narrow_beats_vectors(problem: ReduceProblem) -> bool:
    g, recipe = problem.geometry, problem.recipe
    if recipe.ordered or (recipe.arithmetic and problem.element_size == 1):
        return g.length > tuning.NARROW_ALIGNED_LENGTH
    return g.outer > 1 and g.length > tuning.NARROW_UNORDERED_LENGTH and not recipe.indexed


def schedule_columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule:
    g, loads = problem.geometry, _loads_for(problem)
    narrow = g.reduce_stride * problem.element_size <= tuning.NARROW_ROW_BYTES and fits_narrow_tile(problem)
    if staged := _staged(problem, gpu, loads, narrow):
        return staged
    if narrow and (loads is not Loads.ALIGNED or _narrow_beats_vectors(problem)):
        return schedule_narrow_columns(problem, gpu)
    return schedule_walked_columns(problem, gpu, loads)
