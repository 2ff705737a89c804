"""`torch.cuda.FloatTensor` and its kin, which older programs make, convert to and test for."""

import functools
import numbers
from typing import Any

import torch

from torch_unimem._base import torch_internals

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class _TensorType(type):
    dtype: torch.dtype

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and (
            value.device.type,
            value.dtype,
            value.layout,
        ) == ("unimem", cls.dtype, torch.strided)

    def __call__(cls, *given: Any, device: Any = "unimem") -> torch.Tensor:
        device = torch.device("unimem" if device is None else device)
        if device.type != "unimem":
            raise RuntimeError(f"torch.cuda.{cls.__name__} cannot make a tensor on {device}.")
        if len(given) != 1 or isinstance(given[0], numbers.Integral | torch.Size):
            return torch.empty(*(given or (0,)), dtype=cls.dtype, device=device)
        if isinstance(given[0], torch.Tensor):
            return given[0].to(device, cls.dtype)[...]
        on_the_cpu: torch.Tensor = cls.for_the_cpu(given[0])
        return on_the_cpu.to(device)

    @property
    def for_the_cpu(cls) -> Any:
        return getattr(torch, cls.__name__)


TYPES = {
    f"{name}Tensor": _TensorType(
        f"{name}Tensor",
        (),
        {
            "dtype": dtype,
            "is_cuda": True,
            "is_sparse": False,
            "layout": torch.strided,
            "__module__": "torch.cuda",
        },
    )
    for name, dtype in _DTYPES.items()
}
_BY_NAME = {
    f"torch.{device}.{name}": of for name, of in TYPES.items() for device in ("cuda", "unimem")
}
_is_the_default = False


def _named(kind: Any) -> Any:
    return _BY_NAME.get(kind, kind) if isinstance(kind, str) else kind


@functools.wraps(torch_internals.TensorBase.__new__)  # The compiler checks its signature.
def _construct(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`torch.Tensor(2, 3)` takes the default type, but not the default device."""
    made = torch_internals.TensorBase.__new__(cls, *args, **kwargs)
    follows = cls is torch.Tensor and _is_the_default and made.is_cpu and "device" not in kwargs
    return made.to("unimem") if follows else made


def _let_them_be_the_default() -> None:
    stock = torch.set_default_tensor_type

    @functools.wraps(stock)
    def set_default(kind: Any, /) -> None:
        global _is_the_default
        is_ours = isinstance(kind := _named(kind), _TensorType)
        stock(kind.for_the_cpu if is_ours else kind)
        if is_ours:
            torch.Tensor.__new__ = staticmethod(_construct)  # type: ignore[method-assign]
        if is_ours or _is_the_default:
            torch.set_default_device("unimem" if is_ours else None)
        _is_the_default = is_ours

    torch.set_default_tensor_type = set_default


def _convert_to_them() -> None:
    stock = torch.Tensor.type

    @functools.wraps(stock)
    def convert(
        self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **more: Any
    ) -> Any:
        wanted = _named(dtype)
        if not isinstance(wanted, _TensorType):
            return stock(self, dtype, non_blocking, **more)
        device = self.device if self.device.type == "unimem" else "unimem"
        return self.to(device, wanted.dtype, non_blocking, **more)

    torch.Tensor.type = convert  # type: ignore[method-assign, assignment]


def apply() -> None:
    """Have `Tensor.type` and `set_default_tensor_type` take these, and their names."""
    _convert_to_them()
    _let_them_be_the_default()
