"""An address may be compared for free, and a buffer that is filled through one is copied."""

import ctypes
import os

import pytest
import torch
from helpers import U, assert_same, data, run_script

from torch_unimem import audit

needs_the_hook = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch's writes are unseen")
ADDRESSES = {
    "tensor": torch.Tensor.data_ptr,
    "storage": lambda tensor: tensor.untyped_storage().data_ptr(),
}


def fill(address, values):
    ctypes.memmove(address, values.data_ptr(), values.nbytes)


@pytest.mark.parametrize("address_of", ADDRESSES.values(), ids=ADDRESSES)
@pytest.mark.parametrize("asks_each_time", [True, False])
@pytest.mark.parametrize("count", [3, 100_000])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_refilled_buffer_gives_each_move_its_own_values(address_of, asks_each_time, count, mode):
    with mode():
        staging, moved = torch.zeros(count), []
        address = address_of(staging)
        for seed in range(3):
            fill(address_of(staging) if asks_each_time else address, data(count, seed=seed))
            moved.append(staging.to(U))
    for seed, tensor in enumerate(moved):
        assert_same(tensor, data(count, seed=seed))


def test_a_slot_of_a_ring_is_known_by_its_own_bytes():
    ring, moved = torch.zeros(64, 1000), []
    for seed in range(4):
        fill(ring[7].data_ptr(), data(1000, seed=seed))
        moved.append(ring[7].to(U))
    assert_same(torch.stack(moved), torch.stack([data(1000, seed=seed) for seed in range(4)]))


@pytest.mark.parametrize("has_had_an_array", [False, True])
def test_a_pinned_buffer_whose_address_was_taken_is_copied_from_the_first_move_on(has_had_an_array):
    staging = torch.zeros(300).pin_memory()
    if has_had_an_array:
        staging.numpy().fill(0)
    address, moved = staging.data_ptr(), staging.to(U)
    fill(address, data(300))
    assert_same(moved, torch.zeros(300))


def test_a_raw_write_is_known_though_torch_wrote_afterwards():
    staging = torch.zeros(300)
    fill(address := staging.data_ptr(), data(300))
    with audit() as report:
        moved = staging.mul_(2).to(U)
    fill(address, torch.zeros(300))
    assert_same(moved, data(300) * 2)
    assert "through its address" in report.records[0].reason


WRITES = {
    "none": lambda x: None,
    "in place": lambda x: x.add_(1),
    "data": lambda x: x.data.copy_(data(300)),
    "an array": lambda x: x.numpy().fill(3),
    "a larger size": lambda x: x.resize_(900).zero_(),
}


@needs_the_hook
@pytest.mark.parametrize("address_of", ADDRESSES.values(), ids=ADDRESSES)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_comparing_addresses_stays_true_and_free(address_of, write):
    x = torch.zeros(300)
    with audit(forbid_copies=True):
        for _ in range(3):
            address_of(x), write(x)
            assert x.to(U).data_ptr() == x.data_ptr()


def test_a_program_that_asks_for_many_addresses_keeps_nothing():
    body = """
        import psutil
        def ask(count):
            for _ in range(count):
                torch.empty(4).data_ptr()
            return psutil.Process().memory_info().rss
        before = ask(1000)
        print(ask(200_000) - before)
    """
    frees_at_once = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"
    assert run_script(body, {"ASAN_OPTIONS": frees_at_once}) < 2**21


def exchange_function(position):
    python, table = ctypes.pythonapi, ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__)
    python.PyCapsule_GetName.restype = ctypes.c_char_p
    python.PyCapsule_GetPointer.restype = ctypes.c_void_p
    words = (ctypes.c_void_p * 7).from_address(
        python.PyCapsule_GetPointer(table, python.PyCapsule_GetName(table))
    )
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(words[position])


def test_a_managed_export_through_dlpacks_table_lasts_until_its_deleter():
    x, managed = torch.ones(300), ctypes.c_void_p()
    assert exchange_function(3)(x, ctypes.byref(managed)) == 0
    _, _, deleter, _, address = (ctypes.c_void_p * 5).from_address(managed.value)
    moved = x.to(U)
    fill(address, data(300))
    assert_same(moved, torch.ones(300))
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter)(managed)
    with audit(forbid_copies=True):
        again = x.to(U)
    assert_same(again, data(300))


@pytest.mark.parametrize("written", ["cpu", U])
def test_a_view_through_dlpacks_table_counts_as_a_write(written):
    sides, view = {"cpu": torch.ones(300)}, (ctypes.c_void_p * 8)()
    sides[U] = sides["cpu"].to(U)
    target = sides.pop(written)
    assert exchange_function(5)(target, view) == 0
    fill(view[0], data(300))
    with audit(forbid_copies=torch.__version__ >= "2.13"):
        target.to(U)
    assert_same(target, data(300), written)
    ((device, other),) = sides.items()
    assert_same(other, torch.ones(300), device)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it needs torch's write hook")
def test_an_address_that_outlives_its_array_is_watched():
    staging, moved = torch.zeros(300), []
    address = staging.numpy().ctypes.data
    for seed in range(3):
        fill(address, data(300, seed=seed))
        moved.append(staging.to(U))
    assert_same(torch.stack(moved), torch.stack([data(300, seed=seed) for seed in range(3)]))


@pytest.mark.parametrize("name", sorted({"data_ptr", "const_data_ptr"} & {*dir(torch.Tensor)}))
def test_a_cpu_tensor_stays_at_the_address_that_it_gave(name, tmp_path):
    torch.save(data(300), tmp_path / "file")
    moved = torch.load(tmp_path / "file", mmap=True).to(U)
    first, second, other = moved.cpu(), moved.cpu(), torch.ones(1)
    address = getattr(second, name)()
    for _ in range(3000):
        other + other
    assert getattr(second, name)() == address
    assert_same(first + second, data(300) * 2, device="cpu")


@needs_the_hook
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("asked", [0, 1])
def test_of_two_cpu_tensors_the_one_that_gave_its_address_stays(written, asked):
    pair = [first := data(300), first.to(U).cpu()]
    address = pair[asked].data_ptr()
    pair[written].add_(1)
    assert pair[asked].data_ptr() == address
    assert_same(pair[written], data(300) + 1, "cpu")
    assert_same(pair[1 - written], data(300), "cpu")
