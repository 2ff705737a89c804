"""`torch.cuda.FloatTensor` and its kin, which older programs make, convert to and test for."""

import functools
from typing import Any

import torch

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

    def __call__(cls, *given: Any) -> torch.Tensor:
        if all(isinstance(size, int) for size in given) or isinstance(given[0], torch.Size):
            return torch.empty(*(given or (0,)), dtype=cls.dtype, device="unimem")
        return torch.tensor(given[0], dtype=cls.dtype, device="unimem")


TYPES = {
    f"{name}Tensor": _TensorType(
        f"{name}Tensor", (), {"dtype": dtype, "is_cuda": True, "__module__": "torch.cuda"}
    )
    for name, dtype in _DTYPES.items()
}
_BY_NAME = {
    f"torch.{device}.{name}": of for name, of in TYPES.items() for device in ("cuda", "unimem")
}


def apply() -> None:
    """Have `Tensor.type` take these, and their names."""
    stock = torch.Tensor.type

    @functools.wraps(stock)
    def convert(
        self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **more: Any
    ) -> Any:
        wanted = _BY_NAME.get(dtype) if isinstance(dtype, str) else dtype
        if not isinstance(wanted, _TensorType):
            return stock(self, dtype, non_blocking, **more)
        device = self.device if self.device.type == "unimem" else "unimem"
        return self.to(device, wanted.dtype, non_blocking, **more)

    torch.Tensor.type = convert  # type: ignore[method-assign, assignment]
