import mmap
import sys
from pathlib import Path

import pytest
import torch
from helpers import U, assert_same, run_script

from torch_unimem import flags, page_size, reserve

MIB = 2**20
HUGETLB = {"huge_only": 2 * MIB, "huge1g_only": 1024 * MIB}
TRANSPARENT = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def free_hugetlb_pages(policy):
    path = Path(f"/sys/kernel/mm/hugepages/hugepages-{HUGETLB[policy] // 1024}kB/free_hugepages")
    return int(path.read_text()) if path.exists() else 0


def filled(nbytes, policy):
    with flags(pages=policy):
        return torch.ones(nbytes, dtype=torch.uint8, device=U)


def test_a_cached_block_is_reused_only_under_a_policy_that_it_satisfies():
    if not TRANSPARENT.exists() or "[never]" in TRANSPARENT.read_text():
        pytest.skip("this system has no transparent huge pages")
    for _ in range(2):
        assert page_size(filled(32 * MIB, "huge_first")) > mmap.PAGESIZE
        assert page_size(filled(32 * MIB, "normal_only")) == mmap.PAGESIZE
        assert page_size(filled(MIB, "huge_first")) == mmap.PAGESIZE


@pytest.mark.parametrize("policy", HUGETLB)
def test_missing_hugetlb_pages_are_an_error_that_says_how_to_reserve_them(policy):
    remedy = f"hugepages-{HUGETLB[policy] // 1024}kB/nr_hugepages"
    filled(4096, "huge_first")  # A cached normal block must not do.
    nbytes = 4096 + free_hugetlb_pages(policy) * HUGETLB[policy]
    with pytest.raises(torch.OutOfMemoryError, match=remedy if sys.platform == "linux" else "base"):
        filled(nbytes, policy)
    assert_same(filled(4, "huge_first"), torch.ones(4, dtype=torch.uint8))


@pytest.mark.parametrize("policy", HUGETLB)
def test_hugetlb_pages_are_real_and_survive_a_fork_with_none_to_spare(policy):
    pages = free_hugetlb_pages(policy)
    if not 0 < pages * HUGETLB[policy] <= 2048 * MIB:
        pytest.skip("needs a small pool of hugetlb pages")
    report = run_script(f"""
        with torch.unimem.flags(pages={policy!r}):
            u = torch.empty({pages * HUGETLB[policy]}, dtype=torch.uint8, device="unimem")
        bytes_ = u.cpu().numpy()
        bytes_[:] = 1
        if (child := os.fork()) == 0:
            bytes_ += 1
            os._exit(int(bytes_.max() != 2 or bytes_.min() != 2))
        bytes_ += 5
        status = os.waitpid(child, 0)[1]
        print(json.dumps([torch.unimem.page_size(u), status, int(bytes_.min()), int(bytes_.max())]))
    """)
    assert report == [HUGETLB[policy], 0, 6, 6]


def test_after_a_reservation_the_steady_state_maps_and_faults_nothing():
    before, after, faults, left = run_script("""
        import resource
        def counts():
            stats = torch.unimem.memory_stats()
            return [stats["num_device_alloc"], stats["num_device_free"]]
        torch.set_num_threads(1)
        torch.unimem.set_flags(pages="normal_only", engine="cpu")
        torch.ones(4096, device="unimem") * 2
        torch.unimem.reserve("300 MiB")
        before, faults = counts(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for size in range(1, 20_000_000, 99_991):
            torch.ones(size, device="unimem") * 2
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        after = counts()
        torch.unimem.empty_cache()
        print(json.dumps([before, after, faults, torch.unimem.memory_reserved()]))
    """)
    assert before == after
    assert faults < 2000  # Of the 39,000 pages in use at the end.
    assert left == 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="not a size"):
        reserve(-1)
    with pytest.raises(torch.OutOfMemoryError):
        reserve("900T")
    with pytest.raises(TypeError, match="not meta"):
        page_size(torch.empty(1, device="meta"))
