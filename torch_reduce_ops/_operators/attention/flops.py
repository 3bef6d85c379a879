"""Tells torch's `FlopCounterMode` what attention costs. It is imported along with that counter.

The counts are those that torch gives the same calls: two for each multiply-add, and nothing for the softmax.
The counter passes a formula the shapes of the call's tensors.
"""

import math
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula


@register_flop_formula(torch.ops.redux.scaled_dot_product_attention)
def _forward_flops(query: Size, key: Size, *others: Any, out_shape: Size, **options: Any) -> int:
    """Counts two products: the queries with the keys, and the probabilities with the values."""
    score_count = math.prod(out_shape[:-1]) * key[-2]
    return 2 * score_count * (query[-1] + out_shape[-1])


@register_flop_formula(torch.ops.redux._attention_backward)
def _backward_flops(query: Size, key: Size, value: Size, *others: Any, **options: Any) -> int:
    """Counts five products: the recomputed scores, and two gradients for each product of the forward pass."""
    score_count = math.prod(query[:-1]) * key[-2]
    return 2 * score_count * (3 * query[-1] + 2 * value[-1])
