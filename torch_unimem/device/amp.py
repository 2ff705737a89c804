"""`torch.unimem.amp`: mixed precision, under the names of `torch.cuda.amp`."""

import functools
from typing import Any

import torch

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(torch.amp.autocast):
    """`torch.autocast("unimem")`."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("unimem", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler("unimem")`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("unimem", *args, **kwargs)


custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="unimem")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="unimem")
