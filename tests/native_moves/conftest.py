import os

import pytest
import torch
from gpu_helpers import native_gpu

from torch_unimem import _C, set_flags

os.environ["USE_HUB_KERNELS"] = "0"  # These tests download nothing.


@pytest.fixture(autouse=True)
def moving_natively(restore_flags):
    """With this placement, a GPU that has memory of its own checks the values too."""
    set_flags(native_moves=True, placement="host")
    yield
    torch.get_device_module(native_gpu()).synchronize()


@pytest.fixture
def at_any_size():
    _C.set_smallest_native_move(1)
    yield
    _C.set_smallest_native_move(2**20)
