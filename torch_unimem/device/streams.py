"""Streams and events. See Note [Streams share one queue] in csrc/runtime/guard.cpp."""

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
        """The handle of CUDA's default stream, on which the `cuda` engine queues all work."""
        return 0


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "unimem"


class Event(metaclass=_EventType):
    """A point in the device's work, which can be waited for and, with `enable_timing`, timed.

    Instances are plain `torch.Event`s, because `torch.Event.elapsed_time` refuses a subclass.
    """

    def __new__(  # type: ignore[misc]
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> torch.Event:
        """Make an event that has not been recorded."""
        if interprocess:
            raise ValueError(
                "unimem events cannot be shared between processes. Call synchronize(), then "
                "signal with a multiprocessing.Event."
            )
        return torch.Event("unimem", enable_timing=enable_timing, blocking=blocking)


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
