import math

import torch
from support import FLOATS

from . import draw_order, draw_shape

WEIGHT = 1


def draw(rng, most_elements):
    shape = draw_shape(rng, most_elements // 8, False) or [rng.randint(1, 300)]
    shape.sort()

    def laid_out(tensor):
        order = list(draw_order(rng, tensor.dim()))
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])

    logits = torch.randn(shape) * rng.choice([0, 1, 10, 1e4]) / 8
    logits[..., 1:].masked_fill_(torch.rand(shape)[..., 1:] < rng.choice([0, 0.9]), -math.inf)
    counters = [torch.randint(-(2**63), 2**63 - 1, shape[:-1]) >> rng.choice([0, 56]) for _ in range(2)]
    inputs = [laid_out(each) for each in (logits.to(rng.choice(FLOATS)), *counters)]
    return "sample", inputs, {"temperature": rng.choice([1.0, 0.7, 0.0, 30.0])}
