import gc
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

U = "unimem"
ROOT = Path(__file__).resolve().parents[2]


def _has_a_page_map():
    try:
        return os.close(os.open("/proc/self/pagemap", os.O_RDONLY)) is None
    except OSError:
        return False


needs_files_in_place = pytest.mark.skipif(
    sys.platform == "linux" and not _has_a_page_map(),
    reason="without /proc/self/pagemap, as under gVisor, a move copies a mapped file",
)


def data(*shape, seed=0, dtype=torch.float32):
    """Equal arguments give equal values in separate bytes."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same(actual, expected, device=U):
    """`actual` is on `device` and equals a CPU reference that has bytes of its own."""
    assert actual.device.type == device
    assert expected.device.type == "cpu"
    assert not torch.unimem.shares_memory(actual, expected)
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), rtol=0, atol=0)


def overwrite_freed_memory(numel):
    """Reuse freed blocks of `numel` floats, so that a dangling pointer reads other values."""
    gc.collect()
    makers = (
        lambda: torch.full((numel,), -9.0),
        lambda: torch.full((numel,), -9.0, device=U),
        lambda: np.full(numel, -9.0, dtype=np.float32),
    )
    return [make() for make in makers for _ in range(32)]


def run(*arguments, env=None, timeout=600):
    """Run Python with `arguments` in a new process."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_script(body, env=None, backend=True):
    """Run `body` in a new interpreter and return the JSON that it prints."""
    imports = "import json, os, sys, torch\n" + ("import torch_unimem\n" if backend else "")
    done = run("-c", imports + textwrap.dedent(body), env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def ordinary_results(device, *imports):
    """Return what each of ordinary_programs.py gives, by name."""
    program = ROOT / "tests/support/ordinary_programs.py"
    variables = {"TORCH_UNIMEM_ENGINE": "cpu", "USE_HUB_KERNELS": str(int(device == "cpu"))}
    done = run(program, device, *imports, env=variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
