"""Tells a user at a terminal why a call takes seconds, so that a first call does not look like a hang."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import Timer

LONG_WAIT_SECONDS = 1.5


@cache
def _announce_once() -> None:
    if sys.stderr and sys.stderr.isatty():
        message = "compiling GPU kernels, at up to a few seconds each. Later runs will find them on disk."
        print(f"torch_reduce_ops: {message}", file=sys.stderr, flush=True)


@contextmanager
def announcing_a_long_wait() -> Iterator[None]:
    """Prints a line, once in a process, if its body compiles for a long time."""
    timer = Timer(LONG_WAIT_SECONDS, _announce_once)
    with suppress(RuntimeError):  # From Python 3.12 on, no thread can start while the process exits.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
