"""Scatters, one place at a time, as docs/groups.md writes them."""

import numpy as np
import torch

from .common import fixed_order, to_numpy, to_torch


@np.errstate(all="ignore")
def scatter_reduce(target, dim, index, values, reduce="sum", include_self=True, scale=1):
    """With the shapes of torch's `scatter_reduce`, whose index has an entry for each value."""
    wide = np.float64 if target.dtype == torch.float64 else np.float32
    result, index, values = (np.moveaxis(to_numpy(each), dim, -1) for each in (target, index, values))
    result, values = result.astype(wide), values.astype(wide) * wide(scale)
    combine, identity = (np.multiply, 1) if reduce == "prod" else (np.add, 0)
    for line in np.ndindex(index.shape[:-1]):
        for place in np.unique(index[line]):
            members = values[line][np.flatnonzero(index[line] == place)]
            total = fixed_order(members[None], combine, identity)[0]
            total = combine(result[line][place], total) if include_self else total
            result[line][place] = total / wide(len(members) + include_self) if reduce == "mean" else total
    return to_torch(np.moveaxis(result, -1, dim), target.dtype)


def index_reduce(target, dim, index, values, *options):
    """With the shapes of torch's `index_add`, whose index has an entry for each slice."""
    shape = [-1 if at == dim else 1 for at in range(values.dim())]
    return scatter_reduce(target, dim, index.view(shape).expand(values.shape), values, *options)


def last_writes(index, dim, size):
    places = np.moveaxis(to_numpy(index) % size, dim, -1)
    result = np.empty(places.shape, np.int64)
    for line in np.ndindex(places.shape[:-1]):
        last = {place: position for position, place in enumerate(places[line])}
        result[line] = [last[place] for place in places[line]]
    return torch.from_numpy(np.moveaxis(result, -1, dim).copy())
