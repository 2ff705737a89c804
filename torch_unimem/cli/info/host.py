"""Page sizes and NUMA nodes, from sysfs."""

import mmap
import re
from pathlib import Path
from typing import Any


def read(path: Path) -> str:
    """Return a sysfs file's text, or nothing if it is missing or refuses."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def pages(root: Path) -> dict[str, Any]:
    """Return the base page size, and what huge pages there are."""
    folder = root / "sys/kernel/mm"
    mode = re.search(r"\[(\w+)\]", read(folder / "transparent_hugepage/enabled"))
    size = read(folder / "transparent_hugepage/hpage_pmd_size")
    pools = [
        {
            "bytes": int(pool.name.removeprefix("hugepages-").removesuffix("kB")) * 1024,
            "total": int(read(pool / "nr_hugepages") or 0),
            "free": int(read(pool / "free_hugepages") or 0),
        }
        for pool in folder.glob("hugepages/hugepages-*kB")
    ]
    return {
        "base_bytes": mmap.PAGESIZE,
        "transparent": {"mode": mode[1], "bytes": int(size or 0)} if mode else None,
        "hugetlb": sorted(pools, key=lambda pool: pool["bytes"]),
    }


def numa_nodes(root: Path) -> list[dict[str, Any]]:
    """Return each node's CPUs and memory, and its distance to every node."""
    nodes = {int(p.name[4:]): p for p in root.glob("sys/devices/system/node/node[0-9]*")}
    found = []
    for number, folder in sorted(nodes.items()):
        total = re.search(r"MemTotal: +(\d+)", read(folder / "meminfo"))
        found.append(
            {
                "node": number,
                "cpus": read(folder / "cpulist"),
                "memory_bytes": int(total[1]) * 1024 if total else 0,
                "distances": list(map(int, read(folder / "distance").split())),
            }
        )
    return found
