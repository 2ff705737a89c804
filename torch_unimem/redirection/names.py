"""Device names: in torch's parser, and in the few places that keep one as text."""

import codecs
import functools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from wrapt import register_post_import_hook

from torch_unimem import _C, adapters
from torch_unimem._base import torch_internals
from torch_unimem._base.call_site import is_installed
from torch_unimem.engines import choice
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.lending import engines_device, runs_triton
from torch_unimem.patches.distributed import backend_of_the_gpu

_TRUTHFUL = {"torch", "torch_unimem", "triton", "importlib", "inspect"}
_STOCK_TYPE = vars(torch.device)["type"]
# This code drives the real GPU, for our engines among others.
_DRIVERS = (
    *(f"torch.{gpu}." for gpu in GPUS),
    "torch.backends.",
    *torch_internals.KERNEL_REGISTRARS,
    *torch_internals.COMPILER_DRIVERS,
    torch_internals.GROUP_MAKER,
    "torch_unimem.engines.",
    "triton.",
)


def sees_the_machine(package: str) -> bool:
    """Return whether a package is not redirected. bitsandbytes loads CUDA if it finds a GPU."""
    return package in _TRUTHFUL or (package == "bitsandbytes" and not choice.is_meant())


def _means_the_gpu() -> bool:
    frame = sys._getframe().f_back
    return frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_DRIVERS)


def as_unimem(value: Any) -> Any:
    """Return "unimem" for the name of any GPU, and any other value as it is."""
    is_a_name = isinstance(value, str) and (value.partition(":")[0] in GPUS or value == "unimem")
    return "unimem" if is_a_name and not _C.is_in_lent_call() else value


class _TwoNames(str):
    """A name that prints as unimem's, and passes the tests for that one and for the meant GPU's.

    A value has one hash, and the program's sets and keys were written for the GPU.
    """

    kind = "cuda"

    @property
    def meant(self) -> str:
        return self.replace("unimem", self.kind)

    def __hash__(self) -> int:
        return hash(self.meant)

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or str.__eq__(self.meant, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, part: Any) -> bool:
        return str.__contains__(self, part) or part in self.meant

    def startswith(self, *prefix: Any) -> bool:
        return str.startswith(self, *prefix) or self.meant.startswith(*prefix)

    def __str__(self) -> str:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A plain string, through the one function that makes one under `weights_only`.
        return codecs.encode, (codecs.encode(self.meant, "rot13"), "rot13")


def _name_for(caller: FrameType, name: str) -> str:
    """Code that chooses kernels by the name gets the plain one.

    That is torch, a library that its adapter guides, and one whose Triton kernels could not run.
    """
    frame = torch_internals.traced_frame(caller)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if sees_the_machine(package) or adapters.is_guided(package):
        return name
    would_fail = "triton" in frame.f_globals and is_installed(frame) and not runs_triton()
    return name if would_fail else _TwoNames(name)


def _yaml(module: Any) -> None:
    for dumper in (module.SafeDumper, module.Dumper, module.representer.SafeRepresenter):
        dumper.add_representer(_TwoNames, lambda self, name: self.represent_str(name.meant))


def _give_devices_both_names(kind: str) -> None:
    """A program asks by `device.type` or `str(device)` whether it has got its GPU."""
    stock_text = vars(torch.device)["__str__"]
    _TwoNames.kind = kind

    class Type:
        """It is no `property`, whose code the compiler would trace in place of calling it."""

        def __get__(self, device: torch.device | None, owner: type | None = None) -> Any:
            if (name := _STOCK_TYPE.__get__(device, owner)) != "unimem":
                return name
            return _name_for(sys._getframe(1), name)

        __set__ = _STOCK_TYPE.__set__

    def text_of(self: torch.device) -> str:
        if _STOCK_TYPE.__get__(self) != "unimem":
            return str(stock_text(self))
        return _name_for(sys._getframe(1), stock_text(self))

    torch_internals.trace_as_constant(_TwoNames)
    helpers = sees_the_machine, adapters.is_guided, choice.is_meant, torch_internals.traced_frame
    for function in (Type.__get__, text_of, _name_for, *helpers):
        torch_internals.never_compile(function)
    _C.set_type_attribute(torch.device, "type", Type())
    _C.set_type_attribute(torch.device, "__str__", text_of)
    register_post_import_hook(_yaml, "yaml")


def _rename_first(stock: Callable[..., Any], keyword: str, default: Any = None) -> Any:
    """Return a method that takes the device by name, as its first argument."""

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.pop(keyword, default)
        return stock(self, as_unimem(first), *args[1:], **kwargs)

    return method


def _move(
    self: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    if _C.is_in_lent_call():
        return self.to(engines_device(), non_blocking=non_blocking, **options)
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return self.to(
        "unimem" if index is None else f"unimem:{index}", non_blocking=non_blocking, **options
    )


def _is_on(gpu: str) -> property:
    """Libraries ask this before they call a raw kernel. Unless that can run, they are told no."""
    stock = getattr(torch_internals.TensorBase, f"is_{gpu}")

    def is_on(self: torch.Tensor) -> bool:
        if _STOCK_TYPE.__get__(self.device) != "unimem":
            return bool(stock.__get__(self))
        return choice.is_meant() or not is_installed(sys._getframe(1))

    def is_on_when_traced(device: torch.device, frame: Any) -> bool:
        return device.type == gpu or (
            device.type == "unimem" and (choice.is_meant() or not is_installed(frame))
        )

    torch_internals.trace_tensor_attribute(f"is_{gpu}", is_on_when_traced)
    return property(is_on)


def _cast_for_custom_fwd(stock: Any) -> Any:
    return lambda value, kind, dtype: stock(stock(value, kind, dtype), as_unimem(kind), dtype)


def _distributed(module: Any) -> None:
    stock = module.Backend.__new__

    def new(cls: type, name: Any) -> Any:
        on_a_gpu = isinstance(name, str) and re.search("[nx]ccl", name.lower())
        if not on_a_gpu:
            return stock(cls, name)
        kind, backend = backend_of_the_gpu() or (None, None)
        if not backend:
            return stock(cls, "gloo")
        return stock(cls, f"cpu:gloo,{kind}:{backend}" if "gloo" in name.lower() else backend)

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
    _give_devices_both_names(kind)
    tensor: Any = torch.Tensor
    tensor.cuda = tensor.xpu = _move
    setattr(tensor, f"is_{kind}", _is_on(kind))
    autocast: Any = torch.amp.autocast
    scaler: Any = torch.amp.GradScaler
    autocast.__init__ = _rename_first(autocast.__init__, "device_type")
    torch_internals.replace("autocast_cast", _cast_for_custom_fwd)
    scaler.__init__ = _rename_first(scaler.__init__, "device", "cuda")
    register_post_import_hook(_distributed, "torch.distributed.distributed_c10d")
    register_post_import_hook(_meshes, "torch.distributed.device_mesh")
