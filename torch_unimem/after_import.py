"""Runs a function once a module has been imported, without importing it."""

import importlib.abc
import importlib.machinery
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._asking: set[tuple[str, int]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        asking = name, threading.get_ident()
        if name not in self.waiting or asking in self._asking:
            return None
        # The other finders decide, as without us. Some of them ask all finders again.
        self._asking.add(asking)
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._asking.remove(asking)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                # One loader may serve many modules.
                for call in self.waiting[name] if module.__name__ == name else ():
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
