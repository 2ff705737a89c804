"""Machines with several NUMA nodes, as their files describe them. Node 0 is this machine's own."""

import sys

import pytest
from helpers import run_script
from native import other_machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NUMA is Linux's")
MIB = 2**20
NODES = "sys/devices/system/node"
DEFAULT, PREFERRED, BIND, INTERLEAVE = range(4)
POLICIES = """
    import ctypes, platform
    set_call, get_call = {"x86_64": (238, 239), "aarch64": (237, 236)}[platform.machine()]
    syscall = ctypes.CDLL(None).syscall

    def numactl(mode):
        return syscall(set_call, mode, ctypes.byref(ctypes.c_uint64(mode > 0)), 65) == 0

    def policy_of(device):
        u, mode = torch.ones(2**22, device=device), ctypes.c_int()
        syscall(get_call, ctypes.byref(mode), None, 0, ctypes.c_void_p(u.data_ptr()), 2)
        return mode.value
"""


def machine(folder, cpus="0-1", memory="0-1", allowed="0-63"):
    """Node 0 is nearly full."""
    files = {
        f"{NODES}/has_cpu": f"{cpus}\n",
        f"{NODES}/has_memory": f"{memory}\n",
        f"{NODES}/node0/meminfo": f"Node 0 MemTotal: {4000 * 1024} kB\nNode 0 MemFree: 1024 kB\n",
        "proc/meminfo": f"MemTotal: {8000 * 1024} kB\nMemAvailable: {4000 * 1024} kB\n",
        "proc/self/status": f"Mems_allowed_list:\t{allowed}\n",
        "proc/self/cgroup": "",
    }
    return other_machine(folder, files)


def under_numactl(mode, expression, environment):
    found = run_script(
        f"{POLICIES}\n    print(json.dumps(numactl({mode}) and {expression}))", environment
    )
    if found is False:
        pytest.skip("this system forbids memory policies")
    return found


@pytest.mark.parametrize(
    ("nodes", "count"),
    [
        ({"cpus": "0", "memory": "0-1"}, 1),
        ({"cpus": "0-3", "memory": "0-4,12,20,28"}, 4),
        ({"cpus": "0-3", "memory": "0,2"}, 2),
        ({"cpus": "0-7", "memory": "0-7", "allowed": "2-3,6"}, 3),
    ],
    ids=["GH200", "four GH200s", "nodes without memory", "cpuset"],
)
def test_only_nodes_with_cpus_and_memory_are_devices(nodes, count, tmp_path):
    assert run_script("print(torch.unimem.device_count())", machine(tmp_path, **nodes)) == count


def test_one_full_node_is_no_lack_of_memory(tmp_path):
    body = """
        total = torch.ones(2**24, device="unimem").sum().item()
        print(json.dumps([total, *torch.unimem.mem_get_info()]))
    """
    assert run_script(body, machine(tmp_path)) == [2**24, 4000 * MIB, 8000 * MIB]


def test_memory_that_numactl_binds_is_the_limit(tmp_path):
    assert under_numactl(BIND, "torch.unimem.mem_get_info()", machine(tmp_path)) == [
        MIB,
        4000 * MIB,
    ]


@pytest.mark.parametrize(
    ("memory", "mode", "expected"),
    [("0-1", DEFAULT, PREFERRED), ("0-2", DEFAULT, DEFAULT), ("0-1", INTERLEAVE, DEFAULT)],
    ids=["two sockets", "a GPU's node", "numactl"],
)
def test_only_a_later_device_prefers_its_node(memory, mode, expected, tmp_path):
    environment = machine(tmp_path, memory=memory) | {"TORCH_UNIMEM_DEVICES": "3"}
    policies = "[policy_of('unimem'), policy_of('unimem:2')]"  # The third is on node 0 again.
    assert under_numactl(mode, policies, environment) == [DEFAULT, expected]
