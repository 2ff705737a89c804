"""What crosses the link for models that do not fit. It needs no values, and no memory for them."""

import functools
import json
from pathlib import Path

import pytest
import simulated_gpu
from helpers import run

pytestmark = pytest.mark.skipif(
    (simulated_gpu.MODE, simulated_gpu.MACHINE) != ("counting", "discrete"),
    reason="the models are never touched only where kernels are counted",
)


@functools.cache
def passes(device, work, size, mebibytes):
    script = Path(__file__).with_name("link_traffic.py")
    done = run(script, device, work, size, env={"SIMULATED_GPU_MEMORY_MIB": str(mebibytes)})
    assert done.returncode == 0, done.stderr
    assert "OOM" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1])


DRIVERS = 330  # Its margin, and what its kernels and handles take.


# The last bound is what does not fit of the weights that a pass reads, and 6% of the GPU.
@pytest.mark.parametrize(
    ("work", "size", "mebibytes", "most"),
    [
        ("decode", "8B", 12288, 2750 + DRIVERS),
        ("prefill", "8B", 12288, 3000 + DRIVERS),
        ("frozen_backward", "8B", 12288, 6400 + DRIVERS),
        ("decode", "13B", 16384, 24513 - 16384 + 983 + DRIVERS),
    ],
)
def test_a_warm_pass_uploads_little_more_than_what_does_not_fit(work, size, mebibytes, most):
    warm = passes("unimem", work, size, mebibytes)[2:]
    for asked in warm:
        print(work, size, asked)
        assert 0 < asked["uploaded"] <= most << 20
        assert asked["downloaded"] <= 8
        assert asked["uploaded from pageable memory"] < 2**16
    assert asked["uploaded beside kernels"] > 0.9 * asked["uploaded"]
    assert (asked["waits"], asked["registrations"]) == (1, 0)
    # torch's cache may grow once more while the order of the uploads is being learnt.
    assert sum(asked["waits"] > 1 for asked in warm) <= 1


@pytest.mark.parametrize("work", ["chat", "decode", "prefill", "frozen_backward", "two_models"])
def test_a_full_gpu_leaves_the_driver_256_mib(work):
    assert min(asked["free"] for asked in passes("unimem", work, "8B", 12288)) >= 256 << 20


def test_a_token_costs_no_more_waits_than_on_a_stock_device_that_is_large_enough():
    ours, stock = passes("unimem", "decode", "8B", 12288), passes("cuda", "decode", "8B", 20000)
    assert ours[-1]["waits"] <= stock[-1]["waits"]
    assert ours[-1]["kernels"] == stock[-1]["kernels"]


def test_each_of_two_models_is_resident_from_the_fourth_pass_of_its_turn():
    uploaded = [asked["uploaded"] for asked in passes("unimem", "two_models", "8B", 12288)]
    assert max(uploaded[1], *uploaded[5:7], *uploaded[10:]) == 8  # The token.
