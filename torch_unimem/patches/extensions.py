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
from torch_unimem._base.torch_internals import tree_leaves, tree_map

_NOT_LENT_TO = os.path.dirname(torch.__file__) + os.sep, _C.__file__


class _WithTheExtensionsGradient(torch.autograd.Function):
    """Joins the history that an extension has given its aliases to that of their owners."""

    @staticmethod
    def forward(ctx: Any, results: Any, natives: Any, aliases: Any, *owners: torch.Tensor) -> Any:
        ctx.natives, ctx.aliases = natives, aliases
        ctx.save_for_backward(*owners)
        return tuple(result.detach() for result in results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        wanted = [alias for alias in ctx.aliases if alias.requires_grad]

        def differentiate(given: Any, _owners_are_in_use: Any) -> Any:
            return torch.autograd.grad(
                ctx.natives, wanted, given, retain_graph=True, allow_unused=True
            )

        arguments = gradients, ctx.saved_tensors
        found = iter(_C.call_lending("extension's backward", differentiate, arguments, {}, set()))
        return None, None, None, *(next(found) if a.requires_grad else None for a in ctx.aliases)


def _call_lending(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Any tensor counts as written, since the function says nothing of that."""
    name = function.__name__
    natives: list[list[Any]] = []
    given = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else []
    if not any(isinstance(x, torch.Tensor) and x.requires_grad for x in given):
        return _C.call_lending(name, function, args, kwargs, None)

    def call(*lent: Any, **named: Any) -> Any:
        made = function(*lent, **named)
        if any(getattr(leaf, "grad_fn", None) for leaf in tree_leaves(made)):
            natives.extend((tree_leaves((lent, named)), tree_leaves(made)))
        return made

    result = _C.call_lending(name, call, args, kwargs, None)
    if not natives:
        return result
    # By identity: a tensor that is passed or returned twice counts once.
    inputs = {id(x): (alias, x) for alias, x in zip(natives[0], given, strict=True)}
    outputs = {id(x): (made, x) for made, x in zip(natives[1], tree_leaves(result), strict=True)}
    aliases, owners = zip(*(p for p in inputs.values() if torch.is_tensor(p[1])), strict=True)
    new = {k: p for k, p in outputs.items() if getattr(p[0], "grad_fn", None) and k not in inputs}
    if not new:
        return result
    made, plain = zip(*new.values(), strict=True)
    joined = _WithTheExtensionsGradient.apply(plain, made, aliases, *owners)
    with_history = dict(zip(new, joined, strict=True))
    return tree_map(lambda leaf: with_history.get(id(leaf), leaf), result)


def _lend_in(holder: ModuleType | type, home: str, seen: set[int]) -> None:
    seen.add(id(holder))
    for value in list(vars(holder).values()):
        if isinstance(value, ModuleType | type):
            name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
            if id(value) not in seen and f"{name}.".startswith(f"{home}."):
                _lend_in(value, home, seen)
        elif type(value).__name__ in ("instancemethod", "staticmethod"):
            _C.lend_in_calls_of(value.__func__)
        else:
            _C.lend_in_calls_of(value)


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


def _hear_of_kernels() -> None:
    """See Note [A default kernel outranks a fallback] in csrc/ops/other_libraries.h."""
    stock = torch.library.Library.impl

    @functools.wraps(stock)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: Any = "", **options: Any) -> Any:
        result = stock(self, op_name, fn, dispatch_key, **options)
        key = str(dispatch_key or self.dispatch_key)
        if not key.endswith("Meta"):  # torch itself registers thousands of those.
            name = op_name if isinstance(op_name, str) else op_name.name()
            _C.route_ops((name if "::" in name else f"{self.ns}::{name}").partition(".")[0])
        # What was compiled before would not call a kernel for the device.
        compiling = sys.modules.get("torch_unimem.compiling")
        if key.endswith(("PrivateUse1", "unimem")) and getattr(compiling, "has_compiled", False):
            torch.compiler.reset()
        return result

    torch.library.Library.impl = impl  # type: ignore[method-assign]


def apply() -> None:
    """Apply these."""
    torch_internals.never_compile(_call_lending)
    _C.set_extension_caller(_call_lending)
    _hear_of_libraries()
    _hear_of_kernels()
    for module in list(sys.modules.values()):
        # A lazy module would load at any look at its attributes.
        found = vars(module) if type(module) is ModuleType else {}
        if isinstance(found.get("__loader__"), importlib.machinery.ExtensionFileLoader):
            _note_module(module, found["__loader__"].path)
