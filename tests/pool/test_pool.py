import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import U, assert_same, data, run_script

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_memory_counts_what_the_devices_tensors_hold():
    before = torch.unimem.memory_allocated()
    u = data(1024).to(U)
    cpu_result = data(1024) * 2
    assert torch.unimem.memory_allocated() == before + 4096
    result = u * 2
    assert torch.unimem.memory_allocated() == before + 8192
    assert result.data_ptr() % 256 == 0
    result, u = result.cpu(), u.cpu()
    assert torch.unimem.memory_allocated() == before
    assert_same(result, cpu_result, device="cpu")


def test_a_steady_loop_maps_nothing_new():
    u = torch.ones(4 * MIB, device=U)
    mappings = []
    for _ in range(10):
        ((u + u) * u).sum()
        mappings.append(torch.unimem.memory_stats()["num_device_alloc"])
    assert len(set(mappings)) == 1


def test_a_freed_place_is_not_given_out_once_another_block_covers_part_of_it():
    overlap = run_script("""
        def new(mib):
            return torch.empty(mib * 2**20, dtype=torch.uint8, device="unimem")

        first, second = new(2), new(3)
        del first, second
        live = [new(4), new(3), new(2)]
        spans = sorted((t.data_ptr(), t.data_ptr() + len(t)) for t in live)
        print(json.dumps([a[1] > b[0] for a, b in zip(spans, spans[1:])]))
    """)
    assert overlap == [False, False]


def test_tensors_that_stay_in_freed_places_strand_few_holes():
    in_use, reserved = run_script("""
        def new(nbytes):
            return torch.empty(nbytes, dtype=torch.uint8, device="unimem")

        kept = []
        for nbytes in range(2**20 + 4096, 2**20 + 4096 + 400 * 256, 256):
            before, freed = new(nbytes - 256), new(nbytes)
            del before, freed
            kept.append(new(nbytes))
        print(json.dumps([torch.unimem.memory_allocated(), torch.unimem.memory_reserved()]))
    """)
    assert reserved < in_use + 64 * MIB  # One segment.


def test_a_freed_place_does_not_split_a_reservation():
    before, after = run_script("""
        def new(mib):
            return torch.empty(mib * 2**20, dtype=torch.uint8, device="unimem")

        torch.unimem.reserve("64 MiB")
        reserved = torch.unimem.memory_reserved()
        first, second = new(30), new(2)
        del first, second
        live = new(2), new(40)
        print(json.dumps([reserved, torch.unimem.memory_reserved()]))
    """)
    assert after == before


@linux_only
def test_empty_cache_gives_the_pages_back():
    torch.ones(64 * MIB, device=U)
    resident = psutil.Process().memory_info().rss
    torch.unimem.empty_cache()
    assert resident - psutil.Process().memory_info().rss > 250 * MIB


@linux_only
def test_large_blocks_ask_for_transparent_huge_pages():
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no transparent huge pages")
    u = torch.ones(16 * MIB, device=U)
    smaps = Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S)
    (advice,) = (f for a, b, f in mappings if int(a, 16) <= u.data_ptr() < int(b, 16))
    assert "hg" in advice.split()


def test_an_impossible_request_raises_and_the_device_carries_on():
    with pytest.raises(torch.OutOfMemoryError, match="unimem is out of memory"):
        torch.empty(2**60, dtype=torch.uint8, device=U)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1, device=U).expand(2**58) + 1
    assert_same(torch.ones(3, device=U) + 1, torch.full((3,), 2.0))
