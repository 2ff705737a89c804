"""Plugins for Lightning. Once they are imported, `Trainer(accelerator="unimem")` works."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry

from torch_unimem import device as unimem
from torch_unimem.device.selection import DeviceLike, resolve


class UnimemPrecision(MixedPrecision):
    """Autocast, and for float16 a GradScaler, on unimem. Lightning's own would use "cuda"."""

    def __init__(self, precision: Any = "bf16-mixed", scaler: Any = None) -> None:
        super().__init__(precision, "unimem", scaler)


class UnimemAccelerator(Accelerator):
    """The unimem devices."""

    def setup(self, trainer: Trainer) -> None:
        """Correct what Lightning chooses for an accelerator that it does not know."""
        strategy = trainer.strategy
        if isinstance(strategy, SingleDeviceStrategy) and strategy.root_device.type != "unimem":
            strategy._root_device = trainer._accelerator_connector._parallel_devices[0]  # type: ignore[assignment]
        precision = strategy.precision_plugin
        if type(precision) is MixedPrecision and precision.device != "unimem":
            # In place, since a checkpoint's scaler state may be on its way to this plugin.
            precision.device = "unimem"
            precision.scaler = UnimemPrecision(precision.precision).scaler

    def setup_device(self, device: torch.device) -> None:
        """Make the device current."""
        if device.type == "unimem":
            unimem.set_device(device)

    def teardown(self) -> None:
        """Give cached pages back."""
        unimem.empty_cache()

    def get_device_stats(self, device: DeviceLike) -> dict[str, Any]:
        """Return the pool's statistics."""
        return unimem.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """Return the indices for a count, -1 for all, a list or a string such as "0,1"."""
        if isinstance(devices, str):
            devices = (
                [int(part) for part in devices.split(",") if part]
                if "," in devices
                else int(devices)
            )
        if isinstance(devices, int):
            devices = range(unimem.device_count() if devices == -1 else devices)
        return [resolve(index).index for index in devices]

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        """Return a device for each index."""
        return [resolve(index) for index in UnimemAccelerator.parse_devices(devices)]

    @staticmethod
    def auto_device_count() -> int:
        """Return 1: every device uses all of the cores."""
        return 1

    @staticmethod
    def is_available() -> bool:
        """Return True."""
        return True

    @staticmethod
    def name() -> str:
        """Return the name for `Trainer(accelerator=...)`."""
        return "unimem"


class UnimemStrategy(SingleDeviceStrategy):
    """Trains on one unimem device. `Trainer(strategy="unimem")` names it."""

    strategy_name = "unimem"

    def __init__(self, device: DeviceLike = None, **options: Any) -> None:
        super().__init__(resolve(device), **options)


AcceleratorRegistry.register("unimem", UnimemAccelerator, "Host memory", override=True)
StrategyRegistry.register("unimem", UnimemStrategy, "One unimem device", override=True)
