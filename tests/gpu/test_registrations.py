"""What the driver's registration of the host's memory costs, and what it must not break."""

import numpy as np
import pytest
import simulated_gpu
import torch
from gpu_helpers import fall_behind, needs_cuda, on_device
from helpers import U, assert_same, data

from torch_unimem import audit, flags, share

pytestmark = [needs_cuda, pytest.mark.usefixtures("on_the_host")]
registers = pytest.mark.skipif(
    "coherent" in (simulated_gpu.MACHINE or ""), reason="this GPU needs no registration"
)


def upload(whole, host):
    whole.copy_(host)
    return whole.cpu()


def download(whole, host):
    whole.copy_(host.clone() * 2)
    return host.copy_(whole) / 2


@flags(placement="auto")
def by_an_op(whole, host):
    return (share(host) * 1).cpu()


COPIES = {
    "upload": upload,
    "download": download,
    "conjugate": lambda whole, host: upload(whole, host.conj()).conj_physical(),
    "another dtype": lambda whole, host: upload(whole.to(torch.cdouble), host).cfloat(),
    "by an op": by_an_op,
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("part", [slice(2048), slice(3000, 5000), slice(6000, None)], ids=str)
@pytest.mark.parametrize("device", ["cuda", U])
def test_an_array_can_be_copied_while_a_part_of_it_is_registered(copy, part, device):
    array = (np.arange(8192) * (1 + 2j)).astype(np.complex64)
    expected = torch.tensor(array)
    shared = share(torch.from_numpy(array[part]))
    assert_same(shared * 1, expected[part])
    with flags(placement="auto"):
        whole = torch.zeros(8192, dtype=torch.cfloat, device=device)
        assert torch.equal(copy(whole, torch.from_numpy(array)), expected)


def run_on_new_batches(total, seeds):
    with audit() as report:
        for seed in seeds:
            total += data(3000 + seed, seed=seed).to(U)[:300]
    return report


@registers
def test_a_loop_soon_copies_its_inputs_and_neither_registers_nor_waits():
    total = on_device(300)
    assert run_on_new_batches(total, [0]).registrations == 1
    run_on_new_batches(total, [1])
    warm = run_on_new_batches(total, range(2, 9))
    assert (warm.registrations, warm.waits, warm.copies) == (0, 0, 7)
    assert_same(total, sum((data(3000 + n, seed=n)[:300] for n in range(9)), data(300)))


@registers
def test_an_input_that_stays_is_copied_at_most_once_and_few_weights_are():
    run_on_new_batches(on_device(300), range(40))
    kept, weights = data(3000), [data(3000, seed=seed).to(U) for seed in range(40)]
    with audit() as report:
        results = [kept.to(U) * 2 for _ in range(5)] + [weight * 2 for weight in weights]
    assert report.copies == 2  # The kept input, and the one weight that takes its vacancy.
    assert_same(results[4], data(3000) * 2)


@registers
def test_a_pinned_input_is_not_copied_ahead_of_the_download_that_fills_it():
    run_on_new_batches(on_device(300), range(2))
    pinned = torch.zeros(3000).pin_memory()
    fall_behind()
    pinned.copy_(torch.full((3000,), 7.0, device="cuda"), non_blocking=True)
    assert_same(pinned.to(U) * 1, torch.full((3000,), 7.0))


def test_an_op_on_shared_bytes_off_16_stages_only_what_it_uses():
    array = data(2 + 100 * 1024).numpy()
    shared, expected = (
        share(torch.from_numpy(array[2:])).view(100, -1),
        data(2 + 100 * 1024)[2:].view(100, -1),
    )
    with audit() as report:
        doubled, _ = shared[3] * 2, shared[70:72, 5:].add_(1)
    assert report.copied_bytes <= 6 * 4096
    assert_same(doubled, expected[3] * 2)
    expected[70:72, 5:] += 1
    assert torch.equal(torch.tensor(array[2:]), expected.flatten())


@registers
def test_no_input_is_copied_where_copies_are_forbidden():
    total = on_device(300)
    with audit(forbid_copies=True):
        assert run_on_new_batches(total, range(4)).registrations == 4


@registers
@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_free_during_a_capture_leaves_the_capture_whole(mode):
    moved, native = data(3000).to(U), torch.ones(4, device="cuda")
    (moved * 2).cpu(), native * 2, torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # Past our patch, as Inductor's captures go.
        torch._C._CUDAGraph.capture_begin(graph, None, mode)
        doubled = native * 2
        del moved
        torch._C._CUDAGraph.capture_end(graph)
    graph.replay()
    assert doubled.tolist() == [2] * 4
