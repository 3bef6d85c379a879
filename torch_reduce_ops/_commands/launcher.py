"""Starts an unchanged script as Python itself would, and enters `invariant` or `audit` when it imports torch.

Usage: python launcher.py {run,strict,audit} {script,module} NAME [ARGS]

It is run by its path, since importing it from the package would import torch before the script does.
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


def _load(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"_torch_reduce_ops_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _free_the_scripts_globals() -> None:
    """Python is about to do so too, but only after the switch has gone off. A `__del__` may still compute."""
    sys.modules["__main__"] = ModuleType("__main__")
    gc.collect()


def _enter(mode: str, until_the_end: ExitStack) -> None:
    package = sys.modules[_PACKAGE.name]
    if mode == "audit":
        report = until_the_end.enter_context(package.audit())
        until_the_end.callback(print, report, flush=True)
    else:
        package.set_invariant(
            True, mode == "strict"
        )  # It stays on for the script's threads and exit handlers.
        atexit.register(_free_the_scripts_globals)


def _run_as_main(kind: str, name: str) -> None:
    """The module stays `__main__` after its body has run, so that its threads can pickle its classes."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_module_as_main: Any = vars(runpy)["_run_module_as_main"]  # What `python -m` calls.
    path = os.path.join(os.getcwd(), name)
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        run_module_as_main(name)
    elif pkgutil.get_importer(path):  # A folder or an archive with a __main__.py.
        sys.path.insert(0, path)
        run_module_as_main("__main__", alter_argv=False)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        source = Path(path).read_bytes()
        code = pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec", dont_inherit=True)
        exec(code, vars(main))


def main() -> None:
    _, mode, kind, *sys.argv = sys.argv
    sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).resolve().parent]
    sys.path.append(str(_PACKAGE.parent))  # For a checkout that is not installed.
    after_import = _load(_PACKAGE / "_core" / "after_import.py").after_import
    with ExitStack() as until_the_end:
        after_import(_PACKAGE.name, lambda: _enter(mode, until_the_end))
        after_import("torch", lambda: importlib.import_module(_PACKAGE.name))
        _run_as_main(kind, sys.argv[0])
        if mode == "audit":
            importlib.import_module(_PACKAGE.name)  # A script that never imports torch gets a report too.


if __name__ == "__main__":
    main()
