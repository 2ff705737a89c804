"""Compiled extensions: their ops take the engine's kernels, and their functions get aliases."""

import ctypes
import functools
import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem.patches.extension_gradients import call_lending

_NOT_LENT_TO = os.path.dirname(torch.__file__) + os.sep, _C.__file__


def _lend_in(holder: ModuleType | type, home: str, seen: set[int]) -> None:
    seen.add(id(holder))
    for value in list(vars(holder).values()):
        if isinstance(value, ModuleType | type):
            name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
            if id(value) not in seen and f"{name}.".startswith(f"{home}."):
                _lend_in(value, home, seen)
            continue
        functions: Any = (value.fget, value.fset) if isinstance(value, property) else (value,)
        for function in functions:
            is_wrapped = type(function).__name__ in ("instancemethod", "staticmethod")
            _C.lend_in_calls_of(function.__func__ if is_wrapped else function)


def _note_library(path: str) -> None:
    if not torch_internals.has_write_hook():  # Its writes are seen once its imports are rebound.
        _C.rebind_write_hook()
    if _C.may_register_kernels(path):
        _C.route_ops("")


def _note_module(module: ModuleType, path: str) -> None:
    if not path.startswith(_NOT_LENT_TO) and _C.may_take_tensors(path):
        _lend_in(module, module.__name__, set())


def _hear_of_libraries() -> None:
    loader, library = importlib.machinery.ExtensionFileLoader, ctypes.CDLL
    stock_create, stock_exec, stock_open = (
        loader.create_module,
        loader.exec_module,
        library.__init__,
    )

    @functools.wraps(stock_create)
    def create_module(self: Any, spec: Any) -> Any:
        module = stock_create(self, spec)
        _note_library(self.path)
        return module

    @functools.wraps(stock_exec)
    def exec_module(self: Any, module: ModuleType) -> None:
        stock_exec(self, module)
        _note_module(module, self.path)

    @functools.wraps(stock_open)
    def open_library(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        stock_open(self, name, *args, **kwargs)
        if name:
            _note_library(os.fsdecode(name))

    loader.create_module, loader.exec_module = create_module, exec_module  # type: ignore[method-assign]
    library.__init__ = open_library  # type: ignore[method-assign]


def _selecting_unimem(select: Callable[..., Any], op_name: str) -> Callable[..., Any]:
    """A custom op without tensors looks its kernel up by the name of its `device` argument."""

    def backend_select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, torch.device) and x.type == "unimem" for x in args):
            return select(keys, *args, **kwargs)
        op = functools.reduce(getattr, op_name.split("::"), torch.ops)
        ours = type(keys)(torch_internals.DispatchKey.PrivateUse1)
        return op.default.redispatch(ours, *args, **kwargs)

    return backend_select


def _hear_of_kernels() -> None:
    """See Note [A default kernel outranks a fallback] in csrc/ops/other_libraries.h."""
    stock_impl, stock_define = torch.library.Library.impl, torch.library.Library.define

    def full_name(library: Any, op: Any) -> str:
        name = op if isinstance(op, str) else op.name()
        return (name if "::" in name else f"{library.ns}::{name}").partition(".")[0]

    @functools.wraps(stock_define)
    def define(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = stock_define(self, *args, **kwargs)
        _C.route_ops(full_name(self, name))  # Its kernels may have come first.
        return name

    @functools.wraps(stock_impl)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: Any = "", **options: Any) -> Any:
        key = str(dispatch_key or self.dispatch_key)
        if key == "BackendSelect" and getattr(fn, "__module__", None) == torch_internals.CUSTOM_OPS:
            fn = _selecting_unimem(fn, full_name(self, op_name))
        result = stock_impl(self, op_name, fn, dispatch_key, **options)
        if not key.endswith("Meta"):  # torch itself registers thousands of those.
            _C.route_ops(full_name(self, op_name))
        # What was compiled before would not call a kernel for the device.
        compiling = sys.modules.get("torch_unimem.compiling")
        if key.endswith(("PrivateUse1", "unimem")) and getattr(compiling, "has_compiled", False):
            torch.compiler.reset()
        return result

    torch.library.Library.impl, torch.library.Library.define = impl, define  # type: ignore[method-assign]


def apply() -> None:
    """Apply these."""
    torch_internals.never_compile(call_lending)
    _C.set_extension_caller(call_lending)
    _hear_of_libraries()
    _hear_of_kernels()
    for module in list(sys.modules.values()):
        # A lazy module would load at any look at its attributes.
        found = vars(module) if type(module) is ModuleType else {}
        if isinstance(found.get("__loader__"), importlib.machinery.ExtensionFileLoader):
            _note_module(module, found["__loader__"].path)
