"""Bytes that something outside torch can write are copied at the move, and only while it can."""

import sys

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, run_script
from torch.utils.data import DataLoader, TensorDataset

from torch_unimem import audit, share, shares_memory


def copies_of_move(tensor):
    with audit() as report:
        tensor.to(U)
    return report.copies


EXPORTS = {
    "array": (lambda x: x.numpy(), lambda array: array.fill(0)),
    "view of an array": (lambda x: np.asarray(x)[::-1], lambda array: array.fill(0)),
    "TensorBase": (torch._C.TensorBase.numpy, lambda array: array.fill(0)),
    "DLPack": (torch.from_dlpack, torch.zero_),
    "capsule": (torch.to_dlpack, lambda capsule: torch.from_dlpack(capsule).zero_()),
    "storage slice": (lambda x: x.untyped_storage()[:32], lambda part: part.fill_(0)),
}


@pytest.mark.parametrize(("export", "write"), EXPORTS.values(), ids=EXPORTS)
def test_a_write_through_an_export_reaches_no_move_and_moves_are_free_again_after_it(export, write):
    x = data(8)
    earlier = x.to(U)
    exported = export(x)
    later = x.to(U)
    write(exported)
    assert x.tolist() == [0] * 8
    for moved in (earlier, later):
        assert_same(moved, data(8))
    del exported
    assert copies_of_move(x) == 0


def test_an_export_through_a_name_from_before_the_import_is_seen():
    found = run_script(
        """
        from torch.utils.dlpack import to_dlpack
        import torch_unimem
        x = torch.ones(3)
        exported = torch.from_dlpack(to_dlpack(x))
        u = x.to("unimem")
        exported.add_(1)
        print(json.dumps([x.tolist(), u.tolist()]))
        """,
        backend=False,
    )
    assert found == [[2] * 3, [1] * 3]


BORROWED = {
    "array": lambda: torch.from_numpy(np.ones(6)),
    "view": lambda: torch.from_numpy(np.ones(6).reshape(2, 3).T),
    "bytearray": lambda: torch.frombuffer(bytearray(8), dtype=torch.float32),
}


@pytest.mark.parametrize("make", BORROWED.values(), ids=BORROWED)
def test_borrowed_bytes_are_copied_unless_they_are_shared(make):
    assert copies_of_move(make()) == 1
    with audit(forbid_copies=True):
        assert shares_memory(share(source := make()), source)


@pytest.mark.parametrize("part", [lambda a: a, lambda a: a[1:], lambda a: a.reshape(2, 2)])
def test_a_reused_array_gives_each_batch_its_own_values(part):
    buffer, batches = np.zeros(4), []
    for step in range(3):
        buffer[:] = step
        batches.append(torch.from_numpy(part(buffer)).to(U))
    assert [batch.mean().item() for batch in batches] == [0, 1, 2]


def test_a_write_to_a_moved_memmap_leaves_its_file(tmp_path):
    np.ones(9, np.float32).tofile(tmp_path / "file")
    torch.from_numpy(np.memmap(tmp_path / "file", np.float32, "r+")).to(U).zero_()
    assert np.fromfile(tmp_path / "file", np.float32).tolist() == [1] * 9


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the list of mappings")
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_loaders_batches_are_copied_and_leave_shared_memory(strategy):
    copies, total, kept = run_script(f"""
        import psutil
        from torch.utils.data import DataLoader, TensorDataset
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        batches = list(DataLoader(TensorDataset(torch.ones(40, 9)), batch_size=8, num_workers=1))
        with torch.unimem.audit() as report:
            moved = [batch.to("unimem") for (batch,) in batches]
        for (batch,) in batches:
            batch.zero_()
        del batches, batch
        paths = [mapping.path for mapping in psutil.Process().memory_maps()]
        kept = [path for path in paths if "/torch_" in path and "shm" in path]
        print(json.dumps([report.copies, torch.cat(moved).sum().item(), kept]))
    """)
    assert (copies, total, kept) == (5, 360, [])


class ReusedBuffer(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0].fill_(index)

    def __len__(self):
        return 4


@pytest.mark.parametrize("shared_before", [False, True])
def test_a_buffer_that_a_worker_goes_on_writing_is_copied(shared_before):
    buffer = torch.zeros(9).share_memory_() if shared_before else torch.zeros(9)
    loader = DataLoader(ReusedBuffer(buffer), batch_size=None, num_workers=1)
    assert [copies_of_move(item) for item in loader] == [1] * 4
