"""These tests are a program for CUDA, redirected to the `cuda` engine."""

import os

import pytest
import torch

from torch_unimem import redirect
from torch_unimem.engines import choice

os.environ["USE_HUB_KERNELS"] = "0"  # These tests download nothing.
torch.backends.cudnn.allow_tf32 = False  # Results are compared with the CPU's.
redirect()


@pytest.fixture(autouse=True)
def still_on_the_gpu():
    assert choice.resolve() == "cuda", "these tests need the cuda engine: run `make test-gpu`"
    yield
    torch.cuda.synchronize()
    assert choice.resolve() == "cuda"
