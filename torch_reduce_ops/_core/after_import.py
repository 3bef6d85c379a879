"""Runs something as soon as a module of torch has been imported, without importing it for that."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Follower(MetaPathFinder):
    def __init__(self, leader: str, follower: Callable[[], object]) -> None:
        self._leader, self._follower, self._searching = leader, follower, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._leader or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                self._follower()

            spec.loader.exec_module = execute_both  # type: ignore[method-assign]
        return spec


def after_import(leader: str, follower: Callable[[], object]) -> None:
    if leader in sys.modules:
        follower()
    else:
        sys.meta_path.insert(0, _Follower(leader, follower))
