"""Chooses the family for a reduction along a dim that is not the fastest."""

from __future__ import annotations

import torch

from ..._problem import PACK_BYTES, Finish, ReduceProblem
from ..gpu import Card
from . import tuning
from .cover import SHORT_COLUMN, Cover
from .narrow_columns import NARROW_DEPTH, cover_narrow_columns, fits_narrow_tile
from .staged_columns import in_many_slabs, in_one_slab
from .walked_columns import Loads, cover_walked_columns


def _loads_for(problem: ReduceProblem) -> Loads:
    g, recipe, size = problem.geometry, problem.recipe, problem.element_size
    if g.inner_stride != 1 or g.inner * size < PACK_BYTES:
        return Loads.SCALAR
    if problem.aligned(g.inner, g.reduce_stride, g.outer_stride):
        return Loads.ALIGNED
    # Shifting pays where whole words combine, or where the results leave in packs.
    wordwise = not recipe.arithmetic and not recipe.indexed
    if size == 1:
        return Loads.SHIFTED if wordwise else Loads.SCALAR
    stores_packs = g.outer == 1 and g.length <= tuning.COLUMN_DEPTH and recipe.result.itemsize == size
    return Loads.SHIFTED if size == 2 and stores_packs else Loads.SCALAR


def _staged(problem: ReduceProblem, card: Card, loads: Loads, narrow: bool) -> Cover | None:
    """Where it is the fastest way."""
    g, recipe, size = problem.geometry, problem.recipe, problem.element_size
    small = problem.input_bytes < tuning.STAGED_BYTES_PER_MULTIPROCESSOR * card.multiprocessors
    if size > 2 or g.inner_stride != 1 or g.inner == 1 or small:
        return None
    short, wide_results = g.length <= SHORT_COLUMN, recipe.result == torch.int64
    if loads is Loads.ALIGNED:
        # There, a thread's results would be many packs, or its loads would each touch another cache line.
        many_packs = wide_results and (short or (size == 1 and recipe.arithmetic))
        scattered = g.inner * size <= 32 and not short and g.length <= 64
        return in_one_slab(problem, card) if many_packs or scattered else None
    if narrow:
        return in_one_slab(problem, card) if recipe.indexed or g.length % NARROW_DEPTH else None
    one_batch_or_so = short or (size == 2 and g.length <= 16)
    if loads is Loads.SHIFTED and g.outer == 1 and one_batch_or_so and recipe.finish is Finish.NONE:
        return None
    if (cover := in_one_slab(problem, card)) or size == 2 or recipe.indexed:
        return cover
    cover = in_many_slabs(problem, card)
    if cover and loads is Loads.SHIFTED and g.inner > 512 and cover.piece_length == g.length > 100:
        # Shifted packs do as well on these, and better if many lanes would idle.
        return cover if cover.tile.across * cover.tile.down >= 0.87 * cover.block[0] else None
    return cover


def _narrow_beats_packs(problem: ReduceProblem) -> bool:
    g, recipe = problem.geometry, problem.recipe
    if recipe.ordered or (recipe.arithmetic and problem.element_size == 1):
        return g.length > 8
    return g.outer > 1 and g.length > 512 and not recipe.indexed


def cover_columns(problem: ReduceProblem, card: Card) -> Cover:
    g, loads = problem.geometry, _loads_for(problem)
    narrow = g.reduce_stride * problem.element_size <= tuning.NARROW_ROW_BYTES and fits_narrow_tile(problem)
    if staged := _staged(problem, card, loads, narrow):
        return staged
    if narrow and (loads is not Loads.ALIGNED or _narrow_beats_packs(problem)):
        return cover_narrow_columns(problem, card)
    return cover_walked_columns(problem, card, loads)
