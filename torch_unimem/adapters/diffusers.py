"""diffusers asks `torch.accelerator` once, and keeps the answer."""

from typing import Any

from torch_unimem.adapters import choosing_first


def _choose(module: Any) -> None:
    backend = module.TorchDeviceBackend
    backend._detect_device_type.cache_clear()  # The module asks while it loads.
    backend._detect_device_type = staticmethod(choosing_first(backend._detect_device_type))


CHANGES = {"diffusers.utils.torch_utils": _choose}
