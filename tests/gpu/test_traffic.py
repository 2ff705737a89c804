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
        ("decode", "8B", 12288, 2500 + DRIVERS),
        ("prefill", "8B", 12288, 3000 + DRIVERS),
        ("frozen_backward", "8B", 12288, 6200 + DRIVERS),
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


def mebibytes(asked, *names):
    print({name: value >> 20 for name, value in asked.items() if value > 2**20}, asked["waits"])
    return sum(asked[name] for name in names) / 2**20


def is_beside_kernels(asked):
    ways = ("uploaded", "downloaded")
    return all(asked[f"{way} beside kernels"] >= 0.9 * asked[way] - 64 for way in ways)


def test_a_full_fine_tune_passes_over_its_state_once():
    asked = passes("unimem", "full_fine_tune", "59M", 512)[-1]
    assert 896 <= mebibytes(asked, "uploaded", "downloaded", "in place") <= 1030
    assert asked["waits"] <= 1
    assert is_beside_kernels(asked)


def test_lora_streams_its_frozen_weights_and_keeps_what_it_trains():
    asked = passes("unimem", "lora", "8B", 12288)[-1]
    assert 0 < mebibytes(asked, "uploaded", "in place") <= 10500
    assert (asked["downloaded"] >> 20, asked["waits"] <= 1) == (0, True)
    assert is_beside_kernels(asked)


@pytest.mark.parametrize("way", ["batched_mm", "grouped_mm"])
def test_no_token_moves_more_than_its_experts(way):
    for asked in passes("unimem", "experts", way, 12288)[1:]:
        assert 1152 <= mebibytes(asked, "uploaded", "downloaded", "in place") <= 1400


def test_a_pipelines_models_take_turns():
    for asked in passes("unimem", "pictures", "", 6144)[2:]:
        assert 0 < mebibytes(asked, "uploaded", "downloaded", "in place") <= 4500
        assert is_beside_kernels(asked)


def test_prefetched_batches_cross_as_on_the_stock_device():
    ours, stock = (passes(device, "prefetch", "", 12288)[-1] for device in ("unimem", "cuda"))
    for name in ("uploaded", "uploaded beside kernels", "waits", "kernels"):
        assert ours[name] == stock[name]
    assert (stock["uploaded beside kernels"], stock["waits"]) == (1500 << 20, 0)


def test_a_token_costs_no_more_waits_than_on_a_stock_device_that_is_large_enough():
    ours, stock = passes("unimem", "decode", "8B", 12288), passes("cuda", "decode", "8B", 20000)
    assert ours[-1]["waits"] <= stock[-1]["waits"]
    assert ours[-1]["kernels"] == stock[-1]["kernels"]


def test_each_of_two_models_is_resident_from_the_fourth_pass_of_its_turn():
    uploaded = [asked["uploaded"] for asked in passes("unimem", "two_models", "8B", 12288)]
    assert max(uploaded[1], *uploaded[5:7], *uploaded[10:]) == 8  # The token.
