"""Each group, and each prefix, as a plain reduction."""

import math

import numpy as np
import torch

from .common import CHUNK, convert, to_numpy, to_torch
from .reduce import reduce


def of_rows(op, input, rows, dim, options):
    part = to_torch(to_numpy(input).take(rows, dim), input.dtype)
    if len(rows) or not (op in ("amax", "amin") or options.get("ord") == math.inf):
        return reduce(op, part, dim, True, **options)
    if op == "vector_norm":
        return reduce("sum", part, dim, True, options.get("dtype"))
    if input.dtype == torch.bool:
        lowest, highest = False, True
    else:
        lowest, highest = (
            (-math.inf, math.inf)
            if input.is_floating_point()
            else (torch.iinfo(input.dtype).min, torch.iinfo(input.dtype).max)
        )
    return torch.full(part.sum(dim, True).shape, lowest if op == "amax" else highest, dtype=input.dtype)


def of_groups(op, input, groups, dim, options):
    options = {name: value for name, value in options.items() if value is not None}
    results = [of_rows(op, input, np.array(rows, int), dim, options) for rows in [*groups, []]]
    return torch.cat(results, dim).narrow(dim, 0, len(groups))


def segment_reduce(op, input, offsets, dim=0, **options):
    offsets = offsets.tolist()
    return of_groups(op, input, [*map(np.arange, offsets[:-1], offsets[1:])], dim, options)


def group_reduce(op, input, index, size, dim=0, **options):
    index = to_numpy(index)
    return of_groups(op, input, [np.flatnonzero(index == group) for group in range(size)], dim, options)


def prefixes(values):
    """Along the first dim. A prefix past the left subtree is that whole subtree plus a prefix of the rest."""
    if len(values) <= 1:
        return values
    half = 1 << (len(values) - 1).bit_length() - 1
    if len(values) == 2 * half:  # Both halves at once.
        left, right = np.moveaxis(prefixes(np.stack([values[:half], values[half:]], 1)), 1, 0)
    else:
        left, right = prefixes(values[:half]), prefixes(values[half:])
    return np.concatenate([left, left[-1] + right])


@np.errstate(all="ignore")
def cumsum(input, dim, dtype=None):
    result = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    values = to_numpy(convert(to_torch(to_numpy(input), input.dtype), result))
    wide = np.int64 if not result.is_floating_point else np.float64 if result == torch.float64 else np.float32
    values = np.moveaxis(np.atleast_1d(values).astype(wide), dim, 0)
    for start in range(0, len(values), CHUNK):
        values[start : start + CHUNK] = (values[start - 1] if start else 0) + prefixes(
            values[start : start + CHUNK]
        )
    return to_torch(np.moveaxis(values, 0, dim), result).reshape(input.shape)


EXPECTED = {"segment_reduce": segment_reduce, "group_reduce": group_reduce, "cumsum": cumsum}
