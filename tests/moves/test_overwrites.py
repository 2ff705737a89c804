"""An overwrite skips the copy, and nobody can tell. Nor can anyone tell where moved bytes lie."""

import threading

import pytest
import torch
from helpers import U, assert_same, data, needs_files_in_place, run_script

import torch_unimem
from torch_unimem import audit, share

OVERWRITES = {
    "copy_": lambda u: u.copy_(torch.full(u.shape, 2.0)),
    "fill_": lambda u: u.fill_(2),
    "out=": lambda u: torch.add(torch.ones_like(u), 1, out=u),
    "a list": lambda u: torch._foreach_copy_([u], [torch.full_like(u, 2)]),
}


def strays_seen_by_readers(overwrite, read, rounds=12):
    """Return the values that threads saw in a moved tensor of ones while it became twos."""
    source, strays = torch.ones(2**19), set()
    for _ in range(rounds):
        u, started, stop = source.to(U), threading.Barrier(3), threading.Event()
        torch.full_like(u, 9)  # Its block goes to the overwrite.

        def serve(u=u, started=started, stop=stop):
            started.wait()
            while not stop.is_set():
                strays.update({read(u).max().item()} - {1, 2})

        threads = [threading.Thread(target=serve) for _ in range(2)]
        [thread.start() for thread in threads]
        started.wait(), overwrite(u), stop.set()
        [thread.join() for thread in threads]
        assert u.min() == 2
    return strays


@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
@pytest.mark.parametrize("read", [torch.abs, torch.Tensor.cpu])
def test_readers_never_see_an_overwrites_new_bytes_before_they_are_filled(overwrite, read):
    assert strays_seen_by_readers(overwrite, read) == set()


def test_two_threads_overwrite_each_from_the_other_and_neither_hangs():
    sources = torch.ones(2**16), torch.full((2**16,), 2.0)
    for _ in range(100):
        pair = [source.to(U) for source in sources]
        threads = [
            threading.Thread(target=a.copy_, args=(b,), daemon=True) for a, b in (pair, pair[::-1])
        ]
        [thread.start() for thread in threads]
        [thread.join(60) for thread in threads]
        assert not any(thread.is_alive() for thread in threads)
        assert {*torch.cat(pair).unique().tolist()} <= {1, 2}


def test_an_overwrite_that_throws_copies_nothing_and_stays_lazy():
    x = data(300)
    u = x.to(U)
    with audit(forbid_copies=True), pytest.raises(RuntimeError, match="must match"):
        u.copy_(torch.ones(7, device=U))
    assert u.data_ptr() == x.data_ptr()
    x.zero_()
    assert_same(u, data(300))


SLICES = {
    "to": lambda values: values[1:].to(U),
    "cpu": lambda values: values.to(U, copy=True)[1:].cpu(),
    "there and back": lambda values: values[1:].to(U).cpu(),
    "shared": lambda values: share(values.clone()[1:].to(U), "cpu"),
}


@pytest.mark.parametrize("move", SLICES.values(), ids=SLICES)
def test_a_moved_slice_can_be_viewed_as_any_dtype(move):
    values = data(129, dtype=torch.float64)
    pairs = torch.view_as_complex(move(values).view(8, 8, 2))
    expected = torch.view_as_complex(data(129, dtype=torch.float64)[1:].clone().view(8, 8, 2))
    assert_same(pairs.tril()[torch.tensor([1, 5])], expected.tril()[[1, 5]], pairs.device.type)


@needs_files_in_place
def test_a_weight_leaves_an_address_that_its_dtype_does_not_allow(tmp_path):
    values = data(4, dtype=torch.complex128)
    (path := tmp_path / "file").write_bytes(b"." + values.numpy().tobytes())
    mapped = torch.UntypedStorage.from_file(str(path), nbytes=65)[1:]
    weight = torch.empty(0, dtype=values.dtype).set_(mapped).to(U)
    assert weight.data_ptr() % 16 == 1
    assert_same(weight * 2, values * 2)
    assert weight.data_ptr() % 16 == 0 or torch_unimem._C.active_engine()  # A GPU gets a copy.


@pytest.mark.skipif(torch.__version__ < "2.13", reason="such a move copies at once")
def test_two_lazy_cpu_tensors_get_their_copy_once_watching_has_cost_as_much():
    first, other = data(2**18), torch.ones(1)
    second = first.to(U).cpu()
    with audit() as early:
        [other.neg() for _ in range(10)]
    with audit() as late:
        [other.neg() for _ in range(1000)]
    assert (early.copies, late.copied_bytes) == (0, first.nbytes)
    assert not torch.unimem.shares_memory(first, second)
    assert torch.equal(second, data(2**18))


def test_a_non_blocking_move_to_the_host_is_pinned_and_no_other_is():
    u = data(300).pin_memory().to(U)
    back, plain = (u * 1).to("cpu", non_blocking=True), [u.cpu(), (u * 1).cpu()]
    torch.unimem.synchronize()
    assert [tensor.is_pinned() for tensor in (back, *plain)] == [True, False, False]
    assert_same(back, data(300), "cpu")


def test_set_joins_two_tensors_whose_copy_has_not_been_made():
    first = torch.zeros(4, device=U)
    second = first.cpu().to(U)
    second.set_(first), first.add_(1)
    assert_same(second, torch.ones(4))


def test_a_child_that_is_forked_during_an_overwrite_has_the_old_values():
    body = """
        import threading, time
        torch.set_num_threads(1)
        source, same, statuses = torch.ones(2**23), torch.ones(2**23), []
        for _ in range(10):
            torch.full_like(source, 7, device="unimem")  # Its block goes to the overwrite.
            moved = source.to("unimem")
            (writer := threading.Thread(target=moved.copy_, args=[same])).start()
            time.sleep(0.001)
            if (child := os.fork()) == 0:
                os._exit(int(not (moved == 1).all()))
            statuses.append(os.waitpid(child, 0)[1]), writer.join()
        print(json.dumps(statuses))
    """
    assert run_script(body, {"TORCH_UNIMEM_ENGINE": "cpu"}) == [0] * 10
