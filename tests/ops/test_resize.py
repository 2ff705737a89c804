"""resize_ does as on the CPU, whether or not it has bytes to move."""

import pytest
import torch
from helpers import U, assert_same, data

from torch_unimem import audit

STARTS = {
    "empty": lambda device: torch.empty(0, device=device),
    "full": lambda device: data(12).to(device, copy=True),
    "moved": lambda device: data(12).to(device),
    "transposed": lambda device: data(3, 4).to(device, copy=True).t(),
    "a slice": lambda device: data(12).to(device, copy=True)[4:6],
    "an empty slice": lambda device: data(12).to(device, copy=True)[12:],
}


def shape_of(tensor):
    storage = tensor.untyped_storage()
    return tensor.shape, tensor.stride(), tensor.storage_offset(), storage.nbytes(), tensor._version


@pytest.mark.parametrize("size", [(), (0,), (5, 0, 2), (2, 4), (12,), (3, 5)])
@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_shape_storage_and_old_values_are_the_cpus(start, size):
    u, x = start(U), start("cpu")
    views = [t.as_strided((t.untyped_storage().nbytes() // 4,), (1,), 0) for t in (u, x)]
    assert u.resize_(size) is u
    assert shape_of(u) == shape_of(x.resize_(size))
    assert u.untyped_storage().device.type == U
    assert_same(*views)
    assert_same(u.fill_(3), x.fill_(3))
    assert_same(*views)


def test_one_that_moves_no_bytes_runs_no_kernel():
    u = torch.empty(0, device=U)
    with audit() as report:
        u.resize_(12).resize_(12).resize_(2, 3).resize_(12)
    assert (report.cpu_ops, report.launches, report.waits) == (0, 0, 0)


def test_the_same_size_changes_nothing_unless_it_names_a_format():
    u = data(2, 3, 4, 5).to(U, copy=True)
    assert u.resize_(2, 3, 4, 5)._version == 0
    assert_same(u, data(2, 3, 4, 5))
    u.resize_(2, 3, 4, 5, memory_format=torch.channels_last)
    assert u.stride() == (60, 1, 15, 3)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((-1,), "overflow|negative"),
        ((2, 4, 2**29, 2**29), "overflow"),
        ((0, 4, 2**61), "overflow"),
        ((2**48,), "out of memory"),
    ],
)
@pytest.mark.parametrize("length", [0, 3])
def test_a_refused_size_leaves_the_tensor_as_it_was(size, message, length):
    u = data(length).to(U, copy=True)
    with pytest.raises(RuntimeError, match=message):
        u.resize_(size)
    assert u.untyped_storage().nbytes() == 4 * length
    assert_same(u, data(length))


def test_the_same_size_gives_a_freed_storage_what_the_cpu_gives_it():
    u, x = (torch.zeros(4, 128, device=device)[:, :2] for device in (U, "cpu"))
    for tensor in (u, x):
        tensor.untyped_storage().resize_(0)
        tensor.resize_(4, 2)
    actual, expected = shape_of(u), shape_of(x)  # A failure must not print the tensors.
    assert actual == expected


def test_deterministic_mode_fills_what_is_new():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(0, device=U).resize_(4).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)
