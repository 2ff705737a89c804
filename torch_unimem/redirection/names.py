"""Device names: in torch's parser, and in the few places that keep one as text."""

import codecs
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_unimem import _C, adapters, torch_internals
from torch_unimem.after_import import after_import
from torch_unimem.call_site import is_installed
from torch_unimem.engines.gpus import GPUS

# These packages see the machine as it is.
TRUTHFUL = ("torch", "torch_unimem", "triton", "importlib", "inspect")
# This code drives the real GPU, for our engines among others.
_DRIVERS = (
    *(f"torch.{gpu}." for gpu in GPUS),
    "torch.backends.",
    *torch_internals.KERNEL_REGISTRARS,
    *torch_internals.COMPILER_DRIVERS,
    "torch_unimem.engines.",
    "triton.",
)


def _means_the_gpu() -> bool:
    frame = sys._getframe().f_back
    return frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_DRIVERS)


def _ours(value: Any) -> Any:
    is_a_name = isinstance(value, str) and (value.partition(":")[0] in GPUS or value == "unimem")
    return "unimem" if is_a_name else value


def _type_of_device(kind: str) -> property:
    """Return `torch.device.type`, by which a program asks whether it has got its GPU.

    torch and the libraries with an adapter choose their kernels by it, so they get the plain name.
    """
    stock = vars(torch.device)["type"]

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other: object) -> bool:
            return str.__eq__(self, other) is True or (isinstance(other, str) and other == kind)

        def __ne__(self, other: object) -> bool:
            return not self == other

        def __reduce__(self) -> tuple[Any, ...]:
            # A plain string, through the one function that makes one under `weights_only`.
            return codecs.encode, (codecs.encode(kind, "rot13"), "rot13")

    both = Name("unimem")
    torch_internals.when_loaded(
        "compiler_constant_types", lambda _: torch_internals.compiler_constant_types.add(Name)
    )

    def type_of(self: torch.device) -> str:
        if (name := stock.__get__(self)) != "unimem":
            return str(name)
        frame, for_is_cuda = torch_internals.traced_read(sys._getframe(1))
        if for_is_cuda:
            return "unimem" if is_installed(frame) else "cuda"
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return "unimem" if package in TRUTHFUL or package in adapters.applied else both

    torch_internals.never_compile(type_of)
    torch_internals.never_compile(torch_internals.traced_read)
    return property(type_of)


def _rename_first(stock: Callable[..., Any], keyword: str, default: Any = None) -> Any:
    """Return a method that takes the device by name, as its first argument."""

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.pop(keyword, default)
        return stock(self, _ours(first), *args[1:], **kwargs)

    return method


def _move(
    self: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return self.to(
        "unimem" if index is None else f"unimem:{index}", non_blocking=non_blocking, **options
    )


def _is_on(gpu: str) -> property:
    """Libraries ask this before they call a raw kernel, so only the program is told yes."""
    stock = getattr(torch_internals.TensorBase, f"is_{gpu}")

    def is_on(self: torch.Tensor) -> bool:
        ours = self.device.type == "unimem" and not is_installed(sys._getframe(1))
        return ours or stock.__get__(self)

    return property(is_on)


def _cast_for_custom_fwd(stock: Any) -> Any:
    return lambda value, device_type, dtype: stock(value, _ours(device_type), dtype)


def _distributed(module: Any) -> None:
    stock = module.Backend.__new__

    def new(cls: type, name: Any) -> Any:
        on_a_gpu = isinstance(name, str) and re.search("[nx]ccl", name.lower())
        return stock(cls, "gloo" if on_a_gpu else name)

    module.Backend.__new__ = staticmethod(new)


def _meshes(module: Any) -> None:
    module.DeviceMesh.__init__ = _rename_first(module.DeviceMesh.__init__, "device_type")


def apply(kind: str) -> None:
    """Redirect the names."""
    if not _C.redirect_device_names(_means_the_gpu):
        raise RuntimeError(
            f"redirect() cannot reach the device parser of torch {torch.__version__}, which is not "
            'linked as the official builds are. Name "unimem" in the script instead.'
        )
    _C.note_use()
    _C.stand_for(kind)
    _C.set_type_attribute(torch.device, "type", _type_of_device(kind))
    tensor: Any = torch.Tensor
    tensor.cuda = tensor.xpu = _move
    for gpu in GPUS:
        setattr(tensor, f"is_{gpu}", _is_on(gpu))
    autocast: Any = torch.amp.autocast
    scaler: Any = torch.amp.GradScaler
    autocast.__init__ = _rename_first(autocast.__init__, "device_type")
    torch_internals.replace("autocast_cast", _cast_for_custom_fwd)
    scaler.__init__ = _rename_first(scaler.__init__, "device", "cuda")
    after_import("torch.distributed.distributed_c10d", _distributed)
    after_import("torch.distributed.device_mesh", _meshes)
