"""Contract clause 4: no alias dangles."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, overwrite_freed_memory, run_script
from torch.utils.data import DataLoader, TensorDataset

from torch_unimem import shares_memory

N = 300
REALLOCATIONS = {
    "resize_": lambda t: t.resize_(50 * N).fill_(7),
    "out=": lambda t: torch.full((50 * N,), 7.0, out=t.resize_(0), device=t.device),
    "storage to nothing": lambda t: t.untyped_storage().resize_(0),
    "set_": lambda t: t.set_(torch.zeros(N, device=t.device)),
}


def pair(origin):
    """Return a tensor that was born on `origin`, and its alias on the other side."""
    source = data(N).to(origin) + 0
    return source, source.to(U if origin == "cpu" else "cpu")


@pytest.mark.parametrize("origin", ["cpu", U])
@pytest.mark.parametrize("kept", [0, 1])
def test_either_side_outlives_the_other(origin, kept):
    survivor = pair(origin)[kept]
    _filler = overwrite_freed_memory(N)
    assert_same(survivor, data(N), device=survivor.device.type)


@pytest.mark.parametrize("origin", ["cpu", U])
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("reallocate", REALLOCATIONS.values(), ids=REALLOCATIONS)
def test_a_reallocated_side_stops_sharing_and_the_other_keeps_its_values(
    origin, changed, reallocate
):
    sides = pair(origin)
    reallocate(sides[changed])
    _filler = overwrite_freed_memory(N)
    other = sides[1 - changed]
    assert not shares_memory(*sides)
    assert_same(other, data(N), device=other.device.type)


def test_growing_keeps_the_values_and_carries_views_along():
    u = data(N).to(U)
    view = u[:4]
    u.resize_(50 * N)
    assert_same(u[:N], data(N))
    u.fill_(1)
    assert_same(view, torch.ones(4))


@pytest.mark.parametrize("origin", ["cpu", U])
def test_the_host_side_can_move_to_shared_memory(origin):
    host, device = sorted(pair(origin), key=lambda t: t.is_unimem)
    host.share_memory_()
    _filler = overwrite_freed_memory(N)
    assert host.is_shared()
    assert_same(device, data(N))
    assert_same(host, data(N), device="cpu")


@pytest.mark.usefixtures("sharing")
def test_foreign_memory_is_released_by_its_last_owner():
    array = np.ones(N, np.float32)
    alive = weakref.ref(array)
    u = torch.from_numpy(array).to(U)
    back = u.cpu()
    del array, u
    gc.collect()
    assert alive() is not None
    del back
    assert alive() is None


@pytest.mark.usefixtures("sharing")
def test_foreign_memory_cannot_grow():
    u = torch.from_numpy(np.ones(4, np.float32)).to(U)
    with pytest.raises(RuntimeError, match="not resizable"):
        u.untyped_storage().resize_(400)
    assert_same(u, torch.ones(4))


GROWTHS = {
    "resize_": lambda u, count: u.resize_(count),
    "out=": lambda u, count: torch.neg(torch.ones(1, device=U).expand(count), out=u),
    "set_": lambda u, count: u.set_(u.untyped_storage(), 0, (count,), (1,)),
    "resize_as_": lambda u, count: u.resize_as_(torch.ones(1, device=U).expand(count)),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("grow", GROWTHS.values(), ids=GROWTHS)
@pytest.mark.parametrize(
    ("make", "count", "cause"),
    [
        (lambda: torch.from_numpy(data(N).numpy()).to(U), 50 * N, "not resizable"),
        (lambda: data(N).to(U).share_memory_(), 50 * N, "not resizable"),
        (lambda: data(N).to(U), 2**45, "out of memory"),
        (lambda: data(N).to(U), 2**62, "overflow"),
    ],
    ids=["NumPy's", "shared memory", "out of memory", "overflow"],
)
@pytest.mark.usefixtures("sharing")
def test_a_tensor_that_cannot_grow_stays_as_it_was(grow, make, count, cause):
    u = make()
    with pytest.raises(RuntimeError, match=cause):
        grow(u, count)
    assert tuple(u.shape) == (N,)
    assert_same(u, data(N))


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_shared_memory_stays_shared_after_a_move(strategy):
    report = run_script(f"""
        import torch.multiprocessing as mp
        mp.set_sharing_strategy({strategy!r})
        x = torch.zeros(5000).share_memory_()
        u = torch.unimem.share(x)

        def child(queue):
            queue.get()[-1] = 5

        context = mp.get_context("fork")
        queue = context.Queue()
        process = context.Process(target=child, args=(queue,))
        process.start()
        queue.put(x)
        process.join()
        report = [x.is_shared(), x.data_ptr() == u.data_ptr()]
        del x
        print(json.dumps([*report, u[-1].item()]))
    """)
    assert report == [True, True, 5]


def test_loader_batches_from_workers_move_and_stay_shared():
    moved = []
    for (batch,) in DataLoader(TensorDataset(data(8, 3)), batch_size=2, num_workers=1):
        moved.append(torch.unimem.share(batch))
        assert batch.is_shared()
        assert shares_memory(batch, moved[-1])
    assert_same(torch.cat(moved), data(8, 3))


@pytest.mark.parametrize("origin", ["cpu", U])
@pytest.mark.parametrize("alias_alive", [True, False])
def test_lazy_clone_works_on_a_moved_source(origin, alias_alive):
    source, alias = pair(origin)
    if not alias_alive:
        alias = None
    clone = source._lazy_clone()
    (source if alias is None else alias).zero_()
    assert_same(clone, data(N), device=origin)


@pytest.mark.parametrize("device", ["cpu", U])
def test_an_operand_that_a_kernel_keeps_or_moves_stays_valid(device):
    kept = []
    with torch.library._scoped_library("unimem_keep", "DEF") as library:
        library.define("keep(Tensor x) -> ()")
        library.impl("keep", lambda x: kept.append(x.to(device)), "CPU")
        torch.ops.unimem_keep.keep(data(N).to(U) + 0)
    _filler = overwrite_freed_memory(N)
    assert_same(kept[0], data(N), device=device)


def test_threads_make_the_first_move_of_one_source_together():
    move = torch.jit.CompilationUnit(
        "def move(x, device: torch.device):\n    return x.to(device) * 2\n"
    ).move
    sources = [data(N, seed=seed) for seed in range(200)]
    results = [None] * 4

    def work(slot):
        results[slot] = [move(source, torch.device(U)) for source in sources]

    threads = [threading.Thread(target=work, args=(slot,)) for slot in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for result in results:
        assert_same(torch.stack(result), torch.stack(sources) * 2)


@pytest.mark.filterwarnings("ignore:.*(overrid|Overrid)")
def test_an_operand_that_an_unboxed_ops_kernel_keeps_or_returns_stays_valid():
    kept = []
    with torch.unimem.flags(engine="cpu"), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("silu", lambda x: kept.append(x) or x[1:], "CPU")
        result = torch.nn.functional.silu(data(N).to(U) + 0)
    assert_same(result, data(N)[1:])
    del result
    _filler = [t + 0 for t in overwrite_freed_memory(N)]
    assert_same(kept[0], data(N), device="cpu")
