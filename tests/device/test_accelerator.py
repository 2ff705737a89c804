"""torch.accelerator, streams, events, the profiler and the default device."""

import json
import threading
import time

import pytest
import torch
from helpers import U, assert_same, data
from torch import nn
from torch.profiler import ProfilerActivity, profile

accelerator = torch.accelerator


def test_the_accelerator_is_unimem():
    assert accelerator.is_available()
    assert accelerator.current_accelerator().type == U
    assert accelerator.device_count() == torch.unimem.device_count()
    assert torch.get_device_module() is torch.unimem
    assert torch.float64 in accelerator.get_device_capability()["supported_dtypes"]
    with accelerator.device_index(0):
        assert torch.ones(1, device=0).device == torch.device(U, 0)
    accelerator.synchronize()


def test_the_accelerators_memory_functions():
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    torch.empty(2**20, dtype=torch.uint8, device=U)
    assert accelerator.memory_allocated() == before
    assert accelerator.max_memory_allocated() == before + 2**20
    free, total = accelerator.get_memory_info()
    assert 0 < free <= total


@pytest.mark.parametrize("make", [torch.unimem.Stream, torch.Stream])
def test_a_stream_is_current_inside_its_block_and_in_its_thread_only(make):
    side, seen = make(), []
    assert side != torch.unimem.default_stream() == torch.unimem.current_stream()
    for block in (side, torch.unimem.stream(side)):
        with block:
            assert torch.unimem.current_stream() == accelerator.current_stream() == side
            thread = threading.Thread(target=lambda: seen.append(torch.unimem.current_stream()))
            thread.start()
            thread.join()
        assert torch.unimem.current_stream() == torch.unimem.default_stream()
    assert seen == [torch.unimem.default_stream()] * 2


@pytest.mark.parametrize("make", [torch.unimem.Event, torch.Event])
def test_timed_events_measure_the_time_between_their_records(make):
    events = [make(enable_timing=True) for _ in range(3)]
    clock = []
    for event in events:
        torch.ones(1000, device=U).sum()
        clock.append(time.monotonic())
        event.record()
        clock.append(time.monotonic())
    first, _, last = events
    last.synchronize()
    assert last.query()
    for n in (1, 2):  # Each record lies between its two readings of the clock.
        seconds = first.elapsed_time(events[n]) / 1000
        assert 0 < clock[2 * n] - clock[1] <= seconds <= clock[2 * n + 1] - clock[0]
    with pytest.raises((ValueError, RuntimeError), match="recorded"):
        first.elapsed_time(make(enable_timing=True))
    untimed = make()
    untimed.record()
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        first.elapsed_time(untimed)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_profiler_shows_each_op_once_with_its_time_and_memory(on_device):
    u = data(64, 64).to(U)
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.PrivateUse1] * on_device
    with profile(activities=activities, profile_memory=True, record_shapes=True) as profiler:
        _kept = u @ u
    (mm,) = (event for event in profiler.key_averages() if event.key == "aten::mm")
    assert mm.count == 1
    assert mm.cpu_time_total > 0
    assert (mm.device_time_total > 0) == on_device
    assert (mm.device_memory_usage, mm.cpu_memory_usage) == (64 * 64 * 4, 0)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_profiler_has_a_lane_for_the_device_if_asked(on_device, tmp_path):
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.PrivateUse1] * on_device
    with profile(activities=activities) as profiler:
        data(64).to(U).cos()
        with torch.unimem.flags(transfer="copy"):
            data(8).to(U)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {
        e["pid"] for e in events if e.get("name") == "process_labels" and e["args"]["labels"] == U
    }
    ours = [event for event in events if event["pid"] in lanes]
    rows = {e["tid"]: e["args"]["name"] for e in ours if e["name"] == "thread_name"}
    shown = {
        (rows[e["tid"]], e["name"], e.get("args", {}).get("bytes")) for e in ours if e["ph"] == "X"
    }
    expected = {
        ("moves", "unimem::move", "256"),
        ("ops", "aten::cos (cpu engine)", None),
        ("ops", "aten::copy_ (cpu engine)", None),
        ("copies", "unimem::copy", "32"),
    }
    assert shown == (expected if on_device else set())


@pytest.mark.usefixtures("cpu_stream")
def test_the_default_device():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))(torch.randn(2, 3)) + torch.arange(4)

    expected = build()
    with torch.device(U):
        assert_same(build(), expected)
    torch.set_default_device(U)
    try:
        actual = build()
        assert torch.get_default_device() == torch.device(U, 0)
    finally:
        torch.set_default_device(None)
    assert_same(actual, expected)
