"""The pool against a simple model, and at scale. Each runs in a process with an empty pool."""

import sys

import psutil
import pytest
from helpers import ROOT, run, run_script

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.slow
def test_seeded_runs_agree_with_the_model():
    done = run(ROOT / "tests/support/pool_model.py", env={"TORCH_UNIMEM_DEVICES": "2"})
    assert done.returncode == 0, done.stderr


@linux_only
@pytest.mark.parametrize("sizes", ["2**rng.uniform(12, 26.5)", "2**20 + step * 90_001"])
@pytest.mark.slow
def test_ever_changing_sizes_stay_within_the_bound(sizes):
    resident, peak = run_script(f"""
        import psutil, random
        torch.ones(2**20).fill_(1)
        rng, live, most = random.Random(0), [], 0
        start = psutil.Process().memory_info().rss
        for step in range(600):
            live.append(torch.ones(int({sizes}), dtype=torch.uint8, device="unimem"))
            if len(live) > 12:
                del live[rng.randrange(12)]
            most = max(most, psutil.Process().memory_info().rss - start)
        print(json.dumps([most, torch.unimem.max_memory_allocated()]))
    """)
    assert peak < resident <= 1.5 * peak + 128 * MIB


@linux_only
@pytest.mark.parametrize(("count", "nbytes"), [(50_000, 80 * 1024), (10_000, int(1.1 * MIB))])
def test_many_live_tensors_need_few_mappings_and_waste_little(count, nbytes):
    if psutil.virtual_memory().available < 1.2 * count * nbytes:
        pytest.skip("too little memory")
    mappings, reserved = run_script(f"""
        live = [torch.empty({nbytes}, dtype=torch.uint8, device="unimem") for _ in range({count})]
        mappings = len(open("/proc/self/maps").readlines())
        print(json.dumps([mappings, torch.unimem.memory_reserved()]))
    """)
    assert mappings < 2000
    assert count * nbytes <= reserved < 1.15 * count * nbytes
