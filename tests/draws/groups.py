import math

import torch
from samples import DTYPES
from support import FLOATS, NUMBERS

from . import draw_input, draw_shape

WEIGHT = 2
OPS = [op for op in DTYPES if not op.startswith("arg")]


def draw(rng, most_elements):
    shape = draw_shape(rng, most_elements, True) or [rng.randint(1, 300)]
    dim = rng.choice([shape.index(max(shape)), rng.randrange(-len(shape), len(shape))])
    op = rng.choice(["cumsum", "cumsum", "sum", "sum", rng.choice(OPS), rng.choice(OPS)])
    reduction, length = op.removeprefix("cum"), shape[dim]
    dtype = rng.choice(DTYPES[reduction])
    options, groups = {"dim": dim}, rng.choice([0, 1, 2, 5, 40]) + (length > 0)
    groups = min(groups, max(1, most_elements * max(length, 1) // max(math.prod(shape), 1)))
    if op in ("cumsum", "sum", "nansum", "prod", "mean") and rng.randrange(3) == 0:
        options["dtype"] = rng.choice(FLOATS if dtype in FLOATS else NUMBERS)
    if op == "vector_norm":
        options["ord"] = rng.choice([1, 2, 2, math.inf])
    input = draw_input(rng, reduction, dtype, shape, length // max(groups, 1))
    if op == "cumsum":
        return op, [input], options
    # Powers of uniform numbers give anything from even groups to one with nearly everything.
    integers, skew = rng.choice([torch.int32, torch.int64]), rng.choice([1, 4, 30])
    if rng.randrange(2):
        index = (torch.rand(length) ** skew * groups).to(integers)
        return "group_reduce", [op, input, index, groups], options
    offsets = (torch.rand(groups + 1) ** skew * (length + 1)).to(integers).sort().values
    offsets[-1] = rng.choice([offsets[-1], length])
    return "segment_reduce", [op, input, offsets], options
