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


def _let_dlpack_say_whether_to_copy() -> None:
    """`Tensor.__dlpack__` takes any change of device for a copy.

    It would hand out an alias for `copy=True`, and refuse `copy=False`.
    """
    stock = torch.Tensor.__dlpack__
    ours = {DLDeviceType.kDLCPU: "cpu", DLDeviceType.kDLExtDev: "unimem"}

    @functools.wraps(stock)
    def dlpack(self: torch.Tensor, **options: Any) -> Any:
        kind, index = options.get("dl_device") or (None, 0)
        if kind in ours and {ours[kind], self.device.type} == {"cpu", "unimem"}:
            self = self.to(torch.device(ours[kind], index), copy=bool(options.get("copy")))
            options |= {"dl_device": None, "copy": None}
        return stock(self, **options)

    torch.Tensor.__dlpack__ = dlpack  # type: ignore[method-assign]


def _give_the_profiler_device_times() -> None:
    """The profiler waits for device times from a vendor's tracer. Have it time each op itself."""
    profile: Any = torch.autograd.profiler.profile
    stock = profile.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.enabled and self.use_device == "unimem" and self.use_cpu:
            self.profiler_kind = torch.autograd.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK
            self.kineto_activities.discard(torch.autograd.ProfilerActivity.PrivateUse1)

    profile.__init__ = init


def _give_linear_cross_entropy_the_cpus_defaults() -> None:
    """Its chunked form picks an accumulation dtype by the device's name, coarsely for ours."""
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)  # New in torch 2.13.
    stock = getattr(options, "_adjust", None)
    if options is None or stock is None:
        return

    def as_cpu(value: Any) -> Any:
        ours = isinstance(value, torch.device) and value.type == "unimem"
        return torch.device("cpu") if ours else value

    @functools.wraps(stock)
    def adjust(*args: Any, **kwargs: Any) -> Any:
        return stock(*map(as_cpu, args), **{name: as_cpu(v) for name, v in kwargs.items()})

    options._adjust = adjust


def apply() -> None:
    """Apply them all."""
    _keep_backward_on_the_calling_thread()
    _give_optimizers_the_cpus_default()
    _name_the_dlpack_device()
    _let_dlpack_say_whether_to_copy()
    _give_the_profiler_device_times()
    _give_linear_cross_entropy_the_cpus_defaults()
