"""Connects our operators to the rest of torch.

`switch/` sends torch's own operators to ours, and `huggingface/` does so for the attention of `transformers`.
`difference/` finds where two runs part, and `ranks/` accumulates gradients across processes.

This module attaches our support for DTensor, the FLOP counter and Inductor. Each of those three takes seconds
to import, so its support is attached only once the user's program has imported it.
"""

from __future__ import annotations

import importlib
from functools import cache
from pathlib import Path

import torch

from .._backends.gpu import why_no_gpu
from .._core.after_import import after_import
from .._runtime.registration import before_each_trace

# The versions of torch whose Inductor has passed the tests of inductor.py.
KNOWN_INDUCTORS = tuple(f"2.{minor}." for minor in range(11, 17))


def import_from_every_kind(module: str) -> None:
    """Imports the module or package of this name from each folder of `_operators/` that has one."""
    for kind in sorted(Path(__file__).parents[1].glob("_operators/*/")):
        if (kind / f"{module}.py").exists() or (kind / module).is_dir():
            importlib.import_module(f".._operators.{kind.name}.{module}", __name__)


def _fuse_under_inductor() -> None:
    if torch.__version__.startswith(KNOWN_INDUCTORS) and why_no_gpu() is None:
        importlib.import_module(".inductor", __name__).fuse()


@cache
def prepare_inductor() -> None:
    """Lets Inductor fuse our reductions. Inductor is left unchanged until one of ours may be compiled."""
    after_import("torch._inductor.compile_fx", _fuse_under_inductor)


def follow_torchs_imports() -> None:
    """Arranges for each integration to be set up when the program first uses that part of torch."""
    after_import("torch.distributed.tensor", lambda: import_from_every_kind("sharding"))
    after_import("torch.utils.flop_counter", lambda: import_from_every_kind("flops"))
    before_each_trace(prepare_inductor)
