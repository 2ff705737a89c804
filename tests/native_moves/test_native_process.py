"""A process with native moves stays stock, and `run` chooses them where they gain."""

import json
import re

import pytest
import simulated_gpu
from gpu_helpers import native_gpu, needs_cuda
from helpers import run, run_script

from torch_unimem import flags
from torch_unimem.engines.native import why_not_native

GPU = native_gpu()
ON = {"TORCH_UNIMEM_NATIVE_MOVES": "1", "TORCH_UNIMEM_PLACEMENT": "host"}


def is_unified():
    with flags(placement="auto"):
        return why_not_native(GPU) is None


@needs_cuda
def test_the_process_stays_stock():
    body = """
        import ctypes, threading
        import accelerate

        # Its third virtual function, after the two destructors, allocates.
        c10 = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10_cuda.so")
        x, threads = torch.ones(2**20).to("cuda").requires_grad_(), []
        x.register_hook(lambda _: threads.append(threading.get_native_id() == os.getpid()))
        (x * x).sum().backward()
        allocator = ctypes.c_void_p.in_dll(c10, "_ZN3c104cuda20CUDACachingAllocator9allocatorE")
        table, where = ctypes.c_void_p.from_address(allocator.value), (ctypes.c_char_p * 4)()
        allocate = ctypes.c_void_p.from_address(table.value + 16)
        is_torchs = ctypes.CDLL(None).dladdr(allocate, where) and b"libc10_cuda" in where[0]
        devices = torch.accelerator.current_accelerator(), accelerate.Accelerator().device
        print(json.dumps([[device.type for device in devices], threads, bool(is_torchs)]))
        sys.stdout.flush(), os._exit(0)  # Stock torch may abort if its backward thread ends late.
    """
    assert run_script(body, ON) == run_script(body, backend=False) == [["cuda"] * 2, [False], True]


def test_elsewhere_the_flag_changes_nothing_and_the_audit_says_why():
    if is_unified():
        pytest.skip("this GPU computes in the host's memory")
    body = f"""
        with torch_unimem.flags(native_moves=True), torch_unimem.audit() as report:
            total = torch.ones(2**20).to("{GPU}").sum().item()
        print(json.dumps([total, report.retags, [record.reason for record in report.records]]))
    """
    total, retags, (reason,) = run_script(body)
    assert (total, retags) == (2**20, 0)
    assert re.match("the GPU (has memory of its own|is too slow)", reason)


@pytest.mark.parametrize("options", ["", "--native", "--no-native", "--as other"])
def test_run_chooses_and_its_last_line_says_which(options):
    other = "xpu" if GPU == "cuda" else "cuda"
    words = ["--as", GPU, *options.replace("other", other).split()]
    script = f"import torch; x = torch.ones(2**20).to('{GPU}'); print(torch._C._dispatch_keys(x))"
    done = run("-m", "torch_unimem", "run", *words, "--", "-c", script)
    is_native = options == "--native" or (not options and is_unified())
    assert ("PrivateUse1" not in done.stdout, done.returncode) == (is_native, 0), done.stderr
    saved, copied = ("0 B", "4 MiB") if is_native and not is_unified() else ("4 MiB", "0 B")
    label = "native moves" if is_native else "redirected"
    line = f"torch-unimem ({label}): {saved} not copied, {copied} copied"
    assert done.stderr.splitlines()[-1].startswith(line)


def test_info_says_whether_the_machine_has_them():
    lines = run("-m", "torch_unimem", "info").stdout
    assert f"Native moves to {GPU}: {'yes' if is_unified() else 'no, since'}" in lines


def test_run_redirects_where_the_environment_turns_native_moves_off():
    command = "-m", "torch_unimem", "run", "--as", GPU, "--", "-c", "pass"
    assert "(redirected)" in run(*command, env={"TORCH_UNIMEM_NATIVE_MOVES": "off"}).stderr


@pytest.mark.skipif(not simulated_gpu.MODE, reason="the visit has steps of its own for this")
def test_the_benchmark_has_the_row():
    command = "bench", "transfer", "--sizes", "8m", "--paths", GPU, "--json"
    report = json.loads(run("-m", "torch_unimem", *command, env=ON).stdout)
    stock, _, native = sorted(report["suites"]["transfer"]["moves"], key=lambda move: move["path"])
    assert (stock["path"], native["path"]) == (GPU, f"{GPU}, no copy")
    assert (native["same_pointer"], native["shared"], native["added_device_bytes"]) == (
        True,
        False,
        0,
    )
    assert not stock["same_pointer"]
