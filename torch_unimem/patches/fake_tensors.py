"""A tracer's fake unimem tensors get the strides and dtypes that the engine's kernels give."""

import functools
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem.engines.lending import engines_device, tracing_for


def _retag(fake: Any, device: torch.device) -> None:
    fake.fake_device = device
    _C.set_keys_of_fake(fake, device)


def _on_the_traced_device(stock: Any) -> Any:
    """For a fake tensor's constructor, and for the converter, which sets a view's device again."""

    @functools.wraps(stock)
    def make(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = stock(self, *args, **kwargs)
        fake, native = self if made is None else made, tracing_for.get()
        if (
            native
            and isinstance(fake, torch_internals.FakeTensor)
            and fake.fake_device.type == "unimem"
        ):
            _retag(fake, native)
        return made

    torch_internals.never_compile(make)
    return make


def _makes_new_tensors(op: Any, options: Any) -> bool:
    """False also if the call names the device of its results."""
    if not torch_internals.is_overload(op) or op.namespace == "prim" or options.get("device"):
        return False
    return not any(
        argument.alias_info or argument.type.kind() == "DeviceObjType"
        for argument in torch_internals.schema_of(op).arguments
    )


def _device_that_runs(op: Any) -> torch.device:
    """Where an op has no rule for fake tensors, torch runs its real kernel."""
    native, has = engines_device(), functools.partial(torch_internals.has_kernel, op)
    stays = has("cpu") and not (has(native.type) or torch_internals.has_composite_kernel(op))
    return torch.device("cpu") if stays else native


def _as_on_the_engine(stock: Any) -> Any:
    """Torch's rules for fake tensors choose by the device's name, so the operands borrow that."""
    fake_type, leaves = torch_internals.FakeTensor, torch_internals.tree_leaves

    @functools.wraps(stock)
    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        # Or torch's cache would keep, for a call on unimem, a result on that device.
        if (native := tracing_for.get()) and getattr(options.get("device"), "type", "") == "unimem":
            options = {**options, "device": native}
        if not _C.is_in_use() or not _makes_new_tensors(op, options):
            return stock(mode, op, types, args, options)
        kind = native.type if native else "unimem"
        tensors = [leaf for leaf in leaves((args, options)) if isinstance(leaf, torch.Tensor)]
        ours = [t for t in tensors if isinstance(t, fake_type) and t.fake_device.type == kind]
        devices = {fake.fake_device for fake in ours}
        if len(devices) != 1 or any(t.dim() and all(t is not f for f in ours) for t in tensors):
            return stock(mode, op, types, args, options)
        if (native := _device_that_runs(op)).type == kind:
            return stock(mode, op, types, args, options)
        given, result = {*map(id, tensors)}, None
        try:
            for fake in ours:
                _retag(fake, native)
            result = stock(mode, op, types, args, options)
        finally:
            made = [t for t in leaves(result) if isinstance(t, fake_type) and id(t) not in given]
            for fake in (*ours, *(t for t in made if t.fake_device.type == native.type)):
                _retag(fake, *devices)
        return result

    torch_internals.never_compile(dispatch)
    return dispatch


def apply() -> None:
    """Apply these."""
    torch_internals.replace("fake_init", _on_the_traced_device)
    torch_internals.replace("fake_of_real", _on_the_traced_device)
    torch_internals.replace("fake_dispatch", _as_on_the_engine)
