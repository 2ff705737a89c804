"""Copies and waits that the system or the driver would make where `audit` cannot see them."""

import os
import re
from pathlib import Path

import psutil
import pytest
import simulated_gpu
import torch
from gpu_helpers import assert_close, has_own_memory, on_device, shift_weights
from helpers import U, data, needs_files_in_place, run, run_script
from safetensors.torch import load_file, save_file

from torch_unimem import audit
from torch_unimem.cli.bench.probes import moves

COHERENT = simulated_gpu.MACHINE in ("coherent", "coherent_discrete")
simulated = pytest.mark.skipif(not simulated_gpu.MODE, reason="it describes one kind of machine")


def anonymous_bytes_of(file):
    mappings = re.split(r"^(?=\w+-\w+ )", Path("/proc/self/smaps").read_text(), flags=re.M)
    sizes = (re.search(r"^Anonymous: +(\d+)", m, re.M)[1] for m in mappings if str(file) in m)
    return 1024 * sum(map(int, sizes))


@simulated
@needs_files_in_place
def test_a_read_of_a_mapped_checkpoint_copies_no_page_unseen(tmp_path):
    torch.save(data(1024, 1024), file := tmp_path / "weight.pt")
    weight = torch.load(file, mmap=True).to(U)
    with audit() as report:
        assert_close(weight.sum(0), data(1024, 1024).sum(0))
    assert anonymous_bytes_of(file) == 0
    assert report.copied_bytes == (0 if COHERENT or has_own_memory() else 2**22)
    assert_close(weight.add_(1), data(1024, 1024) + 1)
    assert torch.equal(torch.load(file), data(1024, 1024))


@pytest.fixture
def weights_off_16_bytes(tmp_path):
    weights = {f"{number:02}": data(64, 64, seed=number) / 8 for number in range(20)}
    for padding in ("", "8 spaces"):
        save_file(weights, file := tmp_path / f"model{len(padding)}.safetensors", {"": padding})
        if (loaded := load_file(file))["00"].data_ptr() % 16:
            return [weight.to(U) for weight in loaded.values()], list(weights.values())
    raise AssertionError("safetensors has changed its padding")


@needs_files_in_place
def test_a_models_first_step_does_not_wait_for_its_weights(weights_off_16_bytes):
    x, expected = on_device(1, 64), data(1, 64)
    with audit() as report:
        for weight, reference in zip(*weights_off_16_bytes, strict=True):
            x, expected = x @ weight, expected @ reference
    assert report.waits == 0
    assert report.copies == (0 if has_own_memory() else 20)
    assert_close(x, expected)


def test_a_kernel_that_needs_the_alignment_gets_it(weights_off_16_bytes):
    ours, theirs = (weights[0].view(4, 4, 16, 16) for weights in weights_off_16_bytes)
    assert_close(torch.conv2d(ours, ours), torch.conv2d(theirs, theirs))


PEAK = """
    import psutil
    from safetensors.torch import load_file
    torch.ones(4).to("unimem").sum().item()
    before = psutil.Process().memory_info().rss
    open("/proc/self/clear_refs", "w").write("5")  # It resets the peak.
    with torch.unimem.audit() as report:
        weights = [weight.to("unimem") for weight in load_file({!r}).values()]
        sums = [weight[0].sum().item() for weight in weights * 2]
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps([peak - before, report.copied_bytes, sums]))
"""


@simulated
@needs_files_in_place
def test_a_misaligned_checkpoint_is_in_memory_once_while_it_is_rehomed(tmp_path):
    weights = {f"{n}": torch.full((2**14 if n == 7 else 2**12, 2**11), n / 2) for n in range(8)}
    save_file(weights, file := tmp_path / "model.safetensors")
    shift_weights(file, 8)
    variables = {"TORCH_UNIMEM_PLACEMENT": "host"}
    peak, copied, sums = run_script(PEAK.format(str(file)), variables)
    assert copied == sum(weight.nbytes for weight in weights.values())
    assert peak < 1.05 * copied
    assert sums == [n * 2**10 for n in range(8)] * 2


@pytest.mark.skipif(simulated_gpu.MACHINE != "registered", reason="only there all bytes are pinned")
def test_a_forked_child_gets_no_large_pinned_tensor_that_only_the_device_holds():
    count = 2**24
    dataset, small = torch.ones(count), on_device(300)
    kept = torch.full((count,), 2.0, device=U).cpu()
    lost = [torch.ones(count, device=U), torch.ones(count).to(U)]
    assert sum(tensor[:2].sum() for tensor in (*lost, dataset.to(U))) == 6
    resident = psutil.Process().memory_info().rss
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            assert psutil.Process().memory_info().rss < resident - 8 * count
            assert (dataset[count // 2], kept[count // 2]) == (1, 2)
            assert_close(small * 2, data(300) * 2)
            for use in (torch.sum, torch.Tensor.cpu, torch.Tensor.numpy):
                for position in range(2):
                    with pytest.raises(RuntimeError, match=r'forked child.*"spawn"'):
                        use(lost[position])
            lost.clear()
            assert torch.ones(count, device=U)[count // 2] == torch.ones(count).to(U)[count // 2]
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert [tensor[count // 2].item() for tensor in lost] == [1, 1]


@pytest.mark.skipif(simulated_gpu.MACHINE != "registered", reason="one machine will do")
@pytest.mark.parametrize(("speed", "where"), [(0.8, "the host's"), (0.5, "the GPU's own")])
def test_slow_host_memory_is_measured_and_avoided(speed, where, tmp_path):
    machine = {"SIMULATED_GPU_HOST_SPEED": str(speed), "XDG_CACHE_HOME": str(tmp_path)}
    shown = run("-m", "torch_unimem", "info", env=machine | {"TORCH_UNIMEM_ENGINE": "auto"}).stdout
    assert re.search(rf"streaming +[\d,.]+ GB/s +[\d,.]+ GB/s +{speed:.2f}x", shown), shown
    assert f"Kernels run on {where} memory." in shown
    body = """
        total = torch.ones(4).to("unimem").mul(2)
        on_gpu = torch.unimem.memory_stats()["gpu_bytes.all.current"]
        print(json.dumps([on_gpu > 0, total.tolist()]))
    """
    cached = machine | {"SIMULATED_GPU_HOST_SPEED": "1"}
    assert run_script(body, cached) == [speed < 0.7, [2] * 4]


@pytest.mark.skipif(simulated_gpu.MACHINE != "registered", reason="only there a move registers")
def test_each_shot_of_the_headline_benchmark_pays_what_a_new_batch_does():
    route = moves.routes(True, True)["unimem"]
    moves._fresh_shot(route, 2**20)
    with audit() as report:
        for _ in range(5):
            moves._fresh_shot(route, 2**20)
    assert report.copied_bytes == 5 * 2**20
