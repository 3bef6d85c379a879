"""The operators inside torch's own machinery: its operators, its compiler, and several ranks."""

from __future__ import annotations

import importlib
from functools import cache

import torch

from .._backends.gpu import why_no_gpu
from .._core.after_import import after_import
from .._runtime.registration import before_each_trace

KNOWN_INDUCTORS = tuple(f"2.{minor}." for minor in range(11, 17))


def _fuse_under_inductor() -> None:
    if torch.__version__.startswith(KNOWN_INDUCTORS) and why_no_gpu() is None:
        importlib.import_module(".inductor", __name__).fuse()


@cache
def prepare_inductor() -> None:
    """Called once one of our operators may be compiled. Until then, Inductor stays as it is."""
    after_import("torch._inductor.compile_fx", _fuse_under_inductor)


def follow_torchs_imports() -> None:
    """Those parts of torch take seconds to import, so that is left to the program."""
    after_import("torch.distributed.tensor", lambda: importlib.import_module(".dtensor", __name__))
    after_import("torch.utils.flop_counter", lambda: importlib.import_module(".flops", __name__))
    before_each_trace(prepare_inductor)
