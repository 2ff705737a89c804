import pickle
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
import torch.multiprocessing as mp
from helpers import U, assert_same, data, overwrite_freed_memory, run_script
from torch.utils.data import DataLoader, Dataset

from torch_unimem import audit, flags, shares_memory


@pytest.fixture(params=sorted(mp.get_all_sharing_strategies()))
def strategy(request):
    before = mp.get_sharing_strategy()
    mp.set_sharing_strategy(request.param)
    yield request.param
    mp.set_sharing_strategy(before)


@pytest.mark.usefixtures("strategy")
@pytest.mark.usefixtures("sharing")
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
@pytest.mark.usefixtures("sharing")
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


def send(tensor):
    return pickle.loads(ForkingPickler.dumps(tensor))


@pytest.mark.usefixtures("strategy")
def test_a_storage_that_arrives_again_is_mapped_once():
    u = data(300).to(U)
    first = send(u)
    files = psutil.Process().num_fds()
    again = [send(u[n:]) for n in range(50)]
    assert psutil.Process().num_fds() < files + 10
    assert all(shares_memory(first, tensor) for tensor in again)
    with pytest.raises(RuntimeError, match="single memory location"):
        again[0][:-1].add_(again[1])


@pytest.mark.usefixtures("sharing")
def test_a_file_that_is_mapped_as_shared_stays_the_storage(tmp_path):
    u = torch.from_file(str(tmp_path / "file"), shared=True, size=300).to(U)
    assert u.is_shared()
    u.share_memory_().copy_(data(300))
    assert (tmp_path / "file").read_bytes() == data(300).numpy().tobytes()


@pytest.mark.parametrize("mapping", ["file", *sorted(mp.get_all_sharing_strategies())])
def test_the_receiver_shares_however_the_bytes_were_mapped(mapping, strategy, tmp_path):
    if mapping == "file":
        x = torch.from_file(str(tmp_path / "file"), shared=True, size=300)
    else:
        mp.set_sharing_strategy(mapping)
        x = torch.zeros(300).share_memory_()
        mp.set_sharing_strategy(strategy)
    u = x.to(U)
    send(u).copy_(data(300))
    assert_same(u, data(300))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sent_sparse_tensor_goes_on_sharing():
    u = torch.eye(2).to_sparse_csr().to(U)
    send(u).fill_(3)
    assert u.values().tolist() == [3, 3]


def test_a_forked_child_moves_and_sends_shared_memory_whose_file_is_gone():
    total = run_script("""
        torch.multiprocessing.set_sharing_strategy("file_system")
        x = torch.ones(300).share_memory_()
        wait, wake = os.pipe()
        if child := os.fork():
            del x
            os.write(wake, b".")
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os.read(wait, 1)
        from multiprocessing.reduction import ForkingPickler as pickler
        print(pickler.loads(pickler.dumps(x.to("unimem"))).cpu().sum().item(), flush=True)
        os._exit(0)
    """)
    assert total == 300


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
