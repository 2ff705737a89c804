"""Every change that the import makes to torch's Python, each with its reason."""

import functools
import sys
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_unimem import _C


class _CallingThreadEngine:
    """torch's autograd engine, with every backward pass kept on the thread that asks for it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._started = False

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._started:
            # Not at import: on a GPU machine this starts threads, which rule out a later fork.
            _C.start_autograd_without_device_thread()
            self._started = True
        with torch.autograd.set_multithreading_enabled(False):
            return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _keep_backward_on_the_calling_thread() -> None:
    """See Note [No device thread] in csrc/runtime/backward.cpp."""
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _CallingThreadEngine(variable._execution_engine)


def _give_optimizers_the_cpus_default() -> None:
    """Make optimizers default to the for-loop, as on the CPU.

    torch picks foreach for any out-of-tree device. That is slower on CPU kernels, and it refuses
    the CPU state of an optimizer that took steps before its model was moved.
    """
    module: Any = vars(sys.modules["torch.optim.optimizer"])
    stock = module["_get_foreach_kernels_supported_devices"]
    module["_get_foreach_kernels_supported_devices"] = lambda: [
        name for name in stock() if name != "unimem"
    ]


def _name_the_dlpack_device() -> None:
    """`Tensor.__dlpack_device__` knows out-of-tree devices only by a name that none of them has."""
    stock = torch.Tensor.__dlpack_device__

    @functools.wraps(stock)
    def dlpack_device(self: torch.Tensor) -> Any:
        if self.device.type == "unimem" and not torch.overrides.has_torch_function_unary(self):
            return DLDeviceType.kDLExtDev, self.device.index
        return stock(self)

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]


def apply() -> None:
    """Apply them all."""
    _keep_backward_on_the_calling_thread()
    _give_optimizers_the_cpus_default()
    _name_the_dlpack_device()
