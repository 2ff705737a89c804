"""diffusers asks `torch.accelerator` once, and keeps the answer."""

from typing import Any

from torch_unimem import adapters
from torch_unimem.adapters import choosing_first, rebind, unless_moves_are_native
from torch_unimem.engines.gpus import GPUS


def _choose(module: Any) -> None:
    backend = module.TorchDeviceBackend
    backend._detect_device_type.cache_clear()  # The module asks while it loads.
    backend._detect_device_type = staticmethod(choosing_first(backend._detect_device_type))


def _device_maps(module: Any) -> None:
    """A pipeline's `device_map` may name only the device that was chosen at the import."""
    names = ("unimem", *(GPUS if adapters.always else ()))
    module.SUPPORTED_DEVICE_MAP += [n for n in names if n not in module.SUPPORTED_DEVICE_MAP]


def _warm_up(module: Any) -> None:
    stock = module._caching_allocator_warmup
    rebind(stock, unless_moves_are_native(stock))


CHANGES = {
    "diffusers.models.model_loading_utils": _warm_up,
    "diffusers.pipelines.pipeline_utils": _device_maps,
    "diffusers.utils.torch_utils": _choose,
}
