"""A Triton kernel takes unimem tensors: they are lent to it at its launch."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from wrapt import register_post_import_hook

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem._base.triton_stores import stored_to
from torch_unimem.engines import choice
from torch_unimem.engines.lending import RUN_TRITON, engines_device, made_current

_LAUNCHES = "_unimem_launches"  # The attribute in which a kernel keeps its _Launches.


class _Plan(NamedTuple):
    """How to launch a kernel with one kind of arguments."""

    written: set[int | str] | None  # By their positions and names. None stands for all.
    has_descriptors: bool


class _Launches(dict[tuple[Any, ...], _Plan | None]):
    """A kernel's plans, by what specializes it. It has none where it needs no loan."""

    def __init__(self, kernel: Any) -> None:
        constants = [p for p in getattr(kernel, "params", ()) if p.is_constexpr]
        self.constants = {key for p in constants for key in (p.num, p.name)}


def _parts_of(value: Any) -> list[Any]:
    """Return an argument, or what it has inside if it is a tuple or a descriptor."""
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in _parts_of(part)]
    return _parts_of(value.base) if _is_a_descriptor(value) else [value]


def _is_a_descriptor(value: Any) -> bool:
    return isinstance(getattr(value, "base", None), torch.Tensor)


def _kind_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device
    if isinstance(value, tuple):
        return tuple(map(_kind_of, value))
    return (type(value), _kind_of(value.base)) if _is_a_descriptor(value) else type(value)


def _written(stock: Any, kernel: Any, args: Any, kwargs: Any) -> set[int | str] | None:
    """Bytes that are only read stay shared with the host, and keep their replica."""
    shape_of = sys.modules["triton.runtime.jit"].MockTensor
    args, kwargs = torch_internals.tree_map_only(
        torch.Tensor, lambda tensor: shape_of(tensor.dtype), (args, kwargs)
    )
    # The launch needs this compilation too, and finds it in Triton's cache.
    if (compiled := stock(kernel, *args, grid=None, warmup=True, **kwargs)) is None:
        return None
    compiled = compiled.result() if hasattr(compiled, "result") else compiled
    pointers = [name for name, kind in compiled.src.signature.items() if str(kind).startswith("*")]
    if (stored := stored_to(compiled.asm.get("ttir", ""), len(pointers))) is None:
        return None
    names = [pointers[number] for number in stored]
    return {*names, *map(kernel.arg_names.index, names)}


def _plan(stock: Any, is_interpreted: bool, kernel: Any, args: Any, kwargs: Any) -> _Plan | None:
    given = (*args, *kwargs.values())
    devices = {part.device.type for part in _parts_of(given) if isinstance(part, torch.Tensor)}
    if "unimem" in devices and not is_interpreted and engines_device().type not in RUN_TRITON:
        raise RuntimeError(
            f"The Triton kernel {kernel.__name__!r} needs unimem's cuda or xpu engine, and the "
            f"{choice.resolve()} engine is active. `torch-unimem info` says why. To check the "
            "kernel's values without a GPU, set TRITON_INTERPRET=1."
        )
    # Triton takes a CPU tensor by its address, which is no write to us.
    if not devices & {"unimem", "cpu"}:
        return None
    has_descriptors = any(map(_is_a_descriptor, torch_internals.tree_leaves(given)))
    if is_interpreted or has_descriptors or any(isinstance(value, tuple) for value in given):
        return _Plan(None, has_descriptors)
    with made_current(_C.chosen_engine()):
        return _Plan(_written(stock, kernel, args, kwargs), False)


def _launch_with_descriptors(launch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A loan sees only the tensors in lists, tuples and dicts."""

    def with_bases(bases: Any, lent: Any) -> Any:
        def rebased(value: Any) -> Any:
            if _is_a_descriptor(value):
                value = copy.copy(value)
                value.base = bases.pop(0)
            return value

        given, named = torch_internals.tree_map(rebased, lent)
        return launch(*given, **named)

    bases = [x.base for x in torch_internals.tree_leaves((args, kwargs)) if _is_a_descriptor(x)]
    return _C.call_lending("Triton kernel", with_bases, (bases, (args, kwargs)), {}, None)


def _lending(stock: Callable[..., Any], is_interpreted: bool) -> Callable[..., Any]:
    @functools.wraps(stock)
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not _C.is_in_use():
            return stock(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if (launches := vars(kernel).get(_LAUNCHES)) is None:
            launches = vars(kernel)[_LAUNCHES] = _Launches(kernel)
        key = _C.key_of_launch(args, kwargs, launches.constants, _kind_of)
        try:
            plan = launches[key]
        except KeyError:
            plan = launches[key] = _plan(stock, is_interpreted, kernel, args, kwargs)
        if not plan:
            return stock(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        launch = functools.partial(stock, kernel, grid=grid, warmup=warmup)
        if plan.has_descriptors:
            return _launch_with_descriptors(launch, args, kwargs)
        return _C.call_lending("Triton kernel", launch, args, kwargs, plan.written)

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
