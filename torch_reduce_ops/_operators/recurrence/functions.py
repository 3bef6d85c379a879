"""The public function `gated_delta_rule`. It checks its arguments' types, and calls the operator."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_number, as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operators)


@public
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns linear attention's output and final state. Cutting a sequence at any token changes no bit.

    For each token, the state `S` becomes `S * exp(g)`, and then `S + outer(key, u)`. The update `u` is
    `(value - key @ S) * beta`, or just `value` without `beta`, which is Mamba-2's recurrence. The output is
    `(query @ S) * scale`. Each tensor may be float16, bfloat16 or float32, and the arithmetic is in float32.

    Args:
        query: A tensor of shape `(batch, tokens, heads, key_size)`.
        key: A tensor of the same shape.
        value: A tensor of shape `(batch, tokens, value_heads, value_size)`. `value_heads` is a multiple of
            `heads`, and neighbouring value heads share a query and a key.
        g: The log of the decay, of shape `(batch, tokens, value_heads)`. With a last dim of `key_size` more,
            each row of the state has a decay of its own.
        beta: The strength of each update, of shape `(batch, tokens, value_heads)`.
        scale: The output's factor. By default it is `key_size ** -0.5`.
        initial_state: float32 states of shape `(sequences, value_heads, key_size, value_size)`, such as an
            earlier call's final ones. By default they are zeros.
        cu_seqlens: For sequences that are packed into a batch of 1, the offset at which each starts, followed
            by the end of the last. Otherwise each sample is one sequence.

    Returns:
        The output, with the shape and dtype of `value`, and the float32 final states.

    Raises:
        RuntimeError: If the shapes do not suit each other, or on the CPU if the offsets decrease.
        IndexError: On the CPU, if the offsets leave the input. On a GPU, bad offsets trip an assertion.
        TypeError: If a dtype is not one of those above.

    Example:
        >>> q, k, v = torch.randn(3, 1, 10, 2, 16) / 4
        >>> g, beta = -torch.rand(1, 10, 2), torch.rand(1, 10, 2)
        >>> output, _ = redux.gated_delta_rule(q, k, v, g, beta)
        >>> _, state = redux.gated_delta_rule(*(x[:, :9] for x in (q, k, v, g, beta)))
        >>> last, _ = redux.gated_delta_rule(*(x[:, 9:] for x in (q, k, v, g, beta)), initial_state=state)
        >>> torch.equal(last, output[:, 9:])
        True
    """
    op = "gated_delta_rule"
    output, final_state = torch.ops.redux.gated_delta_rule.default(
        as_tensor(op, "query", query),
        as_tensor(op, "key", key),
        as_tensor(op, "value", value),
        as_tensor(op, "g", g),
        as_optional_tensor(op, "beta", beta),
        None if scale is None else as_number(op, "scale", scale, "a number or None"),
        as_optional_tensor(op, "initial_state", initial_state),
        as_optional_tensor(op, "cu_seqlens", cu_seqlens),
    )
    return output, final_state
