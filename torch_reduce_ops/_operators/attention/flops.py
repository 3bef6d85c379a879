"""Tells torch's `FlopCounterMode` what attention costs. It is imported along with that counter.

The counts are those that torch gives the same calls: two for each multiply-add, nothing for the softmax, and
no discount for hidden keys. A packed call counts each query as seeing `max_k` keys, since the lengths are on
the device. The counter passes a formula the shapes of the call's tensors.
"""

import math
from functools import partial
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from torch_reduce_ops._runtime.rules import OPERATORS, Operator


def _flops(op: Operator[Any], *args: Any, out_shape: Any, **kwargs: Any) -> int:
    """Counts two products forward. Backward it counts five: the scores again, and two gradients for each."""
    call = op.bind(*args, **kwargs)
    out = out_shape[0] if call.out is None else call.out
    score_count = math.prod(out[:-1]) * (call.max_k if call.is_packed else call.key[-2])
    head_size, value_size = call.query[-1], out[-1]
    return int(
        2 * score_count * (head_size + value_size if call.out is None else 3 * head_size + 2 * value_size)
    )


for _name in (
    "_scaled_dot_product_attention",
    "_varlen_attn",
    "_attention_gradients",
    "_varlen_attn_gradients",
):
    register_flop_formula(OPERATORS[_name].overloads)(partial(_flops, OPERATORS[_name]))
