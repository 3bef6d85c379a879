"""Runs a callback as soon as a module has been imported, without importing that module.

_commands/launcher.py loads this file by its path before torch is imported, so it must import nothing of ours.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ImportHook(MetaPathFinder):
    """Lets Python's other finders find one module, and makes its loader run the callback after its body."""

    def __init__(self, module_name: str, callback: Callable[[], object]) -> None:
        self._module_name, self._callback = module_name, callback
        self._is_searching = False  # The search below asks this finder too.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._module_name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call_back(module: ModuleType) -> None:
                execute(module)
                self._callback()

            spec.loader.exec_module = execute_then_call_back  # type: ignore[method-assign]
        return spec


def after_import(module_name: str, callback: Callable[[], object]) -> None:
    """Calls `callback` when the named module has been imported, or at once if it already has been."""
    if module_name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(module_name, callback))
