"""The memory history, as torch's viewer reads it."""

import inspect
import pickle

import pytest
import torch
from helpers import U, run_script
from torch.cuda import _memory_viz

from torch_unimem import flags
from torch_unimem.device.memory import _dump_snapshot, _record_memory_history, _snapshot


@pytest.fixture(autouse=True)
def recording():
    _record_memory_history(stacks="python", clear_history=True)
    yield
    _record_memory_history(None, clear_history=True)


def line_of(entry):
    return next((f["line"] for f in entry["frames"] if f["filename"] == __file__), None)


def trace_of(address):
    return [e for e in _snapshot()["device_traces"][0] if e.get("addr") == address]


def test_a_block_has_the_stacks_of_its_allocation_and_of_its_end():
    line = inspect.currentframe().f_lineno
    u = torch.ones(999, device=U).cos()
    address = u.data_ptr()
    blocks = {b["address"]: b for s in torch.unimem.memory_snapshot() for b in s["blocks"]}
    del u
    assert line_of(blocks[address]) == line + 1
    assert [(e["action"], e["size"], line_of(e)) for e in trace_of(address)[-3:]] == [
        ("alloc", 3996, line + 1),
        ("free_requested", 3996, line + 4),
        ("free_completed", 3996, line + 4),
    ]


@pytest.mark.parametrize("transfer", ["share", "cow"])
def test_moved_bytes_are_a_segment_of_their_own_for_as_long_as_the_device_holds_them(transfer):
    x = torch.ones(999)
    address = x.data_ptr()
    with flags(transfer=transfer):
        moved, line = [x.to(U), x.to(U)], inspect.currentframe().f_lineno
    (segment,) = (s for s in _snapshot()["segments"] if s["address"] == address)
    assert (segment["is_adopted"], segment["total_size"]) == (True, 3996)
    assert line_of(segment["blocks"][0]) == line
    assert address not in {s["address"] for s in torch.unimem.memory_snapshot()}
    moved.pop()
    assert [e["action"] for e in trace_of(address)] == ["segment_alloc", "alloc"]
    moved.pop()
    assert [e["action"] for e in trace_of(address)][-2:] == ["free_completed", "segment_free"]


def test_played_backwards_the_history_keeps_every_block_in_a_segment(tmp_path):
    """That is how the viewer finds each earlier state."""
    model = torch.nn.Linear(900, 900).to(U)
    for _ in range(3):
        model(torch.ones(400, 900).to(U)).sum().backward()
        torch.empty(2**26, device=U)  # Its segment is one that can go.
        torch.unimem.empty_cache()
    _dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    segments = {s["address"]: s["total_size"] for s in snapshot["segments"]}
    blocks = {
        b["address"] for s in snapshot["segments"] for b in s["blocks"] if b["requested_size"]
    }
    (trace,) = filter(None, snapshot["device_traces"])
    for event in reversed(trace):
        action, address = event["action"], event["addr"]
        if action == "segment_free":
            segments[address] = event["size"]
        elif action == "segment_alloc":
            assert segments.pop(address) == event["size"]
        else:
            assert any(start <= address < start + size for start, size in segments.items())
            assert (address in blocks) == (action != "free_completed")
            blocks ^= {address} if action != "free_requested" else set()
    assert len({event["action"] for event in trace}) == 5
    assert "<html>" in _memory_viz.trace_plot(snapshot)


def test_the_settings_limit_what_is_kept():
    _record_memory_history(context=None, max_entries=3, clear_history=True)
    kept = [torch.empty(size, dtype=torch.uint8, device=U) for size in range(1, 9)]
    trace = _snapshot()["device_traces"][0]
    assert [(e["size"], e["frames"]) for e in trace] == [(len(t), []) for t in kept[-3:]]
    _record_memory_history(None)
    torch.empty(9, device=U)
    assert _snapshot()["device_traces"][0] == trace


@pytest.mark.parametrize("bad", [{"enabled": "yes"}, {"context": "x"}, {"max_entries": -1}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        _record_memory_history(**bad)


@pytest.mark.slow
def test_native_stacks_and_running_out_are_recorded_and_the_process_ends_well():
    body = """
        torch.unimem.memory._record_memory_history()
        kept = torch.ones(9, device="unimem")
        try:
            torch.empty(2**50, device="unimem")
        except torch.OutOfMemoryError:
            last = torch.unimem.memory._snapshot()["device_traces"][0][-1]
        print(json.dumps([last["action"], last["size"], [f["name"] for f in last["frames"]]]))
    """
    action, size, names = run_script(body)
    assert (action, size) == ("oom", 2**52)
    assert "<module>" in names
    assert any("at::" in name for name in names)


def test_a_kernel_that_allocates_under_the_generators_lock_does_not_wait_for_the_gil():
    body = """
        import faulthandler, threading
        faulthandler.dump_traceback_later(60, exit=True)
        torch.unimem.memory._record_memory_history(stacks="python", max_entries=99)
        odds = torch.ones(4, 50, device="unimem")
        draw = lambda: [torch.multinomial(odds, 5, replacement=True).shape for _ in range(5000)]
        (drawing := threading.Thread(target=draw)).start()
        while drawing.is_alive():
            torch.get_rng_state()
            os.sched_yield()
        frames = torch.unimem.memory._snapshot()["device_traces"][0][-1]["frames"]
        print(json.dumps([frame["name"] for frame in frames]))
    """
    assert "<lambda>" in run_script(body)
