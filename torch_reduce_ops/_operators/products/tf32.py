"""When a float32 product uses TF32, the tensor cores' format that keeps 10 of float32's 23 fraction bits.

Each product operator has a private twin, such as `_tf32_linear`, that rounds its factors to TF32. Only the
covers of torch's products call those, and only where torch's flags allow it. `make_redirect` in
csrc/switch/redirect.cpp makes the same choice for the calls that do not enter Python.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor


def twin_name(name: str) -> str:
    return f"_tf32_{name.lstrip('_')}"


def operator_for(name: str, factor: Tensor) -> Any:
    """Returns our operator of this name, or its twin if torch's flags allow TF32 for this factor."""
    is_allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_twin = is_allowed and factor.dtype == torch.float32 and factor.device.type == "cuda"
    return getattr(torch.ops.redux, twin_name(name) if is_twin else name).default


def rounds_to_tf32(dtype: torch.dtype, depth: int) -> bool:
    """Returns whether a twin really rounds its factors. `depth` is the length of the shared dim.

    A product without a sum stays exact, as it does in torch. Rotary embeddings multiply positions by
    frequencies that way, and TF32 cannot tell neighbouring positions apart beyond 2048. NVIDIA's variable
    overrules torch's flags in plain torch, and so it does here.
    """
    return dtype == torch.float32 and depth > 1 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
