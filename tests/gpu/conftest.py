import pytest
import torch

from torch_unimem.engines import choice

torch.backends.cudnn.allow_tf32 = False  # Results are compared with the CPU's.


@pytest.fixture(autouse=True)
def still_on_the_gpu():
    """Without this, a test could pass on the cpu engine."""
    name = choice.resolve()
    assert name != "cpu", "these tests need a GPU engine: run `make test-gpu`"
    torch.unimem.empty_cache()  # Or what an earlier test has freed would decide what is copied.
    yield
    torch.unimem.synchronize()
    assert choice.resolve(name) == name


@pytest.fixture
def on_the_host(restore_flags):
    """For a test of bytes in the host's memory, where a GPU with its own would not keep them."""
    torch.unimem.set_flags(placement="host")
