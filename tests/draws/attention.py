import torch
from support import ATTENTION, FLOATS

from . import draw_normal

WEIGHT = 1


def draw_mask(rng, dtype, shape):
    shape = [rng.choice([size, size, 1]) for size in shape]
    queries, keys = torch.arange(shape[2])[:, None], torch.arange(shape[3])
    first, width = torch.randint(shape[3], (*shape[:2], 1, 1)), rng.choice([3, 70, 1000])
    seen = (keys >= first) & (keys <= first + queries) & (keys > first + queries - width)
    seen = rng.choice(
        [seen, seen, torch.rand(shape) < rng.choice([0.02, 0.9]), (keys >= first).expand(shape)]
    )
    if rng.randrange(2):
        return seen
    dtype = rng.choice([dtype, torch.float32])
    added = draw_normal(rng, dtype, shape) * rng.randrange(2)
    return added.masked_fill(~seen, rng.choice([-torch.inf, torch.finfo(dtype).min]))


def draw(rng, most_elements):
    dtype = rng.choice(FLOATS)
    batch, key_heads, group = rng.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 3), (2, 2, 2)])
    queries, keys = (rng.choice([1, rng.randint(1, 20), rng.randint(60, 140)]) for _ in range(2))
    head_size, value_size = rng.choice([(8, 8), (8, 8), (3, 17), (24, 16)])
    if dtype == torch.float64:  # For the oracle's sake.
        queries, head_size, value_size = queries % 9 + 1, 3, 2
    shapes = (
        (group * key_heads, queries, head_size),
        (key_heads, keys, head_size),
        (key_heads, keys, value_size),
    )
    options = {
        "is_causal": rng.random() < 0.3,
        "scale": rng.choice([None, None, -0.7, 9.0]),
        "enable_gqa": True,
    }
    if rng.randrange(3):
        options["attn_mask"] = draw_mask(rng, dtype, (batch, group * key_heads, queries, keys))
    return ATTENTION, [draw_normal(rng, dtype, [batch, *shape]) for shape in shapes], options
