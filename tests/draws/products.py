import math

import torch
from support import FLOATS

from . import draw_input, draw_normal, draw_size

WEIGHT = 1


def draw(rng, most_elements):
    dtype = rng.choice(FLOATS)
    batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2, 3]))]
    sizes = [draw_size(rng) * (rng.randrange(40) > 0) for _ in range(3)]
    # The oracle takes a step for each element of the shared dim, and float64 one for each product.
    sizes[1] = min(sizes[1], rng.randint(200, 300))
    while math.prod(batch + [max(each, 1) for each in sizes]) > most_elements // (
        16 if dtype == torch.float64 else 1
    ):
        sizes[sizes.index(max(sizes))] //= 2
    rows, depth, columns = sizes

    def operand(shape):  # The model of the tensor cores takes only finite values.
        return (
            draw_normal(rng, dtype, shape)
            if dtype.itemsize == 2
            else draw_input(rng, "sum", dtype, shape, 9 * depth)
        )

    def leading():
        return [rng.choice([size, size, 1]) for size in batch][rng.randint(0, len(batch)) :]

    left = operand([depth] if rng.randrange(8) == 0 else [*leading(), rows, depth])
    if rng.randrange(2):
        return (
            "matmul",
            [left, operand([depth] if rng.randrange(8) == 0 else [*leading(), depth, columns])],
            {},
        )
    bias = rng.choice([None, [columns], [columns], [], [*left.shape[:-1], columns]])
    return "linear", [left, operand([columns, depth])], {} if bias is None else {"bias": operand(bias)}
