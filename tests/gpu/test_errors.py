"""Kernels that throw, and a GPU that fails."""

import pytest
import torch
from gpu_helpers import fall_behind, on_device
from helpers import U, assert_same, data, run_script

from torch_unimem import audit

library = torch.library.Library("gpu_errors", "DEF")
library.define("bump(Tensor(a!) x, bool unimplemented) -> ()")
library.define("keep(Tensor x) -> ()")
kept = []


def bump_and_throw(x, unimplemented):
    x.add_(1)
    x.view(7) if not unimplemented else x.bitwise_not_().bitwise_not()


library.impl("bump", bump_and_throw, "CUDA")
library.impl("bump", lambda x, _: x.add_(1) and None, "CPU")
library.impl("keep", kept.append, "CUDA")


@pytest.mark.parametrize("unimplemented", [False, True])
@pytest.mark.usefixtures("sharing")
def test_a_kernel_that_wrote_and_threw_is_not_run_again(unimplemented):
    x = data(300)
    with pytest.raises(RuntimeError):
        fall_behind(), torch.ops.gpu_errors.bump(x.to(U), unimplemented)
    assert torch.equal(x, data(300) + 1)


def test_a_list_that_is_half_written_is_not_run_again():
    first, second = on_device(300), on_device(300)
    with pytest.raises(RuntimeError, match="size"):
        torch._foreach_add_([first, second], [torch.ones(300, device=U), torch.ones(7, device=U)])
    assert first.tolist() in ((data(300) + 1).tolist(), data(300).tolist())


def test_a_kernel_that_writes_nothing_leaves_the_error_to_the_cpu():
    with pytest.raises(RuntimeError) as on_cpu:
        data(2, 3) @ data(2, 3)
    with pytest.raises(RuntimeError) as on_gpu:
        on_device(2, 3) @ on_device(2, 3)
    assert str(on_gpu.value) == str(on_cpu.value)


@pytest.mark.parametrize(
    "op",
    [
        lambda t: t @ t,
        lambda t: t.addmm_(t.clone(), t.clone()),
        lambda t: torch.mm(t, t, out=t.new_empty(0)),
    ],
)
def test_a_dtype_that_the_gpus_kernel_lacks_runs_on_the_cpu(op):
    with audit(forbid_copies=True) as report:
        result = op(torch.arange(9, device=U).view(3, 3))
    assert ["refused" in reason for _, reason in report.fallbacks] == [True]
    assert_same(result, op(torch.arange(9).view(3, 3)))


def test_an_operand_that_a_kernel_keeps_stays_valid():
    torch.ops.gpu_errors.keep(on_device(300))
    _filler = [torch.zeros(300, device=U) + 1 for _ in range(40)]
    assert torch.equal(kept.pop().cpu(), data(300))


@pytest.mark.usefixtures("on_the_host")
def test_running_out_of_memory_in_a_kernel_is_our_error_and_loses_nothing():
    u = on_device(2**20)
    torch.unimem.empty_cache()
    torch.unimem.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
            u.expand(2**8, -1).flip(0)  # More than any segment has free.
    finally:
        torch.unimem.set_per_process_memory_fraction(1.0)
    assert_same(u.flip(0), data(2**20).flip(0))


FAULT = """
    import io, warnings
    weights = torch.arange(300.0, device="unimem") * 2
    torch.unimem.synchronize()
    event = torch.unimem.Event()
    try:
        weights[torch.tensor([1000], device="unimem")]
        {}
        errors = []
    except RuntimeError as error:
        errors = [str(error)]
    torch.save(weights, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    with warnings.catch_warnings(record=True) as heard, torch.unimem.flags(engine="cpu"):
        pass
    torch.unimem.synchronize(), torch.unimem.empty_cache()
    with torch_unimem.lend(weights) as (alias,):
        lent_to = alias.device.type
    print(json.dumps([errors, weights.cpu().tolist(), (saved + 1).tolist(), lent_to]))
"""


@pytest.mark.parametrize(
    "next_step",
    [
        "weights.sum().item()",
        "event.record(), event.synchronize()",
        "[weights.nonzero() for _ in range(2)]",
        "os.fork() or os._exit(0); weights.cpu()",
    ],
)
def test_a_failed_gpu_is_reported_once_and_tensors_can_be_saved(next_step):
    (error,), values, saved, lent_to = run_script(
        FAULT.format(next_step), {"TORCH_UNIMEM_PLACEMENT": "host"}
    )
    assert "The cuda engine failed" in error
    assert "device-side assert" in error
    assert "read and save" in error
    assert values == [2 * n for n in range(300)] == [n - 1 for n in saved]
    assert lent_to == "cpu"


def test_a_compiled_function_goes_on_after_the_gpu_has_failed():
    body = """
        import contextlib, simulated_gpu
        import torch._inductor.config as config
        config.fallback_by_default = config.selective_decompose = bool(simulated_gpu.MODE)
        attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x) * 2
        compiled = torch.compile(attend)

        def outcome(step, device):
            return step(torch.linspace(-1, 1, 64).view(2, 1, 4, 8).to(device)).cpu()

        before = outcome(compiled, "unimem")
        with contextlib.suppress(RuntimeError):
            torch.ones(4, device="unimem")[torch.tensor([1000], device="unimem")]
            torch.unimem.synchronize()
        with torch.unimem.audit() as report:
            after = outcome(compiled, "unimem")
        same = [torch.allclose(y, outcome(attend, "cpu"), atol=1e-3) for y in (before, after)]
        print(json.dumps([same, report.launches, report.cpu_ops > 0]))
    """
    assert run_script(body) == [[True, True], 0, True]
