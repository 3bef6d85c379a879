import math

import torch
from support import FLOATS

from . import draw_input, draw_normal

WEIGHT = 1


def draw(rng, most_elements):
    dtype, is_packed = rng.choice(FLOATS[:3]), rng.randrange(3) == 0
    rows = rng.choice([1, 7, 8, 16, 33, 64, 128, 256, rng.randint(1, 140)])
    columns = rng.choice([1, 8, 31, 32, 64, rng.randint(1, 70)])
    sizes = [1 if is_packed else rng.randint(1, 3), rng.choice([0, 1, 1, 2, 15, 16, 17, rng.randint(1, 70)])]
    sizes += rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rows, columns
    # The oracle takes a step for each token and row, and Triton's interpreter one for each 16 columns too.
    while math.prod(sizes) > most_elements or sizes[1] * sizes[4] > most_elements // 150:
        sizes[rng.choice([index for index, size in enumerate(sizes) if size > 1])] //= 2
    batch, tokens, heads, sharing, rows, columns = sizes
    has_special_values = rng.randrange(4) == 0

    def operand(*shape, dtype=dtype, change=lambda stored: stored):
        if has_special_values and rng.randrange(2):
            return draw_input(rng, "sum", dtype, shape, math.prod(shape))
        tensor = draw_normal(rng, dtype, shape)
        change(tensor.new_empty(0).set_(tensor.untyped_storage()))
        return tensor

    per_head = batch, tokens, heads * sharing
    query, key = (operand(batch, tokens, heads, rows, change=lambda x: x.div_(rows**0.5)) for _ in range(2))
    steepness = rng.choice([0.01, 1, 30])
    g = operand(
        *per_head,
        *[rows] * rng.randrange(2),
        dtype=rng.choice([dtype, torch.float32]),
        change=lambda x: x.sub_(1.5).mul_(steepness),
    )
    tensors = [query, key, operand(*per_head, columns), g]
    tensors += [operand(*per_head, change=torch.Tensor.sigmoid_)] * (rng.randrange(3) > 0)
    options, sequences = {"scale": rng.choice([None, 1.0, -0.3])}, batch
    if is_packed:
        sequences = rng.randint(1, 4)
        offsets = sorted(rng.choice([0, tokens, rng.randint(0, tokens)]) for _ in range(sequences + 1))
        options["cu_seqlens"] = torch.tensor(offsets, dtype=rng.choice([torch.int32, torch.int64]))
    if rng.randrange(2):
        options["initial_state"] = operand(sequences, heads * sharing, rows, columns, dtype=torch.float32)
    return "gated_delta_rule", tensors, options
