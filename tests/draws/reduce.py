import math

from oracle.reduce import BITWISE
from samples import OPS_AND_DTYPES
from support import FLOATS, NUMBERS

from . import draw_input, draw_shape

WEIGHT = 7
TAKE_EMPTY_DIMS = (*BITWISE, "sum", "nansum", "prod", "mean", "any", "all")


def draw(rng, most_elements):
    op, dtype = rng.choice(OPS_AND_DTYPES)
    shape = draw_shape(rng, most_elements, op in TAKE_EMPTY_DIMS)
    rank = max(len(shape), 1)
    dims = [dim - rng.choice([0, rank]) for dim in rng.sample(range(rank), rng.randint(1, rank))]
    dim = rng.choice([dims[0]] * 4 + [None] + ([] if op.startswith("arg") else [dims, dims, []]))
    options = {"dim": dim, "keepdim": rng.choice([False, True])}
    if op == "vector_norm":
        options["ord"] = rng.choice([2, 1, math.inf])
    if op in ("sum", "nansum", "prod", "mean", "vector_norm") and rng.randrange(5) == 4:
        # A float out of an integer's range has no defined conversion.
        wider = [each for each in FLOATS if each.itemsize > dtype.itemsize] or [dtype]
        options["dtype"] = rng.choice(
            wider if op == "vector_norm" else FLOATS if dtype in FLOATS else NUMBERS
        )
    reduced = [dim] if isinstance(dim, int) else dim or range(rank)
    length = math.prod(shape[each] for each in reduced if shape)
    return op, [draw_input(rng, op, dtype, shape, length)], options
