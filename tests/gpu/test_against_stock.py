"""Seeded random programs give on unimem what they give on the stock device."""

from gpu_helpers import needs_cuda
from helpers import U
from random_programs import WITH_CUDA, Program, assert_alike, groups_of_one, seeds

from torch_unimem import audit, flags

pytestmark = needs_cuda


def test_values_metadata_and_errors_are_the_stock_devices():
    retags = 0
    with groups_of_one("gloo", "nccl") as groups, flags(strict_devices=True):
        for seed in seeds(60):
            stock = Program(seed, "cuda", WITH_CUDA, groups).play()
            with audit() as report:
                ours = Program(seed, U, WITH_CUDA, groups).play()
            assert_alike(ours, stock, seed)
            retags += report.retags
    assert retags > len(seeds(60))
