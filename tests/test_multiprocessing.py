import pytest
import torch
import torch.multiprocessing as mp
from helpers import U, assert_same, data, overwrite_freed_memory
from torch.utils.data import DataLoader, Dataset

from torch_unimem import audit, flags, shares_memory


@pytest.fixture(params=sorted(mp.get_all_sharing_strategies()))
def strategy(request):
    before = mp.get_sharing_strategy()
    mp.set_sharing_strategy(request.param)
    yield request.param
    mp.set_sharing_strategy(before)


@pytest.mark.usefixtures("strategy")
def test_share_memory_copies_once_and_carries_views_along():
    x = data(300)
    u = x.to(U)
    view = u[5:]
    assert not u.is_shared()
    with audit() as report:
        u.share_memory_().share_memory_()
        assert u.cpu().is_shared()
        assert shares_memory(u.cpu().share_memory_(), view)
    assert report.copies == 1
    assert view.is_shared()
    _filler = overwrite_freed_memory(300)
    assert_same(u.mul_(2), data(300) * 2)
    assert_same(x, data(300), device="cpu")
    assert x.share_memory_().to(U).is_shared()
    with pytest.raises(RuntimeError, match="not resizable"):
        u.untyped_storage().resize_(9999)


def answer(inbox, outbox):
    u, view, empty, host = inbox.get()
    assert (u.device.type, empty.device.type, empty.numel()) == (U, U, 0)
    assert shares_memory(u, view)
    view.mul_(2)
    assert host.is_cpu
    host[:9] = 0
    outbox.put(u + 1)
    inbox.get()


@pytest.mark.usefixtures("strategy")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_sent_tensor_shares_its_bytes(method):
    context = mp.get_context(method)
    inbox, outbox, u = context.Queue(), context.Queue(), data(300).to(U)
    child = context.Process(target=answer, args=(inbox, outbox))
    child.start()
    host = u.share_memory_().cpu()
    with flags(transfer="copy"):  # Sending is no move.
        inbox.put((u, u[100:], torch.empty(0, device=U), host))
        returned = outbox.get(timeout=120)
    inbox.put(None)
    child.join()
    expected = torch.cat([torch.zeros(9), data(300)[9:100], data(300)[100:] * 2])
    assert_same(u, expected)
    assert_same(returned, expected + 1)


class OnDevice(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return data(3, seed=index).to(U) * 2


def test_loader_workers_return_unimem_batches():
    with audit(forbid_copies=True):
        batches = list(DataLoader(OnDevice(), 2, num_workers=2, multiprocessing_context="fork"))
    assert all(batch.is_shared() for batch in batches)
    assert_same(torch.cat(batches), torch.stack([data(3, seed=i) * 2 for i in range(8)]))


def descend(model, seed):
    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(200):
        x = data(16, 4, seed=1000 * seed + step).to(U)
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_hogwild(method):
    model = torch.nn.Linear(4, 1).to(U).share_memory()
    workers = [mp.get_context(method).Process(target=descend, args=(model, n)) for n in range(2)]
    for worker in workers:
        worker.start()
    assert [worker.join(120) or worker.exitcode for worker in workers] == [0, 0]
    torch.testing.assert_close(model.weight.cpu(), torch.ones(1, 4), atol=1e-3, rtol=0)
