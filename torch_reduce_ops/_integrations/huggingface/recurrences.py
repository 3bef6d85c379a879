"""Our forms of the functions with which `transformers`' recurrent layers mix their tokens.

Each model's file has its own copy of these functions, with a chunked formula for a prefill and a stepwise one
for decoding. Here both are the same call of `gated_delta_rule`, whose state stays in float32. Each function
has the parameters of the one that it replaces, after the running `Mixer`.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_reduce_ops._operators.recurrence.functions import gated_delta_rule
from torch_reduce_ops._runtime.covers import Function

from .calls import notice
from .tokens import Tokens

_L2_NORM_EPS = 1e-6


class Mixer(NamedTuple):
    """A recurrent layer that is running."""

    layer: Any
    tokens: Tokens | None
    cached_states: list[Tensor]  # Only for Mamba-1, with one for each call of its recurrence.


def _where_flagged(tensor: Tensor, flags: Tensor | None, value: float) -> Tensor:
    """Fills the tokens that have a flag. In 5.27 a call's last few tokens may come in calls of their own."""
    if flags is None:
        return tensor
    if flags.shape[1] != tensor.shape[1]:
        notice(
            "transformers::recurrent_state", "assisted decoding cannot skip this padding. Use a batch of one"
        )
        return tensor
    return tensor.masked_fill(flags.to(tensor.device).view(*flags.shape, *[1] * (tensor.dim() - 2)), value)


