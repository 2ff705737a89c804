"""Finds the line of the user's program that led to a call."""

import contextlib
import os
import site
import sys
from types import FrameType

import torch

_LIBRARY = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


_INSTALLED = tuple(
    folder + os.sep
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.__file__),
    )
)


def is_installed(frame: FrameType) -> bool:
    """Return whether a frame runs a library's code, and not the program's."""
    return frame.f_code.co_filename.startswith((*_INSTALLED, *_LIBRARY, "<frozen "))


def user_frame(past_libraries: bool = False) -> tuple[FrameType, int]:
    """Return the nearest frame outside torch and this package, and its `stacklevel`.

    With `past_libraries` it is the nearest in no installed package, if there is one.
    """
    frame, level = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_LIBRARY) and frame.f_back:
        frame, level = frame.f_back, level + 1
    outer, depth = frame, level
    while past_libraries and is_installed(outer) and outer.f_back:
        outer, depth = outer.f_back, depth + 1
    return (frame, level) if is_installed(outer) else (outer, depth)
