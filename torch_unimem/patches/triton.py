"""A Triton kernel takes unimem tensors: they are lent to it at its launch."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from wrapt import register_post_import_hook

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem.engines import choice
from torch_unimem.engines.lending import runs_triton

# For each kernel, by what specializes it: the arguments that it may write.
_written: weakref.WeakKeyDictionary[Any, dict[Any, set[str]]] = weakref.WeakKeyDictionary()


def _with_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return an argument with its unimem tensors changed, also in a tuple or a descriptor."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.device.type == "unimem" else value
    if isinstance(value, tuple):
        return torch_internals.tree_map(functools.partial(_with_tensors, change), value)
    if isinstance(base := getattr(value, "base", None), torch.Tensor):
        value = copy.copy(value)
        value.base = _with_tensors(change, base)
    return value


def _may_write(kernel: Any, given: dict[str, Any]) -> set[str]:
    """Bytes that are only read stay shared with the host, and keep their replica."""
    named = {p.name: given.get(p.name, p.default) for p in kernel.params}
    if any(isinstance(value, tuple) or hasattr(value, "base") for value in named.values()):
        return set(named)
    key = tuple(
        value if p.is_constexpr else (getattr(value, "dtype", type(value)), value is None)
        for p, value in zip(kernel.params, named.values(), strict=True)
    )
    known = _written.setdefault(kernel, {})
    if key not in known:

        def sample(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return torch.empty(2, dtype=value.dtype, device="cpu")
            return 2 if type(value) is int and value == 1 else value  # Triton would fold a 1.

        constants = {p.name for p in kernel.params if p.is_constexpr}
        samples = {name: v if name in constants else sample(v) for name, v in named.items()}
        known[key] = torch_internals.written_by_triton_kernel(kernel, samples)
    return known[key]


def _lending(stock: Callable[..., Any], is_interpreted: bool) -> Callable[..., Any]:
    @functools.wraps(stock)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        names: list[str] = []
        tensors: list[torch.Tensor] = []

        def note(name: str, tensor: torch.Tensor) -> torch.Tensor:
            names.append(name), tensors.append(tensor)  # type: ignore[func-returns-value]
            return tensor

        for name, value in given.items():
            _with_tensors(functools.partial(note, name), value)
        if not tensors:
            return stock(kernel, *args, **kwargs)
        if not (is_interpreted or runs_triton()):
            raise RuntimeError(
                f"The Triton kernel {kernel.__name__!r} needs unimem's cuda or xpu engine, and the "
                f"{choice.resolve()} engine is active. `torch-unimem info` says why. To check the "
                "kernel's values without a GPU, set TRITON_INTERPRET=1."
            )
        written = set(names) if is_interpreted else _may_write(kernel, given)
        loan = _C.Loan(_C.active_engine(), True)
        try:
            positions = {position for position, name in enumerate(names) if name in written}
            aliases = iter(loan.lend(tensors, positions, set()))
            lent = functools.partial(_with_tensors, lambda _: next(aliases))
            args, kwargs = tuple(map(lent, args)), {name: lent(v) for name, v in kwargs.items()}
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
