"""`run` and `audit`: hands the process over to launcher.py."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn


def _interpreter_options() -> list[str]:
    """Those that came before `-m torch_reduce_ops`, such as `-u`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    # The `m` is a word of its own, or ends a word of several options, or has the package's name behind it.
    last = (
        options.pop()
        if sys.orig_argv[-len(sys.argv)] == "torch_reduce_ops"
        else sys.orig_argv[-len(sys.argv)]
    )
    joined = last.removesuffix("torch_reduce_ops").removesuffix("m")
    return options if joined == "-" or not joined.startswith("-") else [*options, joined]


def launch(mode: str, argv: list[str], is_module: bool) -> NoReturn:
    """This process has imported torch already. A script may set variables that torch reads on import, such
    as `OMP_NUM_THREADS`, so it gets a fresh interpreter."""
    if not is_module and not Path(argv[0]).exists():
        print(f"python -m torch_reduce_ops: there is no script {argv[0]}", file=sys.stderr)
        sys.exit(2)
    launcher = str(Path(__file__).with_name("launcher.py"))
    arguments = [launcher, mode, "module" if is_module else "script", *argv]
    os.execv(sys.executable, [sys.executable, *_interpreter_options(), *arguments])
