"""Starts an unchanged script as Python itself would, and enters `invariant` or `audit` when it imports torch.

Usage: python launcher.py {run,strict,audit} ALLOWED {script,module} NAME [ARGS]

scripts.py runs this file by its path, since importing it from the package would import torch before the
script does. `run` turns `invariant` on, `strict` does so with `strict=True`, and `audit` reports at exit.
ALLOWED holds the names for `allow`, with commas between them.
"""

from __future__ import annotations

import atexit
import builtins
import gc
import importlib
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = Path(__file__).parents[1]


def _import_by_path(path: Path) -> Any:
    """Imports one of the package's files without importing the package."""
    spec: Any = importlib.util.spec_from_file_location(f"_torch_reduce_ops_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _free_the_scripts_globals() -> None:
    """Frees the script's objects while `invariant` is still on, since a `__del__` may compute.

    Python frees them at exit too, but only after `invariant` has been turned off.
    """
    sys.modules["__main__"] = ModuleType("__main__")
    gc.collect()


def _enter(mode: str, allowed: list[str], exit_stack: ExitStack) -> None:
    """Turns the mode on. `exit_stack` closes when the script's body has run."""
    package = sys.modules[_PACKAGE.name]
    if mode == "audit":
        report = exit_stack.enter_context(package.audit())
        exit_stack.callback(print, report, flush=True)
    else:
        # It is never turned off, so that it holds for the script's threads and exit handlers too.
        package.set_invariant(True, strict=mode == "strict", allow=allowed)
        atexit.register(_free_the_scripts_globals)


def _run_as_main(name: str, is_module: bool) -> None:
    """Runs a script as `python NAME` would, or a module as `python -m NAME` would.

    Unlike with `runpy.run_path`, it stays `__main__` after its body has run, so that its threads can still
    pickle its classes.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_module_as_main: Any = vars(runpy)["_run_module_as_main"]  # What `python -m` calls.
    path = os.path.join(os.getcwd(), name)
    if is_module:
        sys.path.insert(0, os.getcwd())
        run_module_as_main(name)
    elif pkgutil.get_importer(path):  # A folder or an archive with a __main__.py.
        sys.path.insert(0, path)
        run_module_as_main("__main__", alter_argv=False)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        source = Path(path).read_bytes()
        # `read_code` loads a compiled .pyc file, and returns None for anything else.
        code = pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec", dont_inherit=True)
        exec(code, vars(main))


def main() -> None:
    _, mode, allowed, script_or_module, *sys.argv = sys.argv
    # Python has put this file's folder on the path, where it could hide a module of the script's.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    sys.path.append(str(_PACKAGE.parent))  # For a checkout that is not installed.
    after_import = _import_by_path(_PACKAGE / "_core" / "after_import.py").after_import
    with ExitStack() as exit_stack:
        after_import(_PACKAGE.name, lambda: _enter(mode, allowed.split(","), exit_stack))
        after_import("torch", lambda: importlib.import_module(_PACKAGE.name))
        _run_as_main(sys.argv[0], is_module=script_or_module == "module")
        if mode == "audit":
            importlib.import_module(_PACKAGE.name)  # A script that never imports torch gets a report too.


if __name__ == "__main__":
    main()
