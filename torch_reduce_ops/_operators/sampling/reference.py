"""`sample` in plain torch operators. Unsigned 32-bit words are held in int64 tensors."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._backends.reference import view_as
from torch_reduce_ops._core.fused import fma32
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program

from .problem import BAD_ROW, LARGEST_UNIFORM, LN2, LOG_COEFFICIENTS, SQRT_HALF_BITS, WORDS, SampleProblem

_LOW_WORD = 0xFFFFFFFF


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the low and the high word of 64 bits."""
    return value & _LOW_WORD, (value >> 32) & _LOW_WORD


def _random_words(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """Returns a word of Philox4x32-10 for each logit. `seeds` and `positions` have the shape (rows, 1)."""
    groups = torch.arange(ceil_div(width, WORDS), device=seeds.device)
    counter, (key_low, key_high) = (*_halves(groups), *_halves(positions)), _halves(seeds)
    for _ in range(10):
        (low0, high0), (low2, high2) = _halves(counter[0] * 0xD2511F53), _halves(counter[2] * 0xCD9E8D57)
        counter = high2 ^ counter[1] ^ key_low, low2, high0 ^ counter[3] ^ key_high, low0
        key_low, key_high = (key_low + 0x9E3779B9) & _LOW_WORD, (key_high + 0xBB67AE85) & _LOW_WORD
    return torch.stack(counter, -1).flatten(1)[:, :width]


def _log(x: Tensor, x_minus_one: Tensor) -> Tensor:
    """Returns log(x), for x = 2^n * (1 + f). Where n is 0, f is `x_minus_one`, which may be more precise."""
    bits = x.view(torch.int32)
    n = (bits - SQRT_HALF_BITS) >> 23
    f = torch.where(n == 0, x_minus_one, (bits - (n << 23)).view(torch.float32) - 1)
    first, *others = x.new_tensor(LOG_COEFFICIENTS)
    polynomial = first
    for coefficient in others:
        polynomial = fma32(f, polynomial, coefficient)
    return fma32(f, polynomial, n.float() * LN2)


def _sample(problem: SampleProblem, logits: Tensor, seeds: Tensor, positions: Tensor, out: Tensor) -> None:
    rows, width = problem.rows, problem.width
    words = _random_words(
        view_as(seeds, torch.int64, (rows, 1), (problem.seed_stride, 1)),
        view_as(positions, torch.int64, (rows, 1), (problem.position_stride, 1)),
        width,
    )
    uniform = ((words.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
    exponential = -_log(1 - uniform, -uniform)
    scores = view_as(logits, problem.element, (rows, width), (problem.row_stride, 1)).float()
    scores = scores - _log(exponential, exponential - 1) * problem.temperature
    best = scores.amax(1, keepdim=True)
    if not best.isfinite().all():
        raise RuntimeError(BAD_ROW)
    out.view(rows).copy_((scores == best).byte().argmax(1))


def plan(problem: SampleProblem) -> Program:
    return Program.of_one_step("gumbel", partial(_sample, problem), "logits", "seeds", "positions", "out")
