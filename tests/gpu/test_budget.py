"""How much of a GPU's own memory we take, and what we say that it has."""

import json
import os
import textwrap

import psutil
import pytest
import simulated_gpu
from helpers import run, run_script
from native import other_machine

pytestmark = pytest.mark.skipif(
    (simulated_gpu.MODE, simulated_gpu.MACHINE) != ("computing", "hopper"),
    reason="each test describes a machine of its own, so one run will do",
)


def on(machine, mebibytes, body, **variables):
    """Return what the script prints, and its standard error."""
    variables = {f"SIMULATED_GPU_{name}": str(value) for name, value in variables.items()}
    variables |= {"SIMULATED_GPU_MACHINE": machine, "SIMULATED_GPU_MEMORY_MIB": str(mebibytes)}
    imports = "import json, simulated_gpu, torch, torch_unimem\nMiB = 2**20\n"
    done = run(
        "-c", imports + textwrap.dedent(body), env=variables | {"TORCH_UNIMEM_SELF_CHECK": "0"}
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.parametrize("largest", [30, 900])
def test_a_growing_cache_leaves_the_driver_its_margin_and_prints_nothing(largest):
    body = f"""
        kept, least = [], 2**63
        for step in range(400):
            size = (step * 7919) % {largest} + 1
            kept.append(torch.empty(size * MiB, dtype=torch.uint8, device="unimem"))
            while sum(tensor.nbytes for tensor in kept) > 3300 * MiB:
                del kept[step % len(kept)]
            least = min(least, torch.cuda.mem_get_info()[0])
        print(json.dumps([least // MiB, torch.unimem.memory_stats()["gpu_bytes.all.peak"] // MiB]))
    """
    (least_free, peak), said = on("discrete", 4096, body, MODE="counting")
    assert least_free >= 256
    assert peak >= 3300
    assert "OOM" not in said


def test_the_margin_holds_beside_a_native_tensor_that_came_later():
    body = """
        torch.ones(4, device="unimem")
        native = torch.empty(2600 * MiB, dtype=torch.uint8, device="cuda")
        kept, least = [], 2**63
        for _ in range(24):
            kept.append(torch.empty(16 * MiB, device="unimem"))
            least = min(least, torch.cuda.mem_get_info()[0])
        print(least // MiB)
    """
    least_free, said = on("discrete", 4096, body, MODE="counting")
    assert 256 <= least_free < 400
    assert "OOM" not in said


@pytest.mark.parametrize(
    ("op", "mode"), [("x.exp()", "computing"), ("x.exp_()", "computing"), ("x @ x", "counting")]
)
def test_a_kernel_or_a_handle_that_finds_no_memory_is_given_some(op, mode):
    body = f"""
        import ctypes, threading
        x, others = torch.zeros(8, 8, device="unimem"), torch.ones(8 * MiB, device="unimem")
        found, _ = [], x + x
        driver, free = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(torch.cuda.mem_get_info()[0])
        assert driver.cudaMalloc(ctypes.byref(ctypes.c_void_p()), free) == 0  # Another program.
        with torch.unimem.audit() as report:
            thread = threading.Thread(target=lambda: found.append({op}))  # It needs a new handle.
            thread.start(), thread.join()
        print(json.dumps([found[0].sum().item(), others[-1].item(), len(report.fallbacks)]))
    """
    (total, other, fallbacks), _ = on("discrete", 256, body, MODE=mode)
    assert fallbacks == 0
    assert mode == "counting" or (total, other) == (64, 1)


CONVOLVES = """
    model = [torch.ones(4 * MiB, device="unimem") for _ in range(10)]
    x, weight = torch.ones(2, 3, 64, 64, device="unimem"), torch.ones({}, 3, 3, 3, device="unimem")
    with torch.unimem.audit() as report:
        result = torch.conv2d(x, weight)
    asked = simulated_gpu.counts()
    found = report.downloaded_bytes, report.fallbacks, asked["touched on the host"]
    print(json.dumps([asked["scratch"] // MiB, *found, result[1, -1].unique().tolist()]))
"""


@pytest.mark.parametrize(("wanted", "given"), [(40, 40), (150, 37), (1500, 23)])
def test_a_convolution_gets_the_scratch_that_fits_and_evicts_nothing_for_it(wanted, given):
    found, _ = on("hopper", 256, CONVOLVES.format(8), SCRATCH_MIB=wanted)
    assert found == [given, 0, {}, 0, [27]]


def test_a_convolution_evicts_for_a_result_that_is_far_larger_than_its_operands():
    (_, evicted, *rest), _ = on("hopper", 256, CONVOLVES.format(3000), SCRATCH_MIB=1500)
    assert evicted > 0
    assert rest == [{}, 0, [27]]


FILLS = """
    import simulated_gpu
    kept, said = [], ""
    try:
        while len(kept) < 40:
            kept.append(torch.full((2**22,), float(len(kept)), device="unimem"))
    except torch.OutOfMemoryError as error:
        said = str(error)
    counts = simulated_gpu.counts()
    downloads = [counts[name] >> 20 for name in ("downloaded", "downloaded beside kernels")]
    is_right = [x[-1].item() for x in kept] == list(range(len(kept))) != []
    print(json.dumps([said, *downloads, is_right]))
"""


def filled(folder, available):
    """On a GPU of 256 MiB, in a host of 256 MiB."""
    memory = f"MemTotal: {2**18} kB\nMemAvailable: {available << 10} kB\n"
    variables = other_machine(folder, {"proc/meminfo": memory})
    variables["LD_PRELOAD"] += " " + os.environ["LD_PRELOAD"]
    variables |= {"SIMULATED_GPU_MACHINE": "discrete", "SIMULATED_GPU_MEMORY_MIB": "256"}
    return run_script(FILLS, variables | {"TORCH_UNIMEM_SELF_CHECK": "0"})


def test_a_host_that_is_short_too_gives_an_error_and_loses_nothing(tmp_path):
    said, _, _, is_right = filled(tmp_path, available=8)
    assert "the host is too short of memory" in said
    assert is_right


def test_evictions_pin_at_most_seven_eighths_of_the_hosts_memory(tmp_path):
    said, downloaded, into_pinned, is_right = filled(tmp_path, available=250)
    assert (said, is_right) == ("", True)
    assert 128 < into_pinned <= 224 < downloaded


def test_a_gpu_that_is_larger_than_the_host_gives_its_own_figures():
    body = """
        torch.unimem.set_per_process_memory_fraction(0.5)
        free, total = torch.cuda.mem_get_info()
        with torch.unimem.audit() as report:
            torch.empty(total * 2 // 5, dtype=torch.uint8, device="unimem")
        torch.unimem.empty_cache()
        print(json.dumps([torch.unimem.mem_get_info(), torch.cuda.mem_get_info(), report.traffic]))
    """
    mebibytes = 4 * psutil.virtual_memory().total >> 20
    (ours, stock, traffic), _ = on("discrete", mebibytes, body, MODE="counting")
    assert (ours, traffic) == (stock, {})
    assert ours[1] == mebibytes << 20


@pytest.mark.parametrize(
    ("machine", "answer"),
    [("registered", "unknown"), ("registered", "tenth"), ("discrete", "unknown")],
)
def test_a_driver_that_does_not_know_its_free_memory_costs_no_eviction(machine, answer, tmp_path):
    body = """
        weights = [torch.ones(2**22).to("unimem") for _ in range(10)]
        sums = lambda: [(weight[:9] * 2).sum().item() for weight in weights]
        sums()
        with torch.unimem.audit() as report:
            found = sums()
        on_gpu = torch.unimem.memory_stats()["gpu_bytes.all.current"]
        print(json.dumps([found, report.uploaded_bytes, on_gpu, torch.unimem.mem_get_info()]))
    """
    variables = {
        "FREE_MEMORY": answer,
        "MACHINE": machine,
        "MEMORY_MIB": "1024",
        "HOST_SPEED": "0.5",
    }
    variables = {f"SIMULATED_GPU_{name}": value for name, value in variables.items()}
    found, uploaded, on_gpu, (free, total) = run_script(
        body, variables | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert (found, uploaded, on_gpu, total) == ([18] * 10, 0, 160 << 20, 1 << 30)
    assert 800 << 20 < free <= 864 << 20
