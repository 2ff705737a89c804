"""Random programs and torch's databases, with every tensor's move native."""

import pytest
import torch
from gpu_helpers import native_gpu, needs_cuda
from random_programs import NATIVE, Program, assert_alike, groups_of_one, seeds
from writing_ops import check_all

from torch_unimem import audit, flags

pytestmark = pytest.mark.usefixtures("at_any_size")


@needs_cuda
def test_values_metadata_and_errors_are_those_after_a_copy():
    retags = 0
    with groups_of_one("gloo", "nccl") as groups:
        for seed in seeds(60):
            with flags(native_moves=False):
                stock = Program(seed, "cuda", NATIVE, groups).play()
            with audit() as report:
                ours = Program(seed, "cuda", NATIVE, groups).play()
            assert_alike(ours, stock, seed)
            retags += report.retags
    assert retags > len(seeds(60))


def test_every_writing_op_leaves_the_source_alone():
    gpu = native_gpu()
    wait = torch.get_device_module(gpu).synchronize
    # The simulated GPU tries an op on zeros first, and with such pivots torch 2.11 crashes.
    ran, reached, _ = check_all(lambda x: x.to(gpu), wait, leave_out="ldl_solve")
    assert reached == set()
    assert len(ran) > 450
