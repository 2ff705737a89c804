"""Plugins for Lightning. Once they are imported, `Trainer(accelerator="unimem")` works."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry

from torch_unimem.adapters.lightning import Devices, correct
from torch_unimem.device.selection import DeviceLike, resolve


class UnimemPrecision(MixedPrecision):
    """Autocast, and for float16 a GradScaler, on unimem. Lightning's own would use "cuda"."""

    def __init__(self, precision: Any = "bf16-mixed", scaler: Any = None) -> None:
        super().__init__(precision, "unimem", scaler)


class UnimemAccelerator(Devices, Accelerator):
    """The unimem devices."""

    def setup(self, trainer: Trainer) -> None:
        """Correct Lightning's choices, also where its adapter is off."""
        correct(trainer._accelerator_connector)


class UnimemStrategy(SingleDeviceStrategy):
    """Trains on one unimem device. `Trainer(strategy="unimem")` names it."""

    strategy_name = "unimem"

    def __init__(self, device: DeviceLike = None, **options: Any) -> None:
        super().__init__(resolve(device), **options)


AcceleratorRegistry.register("unimem", UnimemAccelerator, "Host memory", override=True)
StrategyRegistry.register("unimem", UnimemStrategy, "One unimem device", override=True)
