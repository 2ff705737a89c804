import sys

import pytest
import torch
from helpers import U, run_script
from native import other_machine

MIB = 2**20
ATTEMPT = """
        def attempt(mib, device="unimem"):
            try:
                return torch.empty(mib * 2**20, dtype=torch.uint8, device=device)
            except torch.OutOfMemoryError as error:
                return str(error)
"""


def test_the_fraction_limits_the_pool_and_the_cache_is_dropped_first():
    message, stats = run_script(f"""{ATTEMPT}
        torch.unimem.set_per_process_memory_fraction(100.5 * 2**20 / torch.unimem.mem_get_info()[1])
        attempt(60)
        held = attempt(70).fill_(1)
        attempt(20)
        message = attempt(40)
        torch.unimem.set_per_process_memory_fraction(1.0)
        assert attempt(40).fill_(2).max() + held.max() == 3
        print(json.dumps([message, torch.unimem.memory_stats()]))
    """)
    for part in ("allocate 40.00 MiB", "70.00 MiB in use", "cache of 20.00 MiB", "limit is 100.5"):
        assert part in message
    assert (stats["num_ooms"], stats["num_alloc_retries"]) == (1, 2)


@pytest.mark.parametrize("fraction", [-0.1, 1.5, float("nan"), "half", True])
def test_a_bad_fraction_changes_nothing(fraction):
    with pytest.raises((TypeError, ValueError), match="from 0 to 1"):
        torch.unimem.set_per_process_memory_fraction(fraction)
    assert torch.unimem.get_per_process_memory_fraction() == 1


MEMINFO = {"proc/meminfo": f"MemTotal: {8000 * 1024} kB\nMemAvailable: {7000 * 1024} kB\n"}
SYSTEMS = {
    "machine": {"proc/meminfo": f"MemTotal: {1000 * 1024} kB\nMemAvailable: {300 * 1024} kB\n"},
    "cgroup 2": MEMINFO
    | {
        "proc/self/cgroup": "0::/jobs/ours\n",
        "sys/fs/cgroup/jobs/ours/memory.max": "max",
        "sys/fs/cgroup/jobs/memory.max": str(1000 * MIB),
        "sys/fs/cgroup/jobs/memory.current": str(800 * MIB),
        "sys/fs/cgroup/jobs/memory.stat": f"anon 5\ninactive_file {100 * MIB}\n",
    },
    "cgroup 1": MEMINFO
    | {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/ours\n",
        "sys/fs/cgroup/memory/ours/memory.limit_in_bytes": str(1000 * MIB),
        "sys/fs/cgroup/memory/ours/memory.usage_in_bytes": str(700 * MIB),
    },
    "cpuset": MEMINFO
    | {
        "proc/self/status": "Name:\tpython\nMems_allowed_list:\t0\n",
        "sys/devices/system/node/has_memory": "0-1\n",
        "sys/devices/system/node/node0/meminfo": f"Node 0 MemTotal: {1000 * 1024} kB\n"
        f"Node 0 MemFree: {250 * 1024} kB\nNode 0 Inactive(file): {50 * 1024} kB\n",
    },
}


@pytest.mark.skipif(sys.platform != "linux", reason="these files are Linux's")
@pytest.mark.parametrize("files", SYSTEMS.values(), ids=SYSTEMS)
def test_the_tightest_limit_holds_and_untouched_tensors_count(files, tmp_path):
    body = f"""{ATTEMPT}
        untouched = attempt(200).view(-1)
        message = attempt(200)
        untouched.fill_(1)  # A real system would now report less.
        attempt(200).view(-1)
        print(json.dumps([torch.unimem.mem_get_info(), message]))
    """
    info, message = run_script(body, other_machine(tmp_path, files))
    assert info == [300 * MIB, 1000 * MIB]
    assert "of 1000.00 MiB" in message


def test_more_than_the_machine_has_is_refused_before_it_is_touched():
    size = torch.unimem.mem_get_info()[1] * 6 // 10
    with pytest.raises(torch.OutOfMemoryError, match="have left"):
        [torch.empty(size, dtype=torch.uint8, device=U) for _ in range(2)]
    torch.unimem.empty_cache()


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
def test_the_process_carries_on_under_rlimit_as():
    message, total = run_script(f"""{ATTEMPT}
        import psutil, resource
        torch.set_num_threads(1)
        torch.ones(9, device="unimem").sum()
        room = psutil.Process().memory_info().vms + 40 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        attempt(30).view(-1)
        message = attempt(50)
        print(json.dumps([message, attempt(4).fill_(1).max().item()]))
    """)
    assert "RLIMIT_AS" in message
    assert total == 1


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
def test_the_cache_gives_way_to_other_allocators_under_rlimit_as():
    assert run_script(f"""{ATTEMPT}
        import numpy as np, psutil, resource
        torch.set_num_threads(1)
        torch.ones(9, device="unimem").sum()
        room = psutil.Process().memory_info().vms + 512 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        found = []
        for make in (np.empty, np.zeros):
            attempt(100).view(-1)
            found += [torch.unimem.memory_reserved() >= 100 * 2**20]
            found += [make(450 * 2**20, np.uint8).size >> 20]
        attempt(400).view(-1)
        print(json.dumps([*found, len(bytes(400 * 2**20)) >> 20]))
    """) == [True, 450, True, 450, 400]


@pytest.mark.skipif(sys.platform != "linux", reason="these files are Linux's")
def test_the_cache_gives_way_to_an_array_that_the_machine_has_no_room_for(tmp_path):
    body = f"""{ATTEMPT}
        import numpy as np
        attempt(100).fill_(1)
        found = []
        for mib in (10, 290):
            np.empty(mib * 2**20, np.uint8)
            found.append(torch.unimem.memory_reserved() >> 20)
        print(json.dumps(found))
    """
    assert run_script(body, other_machine(tmp_path, SYSTEMS["machine"])) == [100, 0]
