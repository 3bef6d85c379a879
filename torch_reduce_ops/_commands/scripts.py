"""The commands `run` and `audit`, which replace this process with one that runs launcher.py."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn


def _interpreter_options() -> list[str]:
    """Returns the options that Python was given before `-m torch_reduce_ops`, such as `-u`."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    # `words` ends in `-m torch_reduce_ops`, which is removed. Python also takes `-mtorch_reduce_ops`, and
    # `-um torch_reduce_ops`, whose `-u` must be kept.
    if words[-1] == "torch_reduce_ops":
        words.pop()
    other_flags = words.pop().removesuffix("torch_reduce_ops").removesuffix("m")
    return [*words, other_flags] if other_flags.startswith("-") and other_flags != "-" else words


def launch(mode: str, allowed: list[str], argv: list[str], is_module: bool) -> NoReturn:
    """Runs the script or module `argv[0]` in a fresh interpreter. `mode` is "run", "strict" or "audit".

    This process has imported torch already, but a script may set variables that torch reads on import, such
    as `OMP_NUM_THREADS`.
    """
    if not is_module and not Path(argv[0]).exists():
        print(f"python -m torch_reduce_ops: there is no script {argv[0]}", file=sys.stderr)
        sys.exit(2)
    launcher = str(Path(__file__).with_name("launcher.py"))
    arguments = [launcher, mode, ",".join(allowed), "module" if is_module else "script", *argv]
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *arguments])
