"""The copy at the first write after a copy-on-write move, when something gets in its way."""

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, overwrite_freed_memory, run_script

from torch_unimem import audit, flags, shares_memory


def test_running_out_of_memory_leaves_both_sides_their_values():
    report = run_script("""
        x = torch.ones(2**22)
        u = x.to("unimem")
        torch.unimem.set_per_process_memory_fraction(0.0)
        failures = 0
        for _ in range(3):
            try:
                u.add_(1)
            except torch.OutOfMemoryError:
                failures += 1
        torch.unimem.set_per_process_memory_fraction(1.0)
        x.mul_(5)
        print(json.dumps([failures, u.add_(1).unique().tolist(), x.unique().tolist()]))
    """)
    assert report == [3, [2], [5]]


def test_threads_write_their_own_rows_of_one_lazy_storage():
    wrong = run_script("""
        import threading
        torch.set_num_threads(1)
        bump = torch.jit.CompilationUnit("def bump(row):\\n    return row.add_(1)\\n").bump
        wrong, gate = 0, threading.Barrier(4)
        def thread(row):
            gate.wait()
            bump(row)
        for _ in range(100):
            x = torch.zeros(4, 2**17)
            u = x.to("unimem")
            threads = [threading.Thread(target=thread, args=(row,)) for row in u]
            [t.start() for t in threads]
            [t.join() for t in threads]
            wrong += [u.sum().item(), x.sum().item()] != [2**19, 0]
        print(wrong)
    """)
    assert wrong == 0


def test_the_collector_may_free_another_holder_while_an_audit_records_the_copy():
    copies = run_script("""
        import gc, signal
        signal.alarm(120)
        x = torch.ones(9)
        with torch.unimem.audit() as report:
            for threshold in range(1, 40):
                garbage = [x.to("unimem")]
                garbage.append(garbage)
                written = x.to("unimem").cpu() if threshold % 2 else x.to("unimem")
                del garbage
                gc.set_threshold(threshold)
                written.add_(1)
                gc.set_threshold(10**6)
        print(report.copies)
    """)
    assert copies == 39


@pytest.mark.parametrize("origin", ["cpu", U])
def test_a_source_that_grew_can_be_moved_again(origin):
    other = U if origin == "cpu" else "cpu"
    source = data(8).to(origin) + 0
    first = source.to(other)
    source.resize_(800)
    second = source.to(other)
    source.zero_()
    assert_same(first, data(8), device=other)
    assert_same(second[:8], data(8), device=other)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
@pytest.mark.parametrize("export", [np.from_dlpack, lambda x: torch.from_dlpack(x).numpy()])
def test_bytes_that_dlpack_exported_are_copied_at_once(export, kind):
    x = data(300).as_subclass(kind)
    array = export(x)
    with audit() as report:
        u = x.to(U)
    assert report.copies == 1
    x.add_(1)
    assert_same(u.as_subclass(torch.Tensor), data(300))
    del u
    _filler = overwrite_freed_memory(300)
    assert_same(torch.tensor(array), data(300) + 1, device="cpu")


def test_shared_memory_stays_shared_after_a_move_of_either_kind():
    with flags(transfer="share"):
        u = data(8).share_memory_().to(U)
    snapshot = u.cpu()
    assert u.is_shared()
    assert not shares_memory(snapshot, u)


@pytest.mark.parametrize("device", ["cpu", U])
def test_a_lazy_clone_is_an_inference_tensor_only_in_inference_mode(device):
    x = data(8).to(device) + 0
    with torch.inference_mode():
        inside = x._lazy_clone()
    assert inside.is_inference()
    assert_same(inside._lazy_clone().add_(1), data(8) + 1, device=device)


@pytest.mark.parametrize("op", [torch.tril, lambda y, out: torch.cross(y, y.flip(0), 1, out=out)])
def test_a_cpu_kernel_that_reads_a_round_trip_while_it_writes_the_source(op):
    x = data(3, 3)
    address, back = x.data_ptr(), x.to(U).cpu()
    op(back, out=x)
    assert x.data_ptr() == address
    assert_same(x, op(data(3, 3), out=torch.empty(3, 3)), device="cpu")
    assert_same(back, data(3, 3), device="cpu")


READERS = {
    "a round trip": ("x.to('unimem').cpu()", "moved.cumsum(0)[-1].item()"),
    "a save": ("x.to('unimem')", "saved(moved).sum().item()"),
}


@pytest.mark.parametrize(("move", "read"), READERS.values(), ids=READERS)
def test_a_thread_reads_a_move_while_another_writes_its_source(move, read):
    sums = run_script(f"""
        import io, threading
        def saved(tensor):
            torch.save(tensor, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()))
        def reader():
            started.set()
            sums.append({read})
        sums = []
        for _ in range(10):
            x, started = torch.ones(2**22, dtype=torch.int64), threading.Event()
            moved = {move}
            (thread := threading.Thread(target=reader)).start()
            started.wait()
            x[-2**21:] = 2
            del x
            thread.join()
        print(json.dumps(sums))
    """)
    assert sums == [2**22] * 10


def test_two_threads_export_one_lazy_operand_inside_their_kernels():
    totals = run_script("""
        import signal, threading
        signal.alarm(120)
        gate, totals = threading.Barrier(2), []
        @torch.library.custom_op("lazy::total", mutates_args=())
        def total(weight: torch.Tensor) -> torch.Tensor:
            gate.wait()
            return torch.tensor(weight.numpy().sum())
        x = torch.ones(300)
        u = x.to("unimem")
        threads = [threading.Thread(target=lambda: totals.append(total(u).item())) for _ in "ab"]
        [t.start() for t in threads]
        [t.join() for t in threads]
        print(json.dumps(totals))
    """)
    assert totals == [300] * 2


def test_a_source_that_grew_can_be_cloned_lazily():
    x = data(8)
    _moved = x.to(U)
    assert_same(x.resize_(800)._lazy_clone()[:8], data(8), device="cpu")


def test_one_rows_array_does_not_keep_a_dead_dataset():
    rows = [row.to(U) for row in torch.ones(100, 1000, device=U).cpu()]
    array, start = rows[0].numpy(), rows[0].data_ptr()
    assert rows[1].data_ptr() != start + 4000
    assert array.sum() == 1000
