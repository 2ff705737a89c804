import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run
from native import library, torch_flags

from torch_unimem import audit

EXTENSION = Path(__file__).with_name("extension.cpp")


@torch.library.custom_op("third_party::numpy_cube", mutates_args=(), device_types="cpu")
def numpy_cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 3)


numpy_cube.register_autograd(
    lambda context, gradient: 3 * context.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def cpp_cube(x):
    torch.ops.load_library(library("cube", [EXTENSION], torch_flags()))
    return torch.ops.third_party.cube(x)


@pytest.mark.parametrize("cube", [cpp_cube, numpy_cube])
def test_an_op_with_only_a_cpu_kernel_works_with_autograd(cube):
    u, x = (data(5, 3).double().to(device).requires_grad_() for device in (U, "cpu"))
    with audit(forbid_copies=True):
        result = cube(u.t())
        result.sum().backward()
    cube(x.t()).sum().backward()
    assert_same(result, cube(x.t()))
    assert_same(u.grad, x.grad)
    assert torch.autograd.gradcheck(cube, u)


def test_a_write_by_a_library_that_was_loaded_later_stays_on_its_side():
    source = torch.ones(4)
    moved, file = source.to(U), library("cube", [EXTENSION], torch_flags())
    torch.ops.load_library(file)
    ctypes.CDLL(file).zero_first(ctypes.c_void_p(source._cdata))
    assert (source[0], moved[0]) == (0, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is packaged for Linux")
def test_the_triton_example_runs_in_the_interpreter():
    done = run(ROOT / "examples" / "triton_kernel.py", env={"TRITON_INTERPRET": "1"})
    assert "matches the CPU. unimem audit: 0 retags, 0 copies" in done.stdout, done.stderr


def test_the_overridden_op_is_used_and_conforms():
    environment = {"PYTHONPATH": str(ROOT / "examples")}
    options = ["--import", "override_op", "-k", "ops/flip/forward", "--jobs", "1", "--json"]
    report = json.loads(run("-m", "torch_unimem", "conformance", *options, env=environment).stdout)
    assert report["failures"] == {}
    assert report["total"]["passed"] > 50
    probe = "import torch, override_op; torch.ones(2, device='unimem').flip(5)"
    assert "override_op.py" in run("-c", probe, env=environment).stderr
