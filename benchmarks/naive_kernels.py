"""Triton kernels that the package is held against: the floor, and two naive ORs over the last dim."""

# mypy: disable-error-code="no-untyped-def"
from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def _read_only(words, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(words + at, at // 4 < count, other=0)
    # No word is negative, but the compiler cannot know, so the loads stay.
    tl.store(words + at, values, values < 0)


def read_only(words: torch.Tensor, block: int) -> None:
    _read_only[(triton.cdiv(len(words), block),)](words, len(words) // 4, block, num_warps=8)


@triton.jit
def _or(a, b):
    return a | b


@triton.jit
def _tile_of_results(rows, columns, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    return row * columns + column, (row < rows) & (column < columns)


@triton.jit
def _store(out, total, inside, STORES: tl.constexpr):
    # Without STORES, it would write only a negative total. There is none, but the loads must stay.
    tl.store(out, total, inside if STORES else inside & (total < 0))


@triton.jit
def _or_by_reduce(input, out, rows, columns, K: tl.constexpr, TILE: tl.constexpr, STORES: tl.constexpr):
    at, inside = _tile_of_results(rows, columns, TILE)
    tile = tl.load(input + at[:, :, None] * K + tl.arange(0, K)[None, None, :], inside[:, :, None], other=0)
    _store(out + at, tl.reduce(tile, 2, _or), inside, STORES)


@triton.jit
def _or_unrolled(input, out, rows, columns, K: tl.constexpr, TILE: tl.constexpr, STORES: tl.constexpr):
    at, inside = _tile_of_results(rows, columns, TILE)
    total = tl.load(input + at * K, inside, other=0)
    for k in tl.static_range(1, K):
        total |= tl.load(input + at * K + k, inside, other=0)
    _store(out + at, total, inside, STORES)


@triton.jit
def write_only(input, out, rows, columns, K: tl.constexpr, TILE: tl.constexpr, STORES: tl.constexpr):
    at, inside = _tile_of_results(rows, columns, TILE)
    _store(out + at, at.to(tl.int64), inside, STORES)


KERNELS = {"tl.reduce": _or_by_reduce, "unrolled": _or_unrolled}


def launch(kernel: Any, input: torch.Tensor, out: torch.Tensor, stores: bool = True) -> Any:
    """Over 64x64 tiles of the result, with 4 warps. Returns the compiled kernel."""
    rows, columns, length = input.shape
    grid = triton.cdiv(rows, TILE), triton.cdiv(columns, TILE)
    return kernel[grid](input, out, rows, columns, length, TILE, stores, num_warps=4)


def naive_or(kernel: Any, input: torch.Tensor) -> torch.Tensor:
    out = input.new_empty(input.shape[:2])
    launch(kernel, input, out)
    return out
