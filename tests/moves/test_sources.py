"""Sources as users have them. Each maker returns equal values in new bytes."""

import mmap

import numpy as np
import psutil
import pytest
import torch
from helpers import U, assert_same, data, run_script

from torch_unimem import audit, flags

pytestmark = pytest.mark.filterwarnings("ignore:.*not writable")


def read_only_array(_):
    array = data(6, 4).numpy().copy()
    array.flags.writeable = False
    return torch.from_numpy(array)


def read_only_mmap(path):
    path.write_bytes(data(6, 4).numpy().tobytes())
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return torch.frombuffer(mapped, dtype=torch.float32).view(6, 4)


def misaligned(_):
    buffer = bytearray(b"x" + data(6, 4).numpy().tobytes())
    return torch.frombuffer(buffer, dtype=torch.float32, offset=1).view(6, 4)


WRITABLE = {
    "misaligned": misaligned,
    "Fortran order": lambda _: torch.from_numpy(np.asfortranarray(data(6, 4).numpy())),
    "zero-size": lambda _: torch.from_numpy(np.empty((0, 4), np.float32)),
    "zero-size view": lambda _: data(6, 4)[6:],
}
SOURCES = WRITABLE | {
    "read-only array": read_only_array,
    "read-only mmap": read_only_mmap,
    "expanded": lambda _: data(4).expand(6, 4),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
@pytest.mark.usefixtures("sharing")
def test_it_moves_without_a_copy_and_computes_as_on_the_cpu(make, tmp_path):
    source, reference = make(tmp_path / "a"), make(tmp_path / "b")
    with audit(forbid_copies=True):
        u = source.to(U)
    assert (u.data_ptr(), u.stride()) == (source.data_ptr(), source.stride())
    del source
    for op in (
        torch.clone,
        torch.exp,
        lambda t: t.sum(0),
        lambda t: t.t() @ t,
        lambda t: t.sort()[0],
    ):
        assert_same(op(u), op(reference))
    with flags(transfer="cow"):
        snapshot = make(tmp_path / "c").to(U)
    assert_same(snapshot, reference)


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
@pytest.mark.usefixtures("sharing")
def test_a_write_reaches_it(make):
    source = make(None)
    source.to(U).mul_(2)
    assert_same(source, make(None) * 2, device="cpu")


@pytest.mark.usefixtures("sharing")
def test_a_write_to_an_expanded_source_is_refused_as_on_the_cpu():
    with pytest.raises(RuntimeError, match="single memory location"):
        data(4).expand(6, 4).to(U).mul_(2)


@pytest.mark.skipif(psutil.virtual_memory().available < 2**33, reason="needs 8 GiB")
def test_beyond_two_to_the_32_elements():
    found = run_script("""
        import numpy
        x = torch.from_numpy(numpy.zeros(2**32 + 9, numpy.uint8))
        with torch.unimem.audit(forbid_copies=True):
            u = torch.unimem.share(x)
            u[2**32 + 5 :].add_(3)
            most = u.max().item()
        born = torch.empty_like(u)
        born[-2:] = u[-2:]
        shared = [torch.unimem.shares_memory(u[-1:], part) for part in (x[-1:], x[:9])]
        print(json.dumps([most, x[-5:].tolist(), born[-2:].tolist(), shared]))
    """)
    assert found == [3, [0, 3, 3, 3, 3], [3, 3], [True, False]]
