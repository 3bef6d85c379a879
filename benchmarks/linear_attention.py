"""`gated_delta_rule` against flash-linear-attention (FLA), alone and inside a model. It needs `fla-core`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_reduce_ops

from .compare import Function, Times, on_backends, time_case, with_ratios
from .model import random_language_model, training_step
from .whole_models import Step, infer, time_in_turns

# These give the batch, the tokens, the heads and their size. The kernel was not tuned on the last two.
_PREFILLS = [(1, 8192, 32, 128), (8, 1024, 32, 128), (3, 3000, 48, 128), (1, 20000, 16, 128)]
_DECODING_BATCHES = 1, 16, 64, 200
# These are the sizes of Qwen3.5-9B. It has 32 layers, and three in every four are recurrent.
_QWEN = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 32000,
}


def operands(batch: int, tokens: int, heads: int, size: int, device: torch.device) -> list[Tensor]:
    """Returns query, key, value, g, beta and an initial state."""
    query, key, value = torch.randn(3, batch, tokens, heads, size, device=device)
    query, key = (torch.nn.functional.normalize(tensor, dim=-1) for tensor in (query, key))
    g, beta = torch.rand(2, batch, tokens, heads, device=device)
    state = torch.randn(batch, heads, size, size, device=device)
    return [query.bfloat16(), key.bfloat16(), value.bfloat16(), -g / 8, beta.bfloat16(), state]


def ours(*tensors: Tensor) -> Any:
    return torch_reduce_ops.gated_delta_rule(*tensors[:5], initial_state=tensors[5])


def fla(name: str, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Any:
    from fla.ops import gated_delta_rule

    function = getattr(gated_delta_rule, f"{name}_gated_delta_rule")
    return function(query, key, value, g=g, beta=beta, initial_state=state, output_final_state=True)


def with_backward(function: Function, *tensors: Tensor) -> Any:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:5]]
    return torch.autograd.grad(function(*leaves, tensors[5])[0], leaves, tensors[2])


def operator_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    prefill, step = (
        on_backends(ours, backends) | {"FLA": partial(fla, name)} for name in ("chunk", "fused_recurrent")
    )
    training: dict[str, Function] = on_backends(partial(with_backward, ours), backends)
    groups = {
        "forward": (prefill, _PREFILLS),
        "with backward": (training | {"FLA": partial(with_backward, prefill["FLA"])}, _PREFILLS),
        "decode": (step, [(batch, 1, 32, 128) for batch in _DECODING_BATCHES]),
    }
    times: Times = {}
    for title, (contenders, cases) in groups.items():
        rows: Times = {}
        for sizes in cases:
            if re.search(wanted, case := "{}x{}, {} heads of {}: ".format(*sizes) + title):
                rows |= time_case(case, partial(operands, *sizes, device), contenders)
        times |= with_ratios(rows, backends, title) if rows else {}
    return times


@contextmanager
def _without_fla(model: Any) -> Iterator[None]:
    """Makes a model use `transformers`' own formulas, which its functions hold as `__wrapped__`."""
    file = sys.modules[type(model).__module__]
    names = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    with mock.patch.multiple(file, **{name: getattr(file, name).__wrapped__ for name in names}):
        yield


def _model_steps(device: torch.device) -> Iterator[tuple[str, Any, Step]]:
    """Yields each case's name, model and step. Each step of decoding makes the cache a token longer."""
    tokens = torch.randint(_QWEN["vocab_size"], (1, 8192), device=device)
    for layers in (4, 32):
        model = random_language_model("qwen3_5_text", _QWEN | {"num_hidden_layers": layers}, device)
        if layers == 4:  # With all the layers, plain `transformers` has too little memory to train.
            yield "4 layers: prefill 1x8192", model, partial(infer, model, tokens)
            yield "4 layers: prefill 8x1024", model, partial(infer, model, tokens.view(8, -1))
            yield "4 layers: train on 1x8192", model, partial(training_step, model, tokens)
        for batch in (1, 32):
            cached = partial(model, past_key_values=infer(model, tokens.view(32, -1)[:batch]).past_key_values)
            yield f"{layers} layers: decode {batch}", model, partial(infer, cached, tokens[:, :batch].T)


def model_times(backends: Sequence[str], device: torch.device, wanted: str) -> Times:
    times: Times = {}
    for case, model, step in _model_steps(device):
        if re.search(wanted, case):
            ways = {"torch": partial(_without_fla, model), "FLA": nullcontext}
            # cuDNN would plan its attention anew for each length of the cache.
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if "decode" in case else nullcontext():
                times[case] = time_in_turns(step, (*backends, *ways), device, ways)
            print(f"  {case}: {times[case]}", file=sys.stderr, flush=True)
    return with_ratios(times, backends, "Qwen3.5")
