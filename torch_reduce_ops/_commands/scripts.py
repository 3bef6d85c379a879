"""`run` and `audit`: an unchanged script, as Python itself would start it."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from .._integrations.switch import audit, set_invariant


def _start(argv: list[str], is_module: bool) -> None:
    """Its exit status, and any exception, pass through."""
    sys.argv = argv.copy()
    if is_module:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        return
    if not Path(argv[0]).exists():
        print(f"python -m torch_reduce_ops: there is no script {argv[0]}", file=sys.stderr)
        sys.exit(2)
    sys.path[0] = str(Path(argv[0]).resolve().parent)
    runpy.run_path(argv[0], run_name="__main__")


def run_script(argv: list[str], is_module: bool, strict: bool) -> None:
    set_invariant(True, strict)  # It stays on for the script's threads and exit handlers.
    _start(argv, is_module)


def audit_script(argv: list[str], is_module: bool) -> None:
    with audit() as report:
        try:
            _start(argv, is_module)
        finally:
            print(report, flush=True)
