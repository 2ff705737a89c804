import os

import pytest
import torch

# These tests want the CPU's exact bits, also in child processes. tests/gpu has those for a GPU.
os.environ.setdefault("TORCH_UNIMEM_ENGINE", "cpu")

import torch_unimem

torch.unimem.init()  # So that no test depends on whether an earlier one has used the device.

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


@pytest.fixture(autouse=True)
def restore_flags():
    with torch_unimem.flags(**torch_unimem.get_flags()):
        yield


@pytest.fixture
def sharing(restore_flags):
    torch_unimem.set_flags(transfer="share")


@pytest.fixture
def cpu_stream(restore_flags):
    """For a test that compares random numbers with the CPU's."""
    torch_unimem.set_flags(random="cpu")
