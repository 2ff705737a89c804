"""Pipelines, Trainer and the hub's kernels have fixed lists of devices."""

import functools
import inspect
from typing import Any

import torch

from torch_unimem.adapters import should_choose_unimem
from torch_unimem.device.selection import resolve


def _pipelines(module: Any) -> None:
    stock = module.Pipeline.__init__

    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock).bind(*args, **kwargs)
        device = call.arguments.get("device")
        placed = getattr(call.arguments["model"], "hf_device_map", None) is not None
        unnamed = device is None or (isinstance(device, int) and device >= 0)
        if unnamed and not placed and should_choose_unimem():
            call.arguments["device"] = resolve(device)
        stock(*call.args, **call.kwargs)

    module.Pipeline.__init__ = init


def _trainer(module: Any) -> None:
    setup = vars(module.TrainingArguments)["_setup_devices"]
    stock_setup, stock_bf16 = setup.func, module.is_torch_bf16_gpu_available

    @functools.wraps(stock_setup)
    def setup_devices(self: Any) -> torch.device:
        device: torch.device = stock_setup(self)
        state = self.distributed_state
        if state is None or state.device.type != "unimem" or self.use_cpu:
            return device
        self._n_gpu = 1
        return resolve(state.device)

    setup.func = setup_devices
    module.is_torch_bf16_gpu_available = lambda: should_choose_unimem() or stock_bf16()


def _no_hub_kernels(module: Any) -> None:
    """They are built for the stock GPUs, and the `kernels` package refuses any other device."""
    if not (stock := getattr(module, "_kernels_kernelize", None)):
        return  # That package is not installed.

    @functools.wraps(stock)
    def kernelize(model: Any, *, device: str, **options: Any) -> Any:
        if device != "unimem":
            return stock(model, device=device, **options)
        with module.use_kernel_mapping({}, inherit_mapping=False):
            return stock(model, device="cpu", **options)

    module._kernels_kernelize = kernelize


CHANGES = {
    "transformers.integrations.hub_kernels": _no_hub_kernels,
    "transformers.pipelines.base": _pipelines,
    "transformers.training_args": _trainer,
}
