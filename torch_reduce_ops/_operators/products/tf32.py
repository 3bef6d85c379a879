"""Decides when a float32 product uses TF32, the tensor cores' format that keeps 10 of the 23 fraction bits.

Each product operator is registered a second time as a private *TF32 operator*, such as `_tf32_linear`, which
rounds its factors to TF32. Under `invariant`, torch's products call that one where torch's flags allow TF32.
csrc/switch/redirect.cpp makes the same choice for the calls that do not enter Python.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor


def tf32_name(name: str) -> str:
    """Returns the name of an operator's TF32 operator."""
    return f"_tf32_{name.lstrip('_')}"


def operator_for(name: str, factor: Tensor) -> Any:
    """Returns our operator of this name, or its TF32 operator if torch's flags allow TF32 for this factor."""
    is_allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    uses_tf32 = is_allowed and factor.dtype == torch.float32 and factor.device.type == "cuda"
    return getattr(torch.ops.redux, tf32_name(name) if uses_tf32 else name).default


def rounds_to_tf32(dtype: torch.dtype, depth: int) -> bool:
    """Returns whether a TF32 operator really rounds its factors. `depth` is the length of the shared dim.

    With a depth of 1 the product stays exact, as it does in torch. Rotary embeddings multiply positions by
    frequencies that way, and TF32 cannot tell neighbouring positions apart beyond 2048. The environment
    variable NVIDIA_TF32_OVERRIDE=0 turns TF32 off whatever torch's flags say, as in plain torch.
    """
    return dtype == torch.float32 and depth > 1 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
