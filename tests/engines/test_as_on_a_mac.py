"""What the mps engine needs, on the late engine, which has Metal's buffers and torch's cache."""

import inspect
import sys

import pytest
from helpers import ROOT, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")


def as_mps(body):
    variables = {
        "LATE_ENGINE_AS": "mps",
        "TORCH_UNIMEM_ENGINE": "",
        "PYTHONPATH": str(ROOT / "tests/support"),
    }
    return run_script("import late_engine\n" + inspect.cleandoc(body), variables)


def test_the_statistics_the_cache_and_the_limit_reach_activations():
    held, cached, emptied, limits = as_mps("""
        device, x = torch.unimem, torch.ones(2**20, device="unimem")
        def figures():
            device.synchronize(), x.sum(), device.synchronize()
            return [device.memory_allocated() >> 20, device.memory_reserved() >> 20]
        before = figures()
        grown = lambda: [now - then for now, then in zip(figures(), before)]
        activation = x.expand(16, -1) * 2
        found = [grown()]
        del activation
        found.append(grown())
        device.empty_cache()
        found.append(grown())
        device.set_per_process_memory_fraction(0.5)
        print(json.dumps([*found, late_engine.limits]))
    """)
    assert (held, cached, limits) == ([64, 64], [0, 64], [0.5])
    assert emptied[1] <= 0


def test_the_default_optimizer_is_the_for_loop():
    ops = as_mps("""
        weight = torch.ones(4, device="unimem", requires_grad=True)
        weight.grad = torch.ones_like(weight)
        with torch.profiler.profile() as profile:
            torch.optim.AdamW([weight]).step()
        print(json.dumps([event.name for event in profile.events()]))
    """)
    assert "aten::addcdiv_" in ops
    assert not [op for op in ops if "foreach" in op]


def test_a_convolutions_weight_gets_a_buffer_of_its_own_once():
    reasons, offset, same = as_mps("""
        make = lambda: torch.arange(216.0).view(8, 3, 3, 3)
        first = torch.ones(1, 3, 5, 5, device="unimem")
        weight, reasons = make().to("unimem", copy=True), []
        for _ in range(2):
            with torch_unimem.audit() as report:
                result = torch.conv2d(first, weight)
            reasons.append([record.reason for record in report.records])
        with torch_unimem.lend(weight) as (native,):
            offset = native.storage_offset()
        same = torch.equal(result.cpu(), torch.conv2d(torch.ones(1, 3, 5, 5), make()))
        print(json.dumps([reasons, offset, same]))
    """)
    assert reasons == [["weight given a buffer of its own, once, for convolutions"], []]
    assert (offset, same) == (0, True)
