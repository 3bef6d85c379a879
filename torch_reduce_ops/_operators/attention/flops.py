"""Tells torch's `FlopCounterMode` what attention costs. It is imported along with that counter.

The counts are those that torch gives the same calls: two for each multiply-add, nothing for the softmax, and
no discount for hidden keys.
"""

import itertools
import math
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torch_reduce_ops._core.torch_private.compiler import has_values
from torch_reduce_ops._runtime.rules import OPERATORS, Operator


def _lengths(offsets: Tensor) -> list[int]:
    return [end - start for start, end in itertools.pairwise(offsets.tolist())]


def _packed_scores_per_head(call: Any) -> Any:
    """Counts the pairs of a query and a key. While a compiler traces, each sequence counts as the longest."""
    if not has_values(call.cu_seq_q):
        return (call.cu_seq_q.shape[0] - 1) * call.max_q * call.max_k
    key_counts = _lengths(call.cu_seq_k) if call.seqused_k is None else call.seqused_k.tolist()
    return sum(queries * keys for queries, keys in zip(_lengths(call.cu_seq_q), key_counts, strict=True))


def _flops(op: Operator[Any], *args: Any, out_val: Any, **kwargs: Any) -> Any:
    """Counts two products forward. Backward it counts five: the scores again, and two gradients for each."""
    call = op.bind(*args, **kwargs)
    is_forward = call.grad is None
    out = out_val[0] if is_forward else call.out
    if call.is_packed:
        score_count = out.shape[1] * _packed_scores_per_head(call)
    else:
        score_count = math.prod(out.shape[:-1]) * call.key.shape[-2]
    head_size, value_size = call.query.shape[-1], out.shape[-1]
    return 2 * score_count * (head_size + value_size if is_forward else 3 * head_size + 2 * value_size)


for _name in (
    "_scaled_dot_product_attention",
    "_varlen_attn",
    "_attention_gradients",
    "_varlen_attn_gradients",
):
    register_flop_formula(OPERATORS[_name].overloads, get_raw=True)(partial(_flops, OPERATORS[_name]))
