"""Prints the relative errors of `gated_delta_rule` and of flash-linear-attention (FLA), against float64.

Usage: python -m benchmarks.linear_attention_errors      (it needs a GPU and `fla-core`)
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .compare import Function
from .linear_attention import fla, operands, ours, with_backward

_CHUNK_TOKENS, _HEADS = 256, 32


def by_chunks(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Computes the gated delta rule by solving for a chunk's updates at once, which is quick in float64."""
    *vectors, g, beta, state = tensors
    chunks = (x.transpose(1, 2).split(_CHUNK_TOKENS, 2) for x in (*vectors, g[..., None], beta[..., None]))
    outputs = []
    for query, key, value, log, strength in zip(*chunks, strict=True):
        total = log.cumsum(2)
        decays = (total - total.mT).tril().exp().tril()
        errors = value - total.exp() * key @ state
        updates = torch.linalg.solve_triangular(
            strength * key @ key.mT * decays, strength * errors, upper=False, unitriangular=True
        )
        outputs.append(total.exp() * query @ state + (query @ key.mT * decays) @ updates)
        state = total[:, :, -1:].exp() * state + (key * (total[:, :, -1:] - total).exp()).mT @ updates
    return torch.cat(outputs, 2).transpose(1, 2) * vectors[0].shape[3] ** -0.5, state


def _with_gradients(function: Function, tensors: list[Tensor]) -> list[Tensor]:
    return [function(*tensors)[0], *with_backward(function, *tensors)]


def main() -> None:
    contenders: dict[str, Function] = {"ours": ours, "FLA": partial(fla, "chunk")}
    print("tokens, kernel: the result, and the gradients of query, key, value, g and beta")
    for tokens in (1024, 32768):
        tensors = operands(1, tokens, _HEADS, 128, torch.device("cuda"))
        # The heads remember from about 2 to about 16,000 tokens.
        tensors[3] *= torch.logspace(-3, 1, _HEADS, device="cuda")
        exact = _with_gradients(by_chunks, [tensor.double() for tensor in tensors])
        for name, function in contenders.items():
            pairs = zip(_with_gradients(function, tensors), exact, strict=True)
            errors = (f"{(got - wanted).norm() / wanted.norm():.1e}" for got, wanted in pairs)
            print(f"{tokens}, {name}:", *errors, flush=True)


if __name__ == "__main__":
    main()
