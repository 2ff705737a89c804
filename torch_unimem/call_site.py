"""Finds the line of the user's program that led to a call."""

import contextlib
import os
import sys
from types import FrameType

import torch

_LIBRARY = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
)


def user_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside torch and this package, and its `stacklevel`."""
    frame, level = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_LIBRARY) and frame.f_back:
        frame, level = frame.f_back, level + 1
    return frame, level
