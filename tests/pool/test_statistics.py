import pickle

import numpy as np
import pytest
import torch
from helpers import U, data
from torch.cuda import _memory_viz

from torch_unimem import flags, memory_adopted


def test_peaks_and_resets_agree_with_torch_accelerator():
    torch.unimem.reset_peak_memory_stats()
    before = torch.unimem.memory_allocated()
    torch.empty(2**20, device=U)
    assert torch.accelerator.memory_allocated() == before
    assert torch.accelerator.max_memory_allocated() == before + 2**22
    assert (
        torch.unimem.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"]
        == before + 2**22
    )
    torch.accelerator.reset_peak_memory_stats()
    assert torch.unimem.max_memory_allocated() == before
    torch.unimem.reset_accumulated_memory_stats()
    assert torch.unimem.memory_stats()["allocation.all.freed"] == 0
    free, total = torch.unimem.mem_get_info()
    assert 0 < free < total == torch.accelerator.get_memory_info()[1]


@pytest.mark.parametrize("transfer", ["share", "cow"])
def test_adopted_bytes_are_counted_once_and_while_the_device_holds_them(transfer):
    x, owned = data(1000), torch.empty(1000, device=U).cpu()
    before, allocated = memory_adopted(), torch.unimem.memory_allocated()
    with flags(transfer=transfer):
        moved = [x.to(U), x[10:].to(U), owned.to(U)]
    assert torch.unimem.memory_stats()["adopted_bytes.all.current"] == before + 4000
    assert torch.unimem.memory_allocated() == allocated + 4000 + 4096
    del moved[0]
    moved[0].resize_(5000)
    assert memory_adopted() == before


@pytest.mark.usefixtures("sharing")
def test_overlapping_foreign_buffers_count_once():
    array, before = np.zeros(100, np.uint8), memory_adopted()
    _moved = [torch.from_numpy(part).to(U) for part in (array[:60], array[40:], array[45:50])]
    assert memory_adopted() == before + 100


def test_the_summary_shows_both_kinds_of_bytes():
    full, short = torch.unimem.memory_summary(), torch.unimem.memory_summary(abbreviated=True)
    assert all(title in short for title in ("Allocated memory", "Adopted memory", "unimem:0"))
    assert "above 1 MiB" in full
    assert "above 1 MiB" not in short


def test_torchs_viewer_draws_a_snapshot(tmp_path):
    u = torch.empty(30 * 2**20 + 4, dtype=torch.uint8, device=U)
    torch.unimem.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    blocks = {b["address"]: b for segment in snapshot["segments"] for b in segment["blocks"]}
    assert blocks[u.data_ptr()]["requested_size"] == u.numel()
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert f" {u.numel()}\n" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "<html>" in _memory_viz.segment_plot(snapshot)


@pytest.mark.parametrize("write", [torch.Tensor.neg_, torch.Tensor.zero_])
@pytest.mark.parametrize("born_on", ["cpu", U])
def test_the_copy_at_a_first_write_does_not_raise_the_peak(born_on, write):
    source = torch.ones(1024, device=born_on)
    host, u = source.cpu(), source.to(U)
    torch.unimem.reset_peak_memory_stats()
    before = torch.unimem.memory_allocated()
    write(u)
    assert (torch.unimem.max_memory_allocated(), torch.unimem.memory_allocated()) == (before,) * 2
    assert host.sum() == 1024


def test_a_first_write_that_finds_no_memory_leaves_the_tensor_counted():
    host = torch.ones(2**24)
    u = host.to(U)
    torch.unimem.empty_cache()
    before = torch.unimem.memory_allocated()
    torch.unimem.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            u.neg_()
    finally:
        torch.unimem.set_per_process_memory_fraction(1.0)
    assert torch.unimem.memory_allocated() == before
    del u
    assert torch.unimem.memory_allocated() == before - host.nbytes
