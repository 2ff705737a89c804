"""A Triton kernel takes unimem tensors: they are lent to it at its launch."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from wrapt import register_post_import_hook

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem.engines import choice
from torch_unimem.engines.lending import RUN_TRITON, is_moved_cpu_tensor, prepare_cpu_writes

# For each kernel, by what specializes it: the arguments that it may write.
_written: weakref.WeakKeyDictionary[Any, dict[Any, set[str]]] = weakref.WeakKeyDictionary()


def _parts_of(value: Any) -> list[Any]:
    """Return an argument, or what it has inside if it is a tuple or a descriptor."""
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in _parts_of(part)]
    return _parts_of(value.base) if hasattr(value, "base") else [value]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Return an argument's unimem tensors."""
    return [
        x for x in _parts_of(value) if isinstance(x, torch.Tensor) and x.device.type == "unimem"
    ]


def _with_aliases(aliases: Iterator[torch.Tensor], value: Any) -> Any:
    """Return an argument with the next aliases in place of those tensors."""
    if isinstance(value, torch.Tensor):
        return next(aliases) if value.device.type == "unimem" else value
    if isinstance(value, tuple):
        return torch_internals.tree_map(functools.partial(_with_aliases, aliases), value)
    if _tensors_in(value):
        value = copy.copy(value)
        value.base = _with_aliases(aliases, value.base)
    return value


def _may_write(kernel: Any, given: dict[str, Any]) -> set[str]:
    """Bytes that are only read stay shared with the host, and keep their replica."""
    named = {p.name: given.get(p.name, p.default) for p in kernel.params}
    key: list[object] = []
    for parameter, value in zip(kernel.params, named.values(), strict=True):
        if isinstance(value, torch.Tensor):
            key.append(value.dtype)
        elif isinstance(value, tuple) or hasattr(value, "base"):
            return set(named)
        else:
            key.append(value if parameter.is_constexpr else getattr(value, "dtype", type(value)))
    known = _written.setdefault(kernel, {})
    if (written := known.get(tuple(key))) is None:

        def sample(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return torch.empty(2, dtype=value.dtype, device="cpu")
            return 2 if type(value) is int and value == 1 else value  # Triton would fold a 1.

        constants = {p.name for p in kernel.params if p.is_constexpr}
        samples = {name: v if name in constants else sample(v) for name, v in named.items()}
        written = known[tuple(key)] = torch_internals.written_by_triton_kernel(kernel, samples)
    return written


def _lending(stock: Callable[..., Any], is_interpreted: bool) -> Callable[..., Any]:
    @functools.wraps(stock)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if not _C.is_in_use():
            return stock(kernel, *args, **kwargs)
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        # Triton takes a CPU tensor by its address, which is no write to us.
        if any(map(is_moved_cpu_tensor, _parts_of(tuple(given.values())))):
            stored_to = given.keys() if is_interpreted else _may_write(kernel, given) & given.keys()
            prepare_cpu_writes(_parts_of(tuple(given[name] for name in stored_to)))
        found = {name: held for name, value in given.items() if (held := _tensors_in(value))}
        if not found:
            return stock(kernel, *args, **kwargs)
        engine = _C.active_engine()
        if not (is_interpreted or (engine and engine.device.type in RUN_TRITON)):
            raise RuntimeError(
                f"The Triton kernel {kernel.__name__!r} needs unimem's cuda or xpu engine, and the "
                f"{choice.resolve()} engine is active. `torch-unimem info` says why. To check the "
                "kernel's values without a GPU, set TRITON_INTERPRET=1."
            )
        written = found if is_interpreted else _may_write(kernel, given)
        tensors = [tensor for held in found.values() for tensor in held]
        names = [name for name, held in found.items() for _ in held]
        loan = _C.Loan(engine, True)
        try:
            positions = {position for position, name in enumerate(names) if name in written}
            aliases = iter(loan.lend(tensors, positions, set()))
            lent = {name: _with_aliases(aliases, given[name]) for name in found}
            args = (*map(lent.get, kernel.arg_names, args), *args[len(kernel.arg_names) :])
            kwargs |= {name: value for name, value in lent.items() if name in kwargs}
            call = functools.partial(stock, kernel, *args, **kwargs)
            return _C.launch(loan, "Triton kernel", tensors[0].device, call)
        finally:
            loan.finish()

    torch_internals.never_compile(run)
    return run


def _lend_in(name: str, is_interpreted: bool, module: Any) -> None:
    kind = getattr(module, name)
    kind.run = _lending(kind.run, is_interpreted)


def apply() -> None:
    """Apply these."""
    register_post_import_hook(
        functools.partial(_lend_in, "JITFunction", False), "triton.runtime.jit"
    )
    register_post_import_hook(
        functools.partial(_lend_in, "InterpretedFunction", True), "triton.runtime.interpreter"
    )
