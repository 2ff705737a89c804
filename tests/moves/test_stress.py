"""Whatever may crash runs in a child process."""

import os

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run, run_script

SANITIZED = "SANITIZE" in os.environ


def test_the_contract_holds_under_any_order_of_steps():
    done = run(ROOT / "tests/support/contract_machine.py", env={"TORCH_UNIMEM_DEVICES": "2"})
    assert done.returncode == 0, done.stderr


def test_eight_threads_make_the_first_move_of_one_source_without_the_gil():
    wrong = run_script('''
        import threading
        torch.set_num_threads(1)
        work = torch.jit.CompilationUnit("""
        def work(sources: List[Tensor], device: torch.device):
            return torch.stack([(x.to(device) * 2).cpu().to(device).sum() for x in sources])
        """).work
        wrong, gate = [], threading.Barrier(8)
        def thread():
            gate.wait()
            totals = work(sources, torch.device("unimem"))
            wrong.append(not torch.equal(totals.cpu(), torch.arange(300.0) * 128))
        for _ in range(10):
            sources = [torch.full((64,), float(n)) for n in range(300)]
            threads = [threading.Thread(target=thread) for _ in range(8)]
            [t.start() for t in threads]
            [t.join() for t in threads]
        print(json.dumps(wrong))
    ''')
    assert wrong == [False] * 80


@pytest.mark.skipif(SANITIZED, reason="AddressSanitizer holds freed memory back")
@pytest.mark.slow
def test_a_million_round_trips_leave_nothing_behind():
    grown, allocated = run_script("""
        import psutil
        def trips(x, count):
            for n in range(count):
                x = (torch.ones(9) if n % 8 == 0 else x).to("unimem").cpu()
                kept.to("unimem").cpu()
        kept = torch.ones(9)
        trips(kept, 200_000)
        before = psutil.Process().memory_info().rss
        trips(kept, 500_000)
        grown = psutil.Process().memory_info().rss - before
        print(json.dumps([grown, torch.unimem.memory_allocated() + torch.unimem.memory_adopted()]))
    """)
    assert grown < 2**20
    assert allocated == 0


def test_exit_with_live_tensors():
    script = """
import atexit, numpy, torch, torch_unimem
cycle = [torch.from_numpy(numpy.ones(9)).to("unimem"), torch.ones(2**20, device="unimem").cpu()]
cycle += [cycle, torch.ones(9).share_memory_().to("unimem"), torch.ones(3).to_sparse().to("unimem")]
loss = (torch.ones(3, requires_grad=True).to("unimem") * 2).sum()
torch_unimem.audit().__enter__()
class Late:
    def __del__(self, u=cycle[0], print=print):
        print((u + u).sum().item())
late = Late()
"""
    done = run("-c", script)
    assert (done.returncode, done.stdout) == (0, "18.0\n"), done.stderr


def test_a_kernel_that_throws_half_way_leaves_what_the_cpu_would():
    def attempt(device):
        x, out = data(4, 3).to(device), torch.empty(0, device=device)
        with pytest.raises(IndexError):
            x.index_copy_(0, torch.tensor([1, 9], device=device), data(2, 3, seed=1).to(device))
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.gather(x, 0, torch.full((500, 3), 9, device=device), out=out)
        return x, out.fill_(1)

    for ours, theirs in zip(attempt(U), attempt("cpu"), strict=True):
        assert_same(ours, theirs)


def test_training_carries_on_after_memory_runs_out_at_any_point():
    failures, same, left = run_script("""
        def step(device):
            x = torch.ones(2**20).to(device).requires_grad_()
            torch.cat([x.exp() * x, x.sin()]).sort().values.square().sum().backward()
            return x.grad.sum().item()
        failures, total = 0, torch.unimem.mem_get_info()[1]
        for mib in range(0, 48, 4):
            torch.unimem.set_per_process_memory_fraction(mib * 2**20 / total)
            try:
                step("unimem")
            except torch.OutOfMemoryError:
                failures += 1
        torch.unimem.set_per_process_memory_fraction(1.0)
        same = step("unimem") == step("cpu")
        print(json.dumps([failures, same, torch.unimem.memory_allocated()]))
    """)
    assert failures > 8
    assert (same, left) == (True, 0)
