"""What a device is and what it supports."""

import os
from dataclasses import dataclass

import torch

from torch_unimem._base import torch_internals
from torch_unimem.device.selection import DeviceLike, resolve
from torch_unimem.device.statistics import mem_get_info
from torch_unimem.engines import choice
from torch_unimem.engines.gpus import GPUS


@dataclass(frozen=True)
class DeviceProperties:
    """The fields of `torch.cuda.get_device_properties` that make sense for host memory."""

    name: str
    total_memory: int
    multi_processor_count: int
    is_integrated: bool = True


def get_device_name(device: DeviceLike = None) -> str:
    """Return a name for people to read: on a GPU engine, the GPU's."""
    index, name = resolve(device).index, choice.resolve()
    engine = choice.open_engine(name)
    return GPUS[name].name_of(engine.device) if engine else f"unimem host memory {index}"


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """Return the device's name, memory and processor count."""
    _, memory = mem_get_info(device)
    return DeviceProperties(get_device_name(device), memory, os.cpu_count() or 1)


def can_device_access_peer(device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Return True for any two valid devices: every index can read every other."""
    resolve(device)
    resolve(peer_device)
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Return whether bfloat16 works, or works in hardware if emulation does not count."""
    return including_emulation or bool(torch_internals.has_bf16_kernels())


def get_amp_supported_dtype() -> list[torch.dtype]:
    """Return the dtypes that `torch.autocast("unimem")` accepts."""
    return [torch.bfloat16, torch.float16, torch.float32]