def _recurrence(mixer: Mixer, *tensors: Any, scale: float, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs `gated_delta_rule` so that padding changes nothing, and each packed sequence starts from zero."""
    query, key, value, g, beta = (
        x.float() if x is not None and x.dtype == torch.float64 else x for x in tensors
    )
    if mixer.tokens is not None:
        is_padding = None if mixer.tokens.is_token is None else ~mixer.tokens.is_token
        g = _where_flagged(_where_flagged(g, is_padding, 0), mixer.tokens.starts, -math.inf)
        key = _where_flagged(key, is_padding, 0)
    if state is not None and state.dtype != torch.float32:
        notice(
            "transformers::recurrent_state", "its cache rounds the state. Fill the cache under invariant too"
        )
        state = state.float()
    return gated_delta_rule(query, key, value, g, beta, scale=scale, initial_state=state)


def _normalized(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Divides each head by its 2-norm, in one kernel that works in float32 and rounds once."""
    size = key.shape[-1]
    weight = key.new_full([size], size**-0.5, dtype=torch.promote_types(key.dtype, torch.float32))
    query, key = (
        torch.ops.redux.rms_norm.default(heads, [size], weight, _L2_NORM_EPS / size).to(heads.dtype)
        for heads in (query, key)
    )
    return query, key


def _delta_rule(
    mixer: Mixer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    dtype = query.dtype
    if use_qk_l2norm_in_kernel:
        query, key = _normalized(query, key)
    output, state = _recurrence(
        mixer, query, key, value, g, beta, scale=key.shape[-1] ** -0.5, state=initial_state
    )
    return output.to(dtype), state if output_final_state else None


def _time_steps(dt: Tensor, bias: Tensor | None, uses_softplus: bool) -> Tensor:
    steps = dt.float() if bias is None else dt.float() + bias.float()
    return F.softplus(steps) if uses_softplus else steps


def _with_skip_and_gate(output: Tensor, input: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    output = output if skip is None else output + input * skip.float()
    return output if gate is None else output * F.silu(gate)


def _mamba2(
    mixer: Mixer,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 0,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    """C is the query, and B the key. Mamba's state is the transpose of ours. The output is float32."""
    steps = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    earlier = None if initial_states is None else initial_states.mT
    output, state = _recurrence(
        mixer, C, B, hidden_states * steps[..., None], steps * A, None, scale=1.0, state=earlier
    )
    output = _with_skip_and_gate(output, hidden_states, None if D is None else D.view(len(D), -1), z)
    return (output, state.mT) if return_final_states else output


def _mamba2_step(
    mixer: Mixer,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """The model has expanded each head's numbers over its channels, and does not pass its `dt_limit` here."""
    output, final_state = _mamba2(
        mixer,
        *(hidden_states[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None]),
        D=None if D is None else D[:, :1].contiguous(),
        z=None if z is None else z[:, None],
        dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state,
        dt_softplus=dt_softplus,
        dt_limit=getattr(mixer.layer, "time_step_limit", None) or (0.0, math.inf),
        return_final_states=True,
    )
    state.copy_(final_state)
    return output[:, 0]  # type: ignore[no-any-return]


def _mamba1(
    mixer: Mixer,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    initial_state: Tensor | None = None,
    **_: Any,
) -> Any:
    """Each channel is a head with one column, and a decay for each row. The tokens are the last dim here."""
    input, steps = hidden_states.mT, _time_steps(dt.mT, delta_bias, delta_softplus)
    tensors = C.mT[:, :, None], B.mT[:, :, None], (input * steps)[..., None], steps[..., None] * A, None
    earlier = None if initial_state is None else initial_state[..., None]
    output, state = _recurrence(mixer, *tensors, scale=1.0, state=earlier)
    output = _with_skip_and_gate(output[..., 0], input, D, None if z is None else z.mT).mT
    return (output, state[..., 0]) if return_last_state else output


def _mamba1_prefill(mixer: Mixer, *args: Any, **kwargs: Any) -> Any:
    """`transformers` gives this function no state, and so forgets the cache when it takes several tokens."""
    kwargs["initial_state"] = mixer.cached_states.pop(0) if mixer.cached_states else None
    return _mamba1(mixer, *args, **kwargs)


def _mamba1_step(
    mixer: Mixer,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    tensors = hidden_states[..., None], dt[..., None], A, B[..., None], C[..., None]
    gate = None if z is None else z[..., None]
    output, final_state = _mamba1(mixer, *tensors, D, gate, dt_bias, dt_softplus, True, state)
    state.copy_(final_state)
    return output[..., 0]  # type: ignore[no-any-return]


def _depthwise(rows: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Convolves (batch, tokens, channels) as channels-last images, so that the result has that layout too."""
    images = rows.to(weight.dtype).contiguous()[:, None].permute(0, 3, 1, 2)
    return F.conv2d(images, weight[:, None, None], bias, padding=(0, padding), groups=len(weight))[:, :, 0].mT


def _activated(tensor: Tensor, activation: str | None, dtype: torch.dtype) -> Tensor:
    if activation in ("silu", "swish"):
        tensor = F.silu(tensor)
    elif activation is not None:
        tensor = sys.modules["transformers.activations"].ACT2FN[activation](tensor)
    return tensor.to(dtype)


def _causal_convolution(
    mixer: Mixer,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    rows, zeros = hidden_states.mT, weight.shape[-1] - 1
    if mixer.tokens is None:
        result = _depthwise(rows, weight, bias, zeros)[:, : rows.shape[1]]
    else:
        slots = mixer.tokens.slots((rows.shape[0], rows.shape[1]), zeros, rows.device)
        line = rows.flatten(0, 1).index_select(0, slots.sources).masked_fill(slots.is_zero[:, None], 0)
        result = (
            _depthwise(line[None], weight, bias, zeros)[0].index_select(0, slots.of_columns).view(rows.shape)
        )
    return _activated(result, activation, hidden_states.dtype).mT


def _convolution_step(
    mixer: Mixer,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    columns = torch.cat([conv_state, hidden_states], -1)
    conv_state.copy_(last_tokens(mixer.tokens, columns, conv_state.shape[-1]))
    inputs = columns[..., 1 - weight.shape[-1] - hidden_states.shape[-1] :].to(weight.dtype)
    result = F.conv1d(inputs, weight[:, None], bias, groups=len(weight))
    return _activated(result, activation, hidden_states.dtype)


def last_tokens(tokens: Tokens | None, columns: Tensor, count: int) -> Tensor:
    """Returns the last columns of a convolution's input that are not padding, after any zeros needed."""
    if tokens is None or tokens.is_token is None:
        return columns[..., -count:]
    is_token, _ = tokens.with_earlier_columns((len(columns), columns.shape[-1]), columns.device)
    is_kept, order = (tensor[:, None, -count:] for tensor in is_token.sort(stable=True))
    return columns.gather(-1, order.expand(-1, columns.shape[1], -1)).masked_fill(~is_kept, 0)


def _not_fused(*args: Any, **kwargs: Any) -> None:
    """Answers as `transformers` does without `mamba_ssm`, after which the layer calls the other functions."""


BY_NAME: dict[str, Function] = {
    "causal_conv1d_fn": _causal_convolution,
    "causal_conv1d_update": _convolution_step,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_selective_state_update": _mamba2_step,
    "mamba2_split_conv1d_scan_combined": _not_fused,
    "mamba_selective_scan": _mamba1_prefill,
    "mamba_selective_state_update": _mamba1_step,
    "mamba_inner_fn": _not_fused,
}
