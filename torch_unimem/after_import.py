"""Runs a function once a module has been imported, without importing it."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.waiting:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                for call in self.waiting[name]:
                    call(module)

            loader.exec_module = execute_then_call
        return spec


_watcher = _Watcher()


def after_import(name: str, call: Callable[[ModuleType], None]) -> None:
    """Call `call` with a module, now if it is loaded. Some take seconds to import."""
    if name in sys.modules:
        call(sys.modules[name])
        return
    _watcher.waiting.setdefault(name, []).append(call)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
