"""How each GPU is linked to the host and to the other GPUs, from sysfs and NVML."""

import contextlib
import itertools
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_unimem.cli.info.host import read

ON_DIE, C2C = "on-die", "NVLink-C2C"
_VENDORS = {"0x10de": ("NVIDIA", "cuda"), "0x1002": ("AMD", "cuda"), "0x8086": ("Intel", "xpu")}
# Each PCIe generation's transfers in GT/s, and the share of them that its line code leaves.
_PCIE = {1: (2.5, 0.8), 2: (5, 0.8), 3: (8, 128 / 130), 4: (16, 128 / 130), 5: (32, 128 / 130)}
_PCIE[6] = (64, 242 / 256)


@dataclass
class GpuLink:
    """A GPU and its link to the host. `bytes_per_second` is one way, where it is known."""

    name: str
    address: str
    engine: str
    link: str
    bytes_per_second: float | None = None
    nvlink_peers: list[str] = field(default_factory=list)


def _pcie(generation: int, width: int) -> tuple[str, float | None]:
    if generation not in _PCIE or not 0 < width <= 32:
        return "PCIe", None
    transfers, efficiency = _PCIE[generation]
    return f"PCIe {generation}.0 x{width}", transfers * efficiency * width / 8 * 1e9


def _is_on_die(device: Path, vendor: str) -> bool:
    if vendor == "Intel":
        return device.name.endswith(":00:02.0")
    try:  # amdgpu's metrics have format 1 on cards, and 2 or 3 on APUs.
        return (device / "gpu_metrics").read_bytes()[2] >= 2
    except (OSError, IndexError):
        return False


def _sysfs_link(device: Path) -> tuple[str, float | None]:
    """An idle link slows down, so go by the most that the device and all bridges above allow."""
    chain = [p for p in (device.resolve(), *device.resolve().parents) if (p / "vendor").exists()]
    # Intel's and AMD's cards hide the real link behind a switch of their own: the top two have it.
    speeds = [re.match(r"[\d.]+", read(part / "max_link_speed")) for part in chain[-2:]]
    widths = [int(read(part / "max_link_width") or 0) for part in chain[-2:]]
    slowest = min((float(speed[0]) for speed in speeds if speed), default=0)
    generation = next((number for number, (rate, _) in _PCIE.items() if rate == slowest), 0)
    return _pcie(generation, min(widths))


def _from_sysfs(root: Path) -> list[GpuLink]:
    found = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        vendor, engine = _VENDORS.get(read(device / "vendor"), ("", ""))
        # Display controllers, and the processing accelerators that AMD's Instinct cards are.
        kinds = ("0x03", "0x12") if vendor == "AMD" else ("0x03",)
        if vendor and read(device / "class").startswith(kinds):
            link = (ON_DIE, None) if _is_on_die(device, vendor) else _sysfs_link(device)
            found.append(GpuLink(f"{vendor} {read(device / 'device')}", device.name, engine, *link))
    return found


def _nvml_link(nvml: Any, handle: Any) -> tuple[str, float | None]:
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetC2cModeInfoV1(handle).isC2cEnabled:
            wanted = [nvml.NVML_FI_DEV_C2C_LINK_COUNT, nvml.NVML_FI_DEV_C2C_LINK_GET_MAX_BW]
            links, megabytes = (
                0 if value.nvmlReturn else value.value.uiVal
                for value in nvml.nvmlDeviceGetFieldValues(handle, wanted)
            )
            return C2C, links * megabytes * 1e6 or None
    generation = nvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
    return _pcie(generation, nvml.nvmlDeviceGetCurrPcieLinkWidth(handle))


def _from_nvml() -> list[GpuLink]:
    try:
        import pynvml as nvml
    except ImportError:
        return []
    found: list[tuple[Any, GpuLink]] = []
    with contextlib.suppress(nvml.NVMLError), contextlib.ExitStack() as stack:
        nvml.nvmlInit()
        stack.callback(nvml.nvmlShutdown)
        for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            address = nvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:]
            name = nvml.nvmlDeviceGetName(handle)
            found.append((handle, GpuLink(name, address, "cuda", *_nvml_link(nvml, handle))))
        for (ours, gpu), (theirs, peer) in itertools.permutations(found, 2):
            status = nvml.nvmlDeviceGetP2PStatus(ours, theirs, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
            if status == nvml.NVML_P2P_STATUS_OK:
                gpu.nvlink_peers.append(peer.address)
    return [gpu for _, gpu in found]


def gpu_links(root: Path = Path("/")) -> list[GpuLink]:
    """Return every GPU that the system shows, whether or not torch can use it."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [GpuLink("Apple GPU", "", "mps", ON_DIE)]
    if (root / "etc/nv_tegra_release").exists():
        return [GpuLink("NVIDIA Jetson", "", "cuda", ON_DIE)]
    return list({gpu.address: gpu for gpu in (*_from_sysfs(root), *_from_nvml())}.values())
