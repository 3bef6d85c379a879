"""Random calls for the fuzzer. Each kind has a module, with a `draw` and a `WEIGHT` among the kinds."""

import math

import torch
from samples import strided
from support import FLOATS, NUMBERS


def draw_size(rng):
    power = 2 ** rng.randint(1, 14)
    near_power, anything = power + rng.randint(-1, 1), int(2 ** rng.uniform(0, 17))
    return rng.choice([rng.randint(1, 9), rng.randint(1, 9), power, near_power, anything])


def draw_shape(rng, most_elements, may_be_empty):
    shape = [draw_size(rng) for _ in range(rng.choice([2, 1, 2, 3, 3, 0, 4, 5]))]
    while math.prod(shape) > most_elements:
        dim = rng.choice([dim for dim, size in enumerate(shape) if size > 1])
        shape[dim] = min(shape[dim] // 2, draw_size(rng))
    if shape and may_be_empty and rng.randrange(30) == 29:
        shape[rng.randrange(len(shape))] = 0
    return shape


def draw_order(rng, rank):
    return rng.sample(range(rank), rank) if rng.randrange(3) == 2 else range(rank)


def draw_strides(rng, shape):
    """Dense in some order of the dims, now and then padded, stepped, expanded or overlapping."""
    strides, span = [0] * len(shape), 1
    for dim in reversed(draw_order(rng, len(shape))):
        change = rng.choice(["none"] * 10 + ["padded", "stepped", "expanded", "overlapping"])
        strides[dim] = {"stepped": 2 * span, "expanded": 0, "overlapping": span // 2}.get(change, span)
        span = max(span, strides[dim] * shape[dim]) + (rng.randint(1, 16) if change == "padded" else 0)
    return tuple(strides)


def special_values(dtype):
    if dtype not in FLOATS:
        return [0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    limits = torch.finfo(dtype)
    positive = [0.0, 1.0, limits.max, limits.tiny, limits.tiny * limits.eps, math.inf]
    return [math.nan, *positive, *(-value for value in positive)]


def draw_normal(rng, dtype, shape):
    """Finite, in any layout."""
    input = strided(
        "sum", dtype, "cpu", shape, draw_strides(rng, shape), rng.choice([0, 0, rng.randint(1, 16)])
    )
    input.new_empty(0).set_(input.untyped_storage()).normal_()
    return input


def draw_input(rng, op, dtype, shape, length=1):
    offset = rng.choice([0, 0, 0, rng.randint(1, 16)])
    input = strided(op, dtype, "cpu", shape, draw_strides(rng, shape), offset, length)
    if dtype in NUMBERS and rng.randrange(3) == 2:
        stored = input.new_empty(0).set_(input.untyped_storage())
        values = torch.tensor(rng.sample(special_values(dtype), rng.randint(1, 3)), dtype=dtype)
        chosen = torch.rand(len(stored)) < rng.choice([1 / max(length, 2), 0.5, 1])
        stored[chosen] = values[torch.randint(len(values), (int(chosen.sum()),))]
    return input
