import json
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import run, run_script
from native import other_machine

from torch_unimem.cli import main
from torch_unimem.cli.info import command, links
from torch_unimem.cli.tables import as_markdown

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sysfs and NVML are Linux's")


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.rstrip("_")).write_text(f"{text}\n")


def plug(root, chain, vendor, **files):
    """Add a GPU below a chain of (address, GT/s, lanes), which starts at the root port."""
    folder = root / "sys/devices/pci0000:00"
    for address, speed, width in chain:
        folder /= address
        write(folder, vendor=vendor, max_link_speed=f"{speed} GT/s PCIe", max_link_width=width)
    write(folder, class_="0x030000", device="0x1234", **files)
    write(root / "sys/bus/pci/devices")
    (root / "sys/bus/pci/devices" / address).symlink_to(folder)


@pytest.fixture
def nvml(monkeypatch):
    """The real module, so that every name must exist, over GPUs that the test describes."""
    import pynvml

    gpus = []

    def c2c(gpu):
        if "c2c" not in gpu:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.c_nvmlC2cModeInfo_v1_t(1)

    def fields(gpu, wanted):
        known = dict(zip((170, 172), gpu["c2c"], strict=True))
        return [
            pynvml.c_nvmlFieldValue_t(value=pynvml.c_nvmlValue_t(uiVal=known[f])) for f in wanted
        ]

    for name, call in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(gpus),
        "DeviceGetHandleByIndex": gpus.__getitem__,
        "DeviceGetName": lambda gpu: gpu["name"],
        "DeviceGetPciInfo": lambda gpu: SimpleNamespace(busId=f"00000000:{gpu['bus']}:00.0"),
        "DeviceGetC2cModeInfoV1": c2c,
        "DeviceGetFieldValues": fields,
        "DeviceGetMaxPcieLinkGeneration": lambda _: 5,
        "DeviceGetCurrPcieLinkWidth": lambda _: 16,
        "DeviceGetP2PStatus": lambda a, b, _: 0 if "nvlink" in a and "nvlink" in b else 5,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    return gpus


def test_info_names_this_torch_and_gives_a_reason_for_each_engine():
    report = json.loads(run("-m", "torch_unimem", "info", "--json").stdout)
    assert report["machine"]["torch"] == torch.__version__
    assert [name for name, e in report["engines"].items() if e["used"]] == [report["engine"]]
    assert "built without Metal" in report["engines"]["mps"]["why"]
    assert "| mps | no | torch " in as_markdown(command.blocks(report))


@pytest.mark.usefixtures("nvml")
def test_a_link_is_as_fast_as_its_slower_end(tmp_path):
    plug(tmp_path, [("0000:00:01.0", 8.0, 16), ("0000:01:00.0", 16.0, 8)], "0x10de")
    switch = [("0000:02:00.0", 16.0, 16), ("0000:03:01.0", 2.5, 1), ("0000:04:00.0", 2.5, 1)]
    plug(tmp_path, [("0000:00:03.0", 32.0, 16), *switch], "0x8086")
    plug(tmp_path, [("0000:00:04.0", 8.0, 1), ("0000:05:00.0", 8.0, 1)], "0x1a03")
    found = [(gpu.link, round(gpu.bytes_per_second / 1e9, 1)) for gpu in links.gpu_links(tmp_path)]
    assert found == [("PCIe 3.0 x8", 7.9), ("PCIe 4.0 x16", 31.5)]
    assert not command.describe_hardware(tmp_path, {})["physically_unified"]


@pytest.mark.usefixtures("nvml")
@pytest.mark.parametrize(
    ("address", "vendor", "files"),
    [("0000:00:02.0", "0x8086", {}), ("0000:c5:00.0", "0x1002", {"gpu_metrics": "\x08\x01\x03"})],
)
def test_an_integrated_gpu_means_unified_memory(address, vendor, files, tmp_path):
    plug(tmp_path, [(address, 16.0, 16)], vendor, **files)
    found = command.describe_hardware(tmp_path, {})
    assert (found["physically_unified"], found["gpus"][0]["link"]) == (True, "on-die")


def test_nvml_tells_c2c_and_nvlink_from_pcie(nvml, tmp_path):
    plug(tmp_path, [("0000:0a:00.0", 2.5, 1)], "0x10de")
    nvml.append({"name": "a", "bus": "0A", "c2c": (10, 45_000), "nvlink": True})
    nvml += [{"name": "b", "bus": "0B", "nvlink": True}, {"name": "c", "bus": "0C"}]
    found = command.describe_hardware(tmp_path, {})
    assert [gpu["link"] for gpu in found["gpus"]] == ["NVLink-C2C", *["PCIe 5.0 x16"] * 2]
    assert found["gpus"][0]["bytes_per_second"] == 450e9
    assert [pair["link"] for pair in found["gpu_to_gpu"]] == ["NVLink", "PCIe", "PCIe"]


def test_nodes_and_pages_come_from_sysfs(tmp_path):
    for node, distance in ((0, "10 80"), (10, "80 10")):
        meminfo = f"Node {node} MemTotal: 2048 kB"
        write(tmp_path / f"sys/devices/system/node/node{node}", distance=distance, meminfo=meminfo)
    write(tmp_path / "sys/kernel/mm/hugepages/hugepages-2048kB", nr_hugepages=8, free_hugepages=3)
    found = command.describe_hardware(tmp_path, {})
    assert found["numa_nodes"][1] == {
        "node": 10,
        "cpus": "",
        "memory_bytes": 2**21,
        "distances": [80, 10],
    }
    assert found["pages"]["hugetlb"] == [{"bytes": 2**21, "total": 8, "free": 3}]


def test_it_fits_80_columns(capsys):
    assert main(["info"]) == 0
    assert 60 < max(map(len, capsys.readouterr().out.splitlines())) <= 80


@pytest.mark.parametrize(
    "options",
    [["info", "--json"], ["bench", "--plot"], ["bench", "show"], ["bench", "load"], ["run"]],
)
@pytest.mark.parametrize("path", ["long" * 100 + ".png", "loop/file.png", f"{__file__}/file.png"])
def test_a_path_that_the_system_refuses_is_one_line(options, path, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert main([*options, f"{tmp_path}/{path}" if "loop" in path or "long" in path else path]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert path in line


def test_without_a_page_map_info_and_the_audit_say_why_a_checkpoint_is_copied(tmp_path):
    hidden = other_machine(tmp_path, {"proc/self/pagemap.missing": ""})
    assert "pagemap is missing" in run("-m", "torch_unimem", "info", env=hidden).stdout
    body = f"""
        torch.save(torch.arange(9.0), file := {str(tmp_path / "weight.pt")!r})
        with torch.unimem.audit() as report:
            moved = torch.load(file, mmap=True).to("unimem")
        print(json.dumps([moved.tolist(), [record.reason for record in report.records]]))
    """
    assert run_script(body, hidden) == [[*range(9)], ["this system cannot use a file in place"]]
