"""Streams and events. See Note [Streams share one queue] in csrc/runtime/guard.cpp."""

import ctypes
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.device.selection import (
    DeviceLike,
    accelerator,
    current_device,
    resolve,
    set_device,
)
from torch_unimem.engines.lending import engines_device


class Stream(torch.Stream):
    """A stream of a unimem device. Work runs in the order issued, whichever stream is current."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **kwargs: Any) -> "Stream":
        """Make a new stream, or name an existing one by `stream_id` and its device."""
        base: Any = super()
        if "stream_id" in kwargs:
            made: Stream = base.__new__(cls, **kwargs)
        else:
            made = base.__new__(cls, resolve(device), priority=priority, **kwargs)
        return made

    def __init__(self, device: DeviceLike = None, priority: int = 0, **kwargs: Any) -> None:
        pass  # torch.Stream is complete after __new__.

    @property
    def priority(self) -> int:
        """Zero: no stream's work overtakes another's."""
        return 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """Return the least and the greatest priority."""
        return 0, 0

    @property
    def cuda_stream(self) -> int:
        """The handle of the CUDA stream on which the `cuda` engine queues all work."""
        return int(_gpus_stream().cuda_stream) if _C.is_capturing() else 0

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def wait_event(self, event: Any) -> None:
        """Have later work wait for the event."""
        event.wait() if isinstance(event, _GpuEvent) else super().wait_event(event)

    def record_event(self, event: Any = None) -> Any:
        """Record the event, or a new one, and return it."""
        if not isinstance(event, _GpuEvent):
            return super().record_event(event)
        event.record()
        return event


def _gpus_stream(given: Any = None) -> Any:
    """Return the CUDA stream that stands for one of ours, or one of CUDA's as it is."""
    if given is not None and given.device.type != "unimem":
        return given
    of_the_gpu = torch.cuda.current_stream if _C.is_capturing() else torch.cuda.default_stream
    return of_the_gpu(engines_device())


class _GpuEvent(torch.cuda.Event):
    """CUDA's own event, for another process or a graph to use."""

    def record(self, stream: Any = None) -> None:
        super().record(_gpus_stream(stream))

    def wait(self, stream: Any = None) -> None:
        super().wait(_gpus_stream(stream))


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        is_plain = isinstance(instance, torch.Event) and instance.device.type == "unimem"
        return is_plain or isinstance(instance, _GpuEvent)


class Event(metaclass=_EventType):
    """A point in the device's work, which can be waited for and, with `enable_timing`, timed.

    Instances are plain `torch.Event`s, because `torch.Event.elapsed_time` refuses a subclass. Only
    on the `cuda` engine can another process open an `interprocess` one.
    """

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        """Make an event that has not been recorded."""
        if (interprocess or external) and engines_device().type == "cuda":
            return _GpuEvent(enable_timing, blocking, interprocess, external)
        return torch.Event("unimem", enable_timing=enable_timing, blocking=blocking)

    @staticmethod
    def from_ipc_handle(device: DeviceLike, handle: bytes) -> Any:
        """Open another process's event."""
        if (gpu := engines_device()).type != "cuda":
            raise RuntimeError(
                "Only the cuda engine shares events between processes. Call synchronize(), then "
                "signal with a multiprocessing.Event."
            )
        return _GpuEvent.from_ipc_handle(gpu, handle)


def _with_id(stream: torch.Stream, stream_id: int) -> Stream:
    return Stream(
        stream_id=stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def current_stream(device: DeviceLike = None) -> Stream:
    """Return the calling thread's current stream on `device`."""
    current = accelerator().current_stream(resolve(device))
    return _with_id(current, current.stream_id)


def default_stream(device: DeviceLike = None) -> Stream:
    """Return the stream that is current on `device` until another is set."""
    return _with_id(current_stream(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    """Make `stream`, and its device, current. None changes nothing."""
    if stream is not None and stream.device.type != "unimem":
        raise ValueError(
            f"unimem's work cannot run on a stream of {stream.device}, such as an ExternalStream. "
            "Give the other library current_stream().cuda_stream instead."
        )
    if stream is not None:
        accelerator().set_stream(stream)


class StreamContext:
    """Context manager that makes a stream current. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[int, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_device(), current_stream(self.stream.device)))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            index, previous = self._outer.pop()
            set_stream(previous)
            set_device(index)


def stream(stream: torch.Stream | None) -> StreamContext:
    """Return a context manager that makes `stream` current."""
    return StreamContext(stream)


def synchronize(device: DeviceLike = None) -> None:
    """Wait until all of the device's work is done."""
    accelerator().synchronize(resolve(device))


def is_current_stream_capturing() -> bool:
    """Return whether this thread is capturing a CUDA graph."""
    return _C.is_capturing()
