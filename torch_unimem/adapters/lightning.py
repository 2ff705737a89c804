"""Lightning knows an accelerator only once it is registered, and "auto" has a fixed list.

Its Trainer and its Fabric each come under two package names, with classes of their own.
"""

import functools
import importlib
from typing import Any

import torch

from torch_unimem import adapters
from torch_unimem import device as unimem
from torch_unimem.device.selection import DeviceLike, resolve


class Devices:
    """The methods of an accelerator for the unimem devices."""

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
        return [resolve(index) for index in Devices.parse_devices(devices)]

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


def correct(connector: Any) -> None:
    """For an accelerator that it does not know, Lightning takes the CPU and CUDA's autocast."""
    strategy = connector.strategy
    precision = getattr(strategy, "precision_plugin", None) or strategy.precision
    if hasattr(strategy, "_root_device") and strategy.root_device.type != "unimem":
        strategy._root_device = connector._parallel_devices[0]
    if type(precision).__name__ == "MixedPrecision" and precision.device != "unimem":
        precision.device = "unimem"
        if precision.precision == "16-mixed":
            precision.scaler = unimem.amp.GradScaler()


def _choose(package: str, name: str, module: Any) -> None:
    connector = getattr(module, name)
    stock = connector.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, accelerator: Any = "auto", **kwargs: Any) -> None:
        unnamed = ("auto", "gpu", *(("cuda", "mps") if adapters.always else ()))
        if accelerator in unnamed and adapters.should_choose_unimem():
            accelerator = "unimem"
        if "unimem" in (accelerator, kwargs.get("strategy")) and package == "lightning.pytorch":
            importlib.import_module("torch_unimem.lightning")
        elif accelerator == "unimem":
            base = importlib.import_module(f"{package}.accelerators").Accelerator
            accelerator = type("UnimemAccelerator", (Devices, base), {})()
        stock(self, *args, accelerator=accelerator, **kwargs)
        if isinstance(self.accelerator, Devices):
            correct(self)

    connector.__init__ = init


CHANGES = {
    f"{package}.{module}": functools.partial(_choose, package, name)
    for package, module, name in (
        ("lightning.pytorch", "trainer.connectors.accelerator_connector", "_AcceleratorConnector"),
        ("pytorch_lightning", "trainer.connectors.accelerator_connector", "_AcceleratorConnector"),
        ("lightning.fabric", "connector", "_Connector"),
        ("lightning_fabric", "connector", "_Connector"),
    )
}
