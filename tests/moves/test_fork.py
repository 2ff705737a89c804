"""A forked child can use the device, whatever the parent's other threads were doing with it."""

import os
import re
import sys

import pytest
from helpers import run, run_script
from native import preloading

pytestmark = pytest.mark.skipif(
    "SANITIZE" in os.environ, reason="AddressSanitizer's own allocator is not safe across a fork"
)

FIRST_USES = """
import os, torch, torch_unimem
os.environ["PROBE_FIRST_USES"] = "1"
torch.unimem.page_size(torch.empty(2**22, device="unimem").fill_(1)), torch.unimem.mem_get_info()
x = torch.ones(4, 3, 8).pin_memory().to("unimem")
torch.rand(9, device="unimem", generator=torch.Generator("unimem")).share_memory_()
torch.unimem.manual_seed(0), torch.unimem.get_rng_state()
with torch.autocast("unimem"):
    loss = torch.nn.GRU(8, 8).to("unimem")(torch.dropout(x, 0.5, True))[0].sum()
loss.backward()
torch.jit.CompilationUnit("def back(y: Tensor):\\n  y.backward()\\n").back(x.requires_grad_().sum())
with torch.unimem.flags(transfer="cow"), torch.unimem.audit(trace=True):
    torch.ones(9).to("unimem").add_(1).resize_(99)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the probe is preloaded")
def test_no_fork_can_interrupt_a_first_use():
    done = run("-c", FIRST_USES, env=preloading("first_use") | {"TORCH_UNIMEM_ENGINE": "cpu"})
    assert done.returncode == 0, done.stderr
    probed = re.findall(r"^first use (\w+) (\w+)$", done.stderr, re.M)
    assert probed  # The pool's state is made at its first use, under its lock.
    assert [guard for guard, outcome in probed if outcome != "locked"] == []


def test_fork_while_other_threads_allocate():
    statuses, allocations = run_script('''
        import signal, threading
        torch.set_num_threads(1)
        # TorchScript runs without the GIL, but drops any call whose result is not used.
        churn = torch.jit.CompilationUnit("""
        def churn(x: Tensor, device: torch.device):
            kept = [x, x]
            for n in range(1, 400):
                kept[0] = torch.empty([n * 997], device=device).cpu()
                kept[1] = x.clone().to(device)
            return kept
        """).churn
        def compute(device):
            return (torch.ones(2**19).to(device) + 1).sum().item()
        # A fork during torch's own first use of a kernel hangs the child, with or without us.
        for _ in range(3):
            churn(torch.ones(9), torch.device("cpu"))
        compute("cpu")
        statuses, done = [], threading.Event()
        def thread():
            while not done.is_set():
                churn(torch.ones(9), torch.device("unimem"))
        threads = [threading.Thread(target=thread) for _ in range(3)]
        [t.start() for t in threads]
        while len(statuses) < 60 and not any(statuses):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                os._exit(int(compute("unimem") != 2**20))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        [t.join() for t in threads]
        print(json.dumps([statuses, torch.unimem.memory_stats()["allocation.all.allocated"]]))
    ''')
    assert statuses == [0] * 60
    assert allocations >= 3 * 399


@pytest.mark.parametrize(
    "module", ["_audit.auditing", "device.settings", "patches.shared_memory", "engines.choice"]
)
def test_fork_while_another_thread_holds_a_python_lock(module):
    status = run_script(f"""
        import signal, threading
        held, lock = threading.Event(), torch_unimem.{module}._lock
        def hold():
            with lock:
                held.set()
                threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            with torch.unimem.flags(engine="cpu"), torch.unimem.audit() as report:
                torch.ones(9, device="unimem").share_memory_()
            os._exit(report.copies - 1)
        print(os.waitpid(child, 0)[1])
    """)
    assert status == 0
