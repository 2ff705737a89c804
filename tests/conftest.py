import os

import pytest
import torch

# These tests want the CPU's exact bits, also in child processes. tests/gpu has those for a GPU.
os.environ.setdefault("TORCH_UNIMEM_ENGINE", "cpu")

import torch_unimem

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


@pytest.fixture(autouse=True)
def restore_flags():
    with torch_unimem.flags(**torch_unimem.get_flags()):
        yield


@pytest.fixture
def cow(restore_flags):
    torch_unimem.set_flags(transfer="cow")
