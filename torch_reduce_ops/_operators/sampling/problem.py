"""The work that `sample` hands to a backend, and the constants of its noise."""

from __future__ import annotations

from typing import NamedTuple

import torch

WORDS = 4
"""One call of the generator, Philox4x32-10, gives this many 32-bit words. They serve neighbouring logits."""

LOG_COEFFICIENTS = -0.10188586, 0.15984096, -0.17132387, 0.19929057, -0.24982451, 0.33334112, -0.5000009, 1.0
"""The polynomial for log(1 + f) / f, highest degree first. Its relative error is at most 3.5e-7."""

LN2 = 0.6931472
SQRT_HALF_BITS = 0x3F3504F3  # The float32 nearest to sqrt(1/2).
LARGEST_UNIFORM = 1 - 2.0**-24
BAD_ROW = "redux::sample: a row of logits holds NaN or +inf, or only -inf"


class SampleProblem(NamedTuple):
    """Rows of contiguous logits, with one seed and one position each. The strides are in elements."""

    device: torch.device
    element: torch.dtype  # float16, bfloat16 or float32.
    rows: int
    width: int
    row_stride: int
    seed_stride: int
    position_stride: int
    temperature: float
