import math
import re
import sys

import pytest
import torch
from helpers import ROOT, U, assert_same, data, run, run_script
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from torch_unimem import audit


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def network():
    torch.manual_seed(0)
    head = [nn.Flatten(2), nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)]
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), *head)


def test_forward_and_backward_match_the_cpu_without_a_copy():
    def outcome(model, device, call):
        x = data(2, 3, 6, 6).to(device).requires_grad_()
        loss = (call(x) * data(2, 8, 16).to(device)).sum()
        loss.backward()
        return [loss, x.grad, model[1].running_mean, *(p.grad for p in model.parameters())]

    ours, theirs = network().to(U), network()
    compiled = torch.compile(ours, fullgraph=True)
    outcome(ours, U, compiled)  # The compiler itself makes a few constants.
    outcome(theirs, "cpu", theirs)
    with audit(forbid_copies=True):
        found = outcome(ours, U, compiled)
    for actual, expected in zip(found, outcome(theirs, "cpu", theirs), strict=True):
        assert actual.device.type == U
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-4)


def test_a_gradient_that_passes_through_is_not_taken_for_unshared():
    a, b = (torch.zeros(9, device=U, requires_grad=True) for _ in range(2))
    compiled, seed = torch.compile(torch.add, fullgraph=True), torch.ones(9, device=U)
    for _ in range(3):
        compiled(a, b).backward(seed)
    assert_same(torch.stack([a.grad, b.grad, seed * 3]), torch.full((3, 9), 3.0))


def fused(x):
    return (x.sin() * 2 + torch.tensor([1.0, 2, 3, 4, 5], device=x.device)).softmax(-1)


def test_it_generates_the_cpus_code_and_results_are_born_in_the_pool():
    def kernels(code):
        return re.findall(r"cpp_pybinding\(.*?'''(.*?)'''", code[0], re.S)

    before = torch.unimem.memory_allocated()
    ours, our_code = run_and_get_code(torch.compile(fused, fullgraph=True), data(400, 5).to(U))
    assert torch.unimem.memory_allocated() >= before + 8000
    theirs, their_code = run_and_get_code(torch.compile(fused, fullgraph=True), data(400, 5))
    assert kernels(our_code) == kernels(their_code) != []
    assert_same(ours, theirs)


def test_the_cpus_autocast_and_a_checkpoints_random_state_stay_apart_from_ours():
    def under_the_cpus_autocast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    def dropped(x):
        return checkpoint(lambda y: y * torch.empty_like(y).bernoulli_(), x, use_reentrant=False)

    x = torch.ones(8, 8, device=U, requires_grad=True)
    assert torch.compile(under_the_cpus_autocast)(x.detach()).dtype == torch.float32
    (result := torch.compile(dropped)(x)).sum().backward()
    assert torch.equal(result, x.grad)


def test_dynamic_shapes_compile_once():
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x: x.cos().sum(0), backend=counter, dynamic=True)
    for rows in (3, 7, 40):
        torch.testing.assert_close(compiled(data(rows, 9).to(U)).cpu(), data(rows, 9).cos().sum(0))
    assert counter.frame_count == 1


def test_moves_inside_the_graph_keep_values_devices_and_gradients():
    def there_and_back(x):
        u = x.to(U).tanh()
        return u, (u * u).cpu() + x, x.to(U, copy=True)

    x = data(9).requires_grad_()
    u, back, copy = torch.compile(there_and_back, fullgraph=True)(x)
    back.sum().backward()
    reference = data(9).requires_grad_()
    (reference.tanh() ** 2 + reference).sum().backward()
    assert [t.device.type for t in (u, back, copy, x.grad)] == [U, "cpu", U, "cpu"]
    assert not torch.unimem.shares_memory(copy, x)
    torch.testing.assert_close(u.cpu(), data(9).tanh())
    torch.testing.assert_close(x.grad, reference.grad)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.usefixtures("sharing")
def test_a_written_input_that_shares_its_bytes_is_refused(training):
    @torch.compile(fullgraph=True)
    def write_then_read(a, b, weight):
        a.mul_(weight)
        return b + weight

    x, weight = data(9), torch.full((9,), 2.0, device=U, requires_grad=training)
    with pytest.raises(RuntimeError, match="shares its bytes with another input"):
        write_then_read(x.to(U), x.to(U), weight)
    assert torch.equal(x, data(9))
    assert_same(write_then_read(x.to(U), data(9).to(U), weight), data(9) + 2)
    assert torch.equal(x, data(9) * 2)


def test_the_import_changes_no_cpu_graph():
    script = """
        import re
        from torch._inductor.utils import run_and_get_code
        result, code = run_and_get_code(torch.compile(lambda x: (x.exp() + 1).sum()), torch.ones(9))
        print(json.dumps([result.item(), re.findall("cpp_pybinding.*?del async", code[0], re.S)]))
    """
    assert run_script(script) == run_script(script, backend=False)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    rows = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        network().eval().to(U), (data(2, 3, 6, 6).to(U),), dynamic_shapes=rows, strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    result = torch.export.load(tmp_path / "model.pt2").module()(data(5, 3, 6, 6).to(U))
    assert result.device.type == U
    torch.testing.assert_close(result.cpu(), network().eval()(data(5, 3, 6, 6)))


def test_an_exported_model_packages_and_runs(tmp_path):
    model = network().eval().to(U)
    program = torch.export.export(model, (data(5, 3, 6, 6).to(U),))
    file = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    package, expected = torch._inductor.aoti_load_package(file), network().eval()(data(5, 3, 6, 6))
    with audit(forbid_copies=True):
        result = package(data(5, 3, 6, 6).to(U))
    assert result.is_unimem
    assert all(weight.is_unimem for weight in program.state_dict.values())
    torch.testing.assert_close([result.cpu(), package(data(5, 3, 6, 6))], [expected] * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")
@pytest.mark.parametrize("kind", ["buffers", "refusing"])
def test_a_gpu_engine_is_lent_to_and_fenced(kind):
    chosen = "dynamic_shapes or moves_inside or written_input or passes_through"
    options = ["-m", "pytest", "-q", "-p", "late_engine", "-k", chosen, __file__]
    done = run(*options, env={"PYTHONPATH": str(ROOT / "tests/support"), "LATE_ENGINE": kind})
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_compile_suite_runs():
    done = run("-m", "torch_unimem", "bench", "compile", "--quick", "--markdown", timeout=1200)
    assert "| tiny distilgpt2 training | cpu |" in done.stdout, done.stderr


ON_A_GPU_ENGINE = """
    import late_engine
    from torch._inductor import compile_fx, config
    stock, asked = compile_fx.fx_codegen_and_compile, []

    def generate(*args, **options):
        asked.append([bool(options["cudagraphs"]), config.use_static_cuda_launcher])
        return stock(*args, **options)

    compile_fx.fx_codegen_and_compile, config.fx_graph_cache = generate, False
    step = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
    sums = [step(torch.full((4,), 0.5, device=d)).sum().item() for d in ("unimem", "cpu")]
    print(json.dumps([sums, *asked]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")
@pytest.mark.parametrize("engine", ["cuda", "xpu"])
def test_another_engine_runs_without_cuda_graphs_and_xpu_gets_tritons_launcher(engine):
    variables = {"PYTHONPATH": str(ROOT / "tests/support"), "TORCH_UNIMEM_ENGINE": ""}
    sums, *found = run_script(ON_A_GPU_ENGINE, variables | {"LATE_ENGINE_AS": engine})
    assert sums == pytest.approx([8 * math.sin(0.5)] * 2)
    assert found == [[False, engine != "xpu"], [True, True]]


def test_a_users_kernel_is_called_also_by_a_function_that_was_compiled_before():
    function = torch.compile(lambda x: x.flip(0) + 1)
    assert_same(function(data(4).to(U)), data(4).flip(0) + 1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("flip", lambda x, dims: x * 2, "PrivateUse1")
        with pytest.warns(UserWarning, match="aten::flip.* runs uncompiled"):
            assert_same(function(data(4).to(U)), data(4) * 2 + 1)
        assert torch.equal(function(data(4)), data(4).flip(0) + 1)


def test_a_custom_ops_kernel_for_the_device_wins_over_its_cpu_kernel():
    with torch.library._scoped_library("twin", "DEF") as library:
        library.define("bump(Tensor x) -> Tensor")
        for key, step in (("CPU", 1), ("PrivateUse1", 2), ("Meta", 0)):
            library.impl("bump", lambda x, step=step: x + step, key)
        with pytest.warns(UserWarning, match="twin::bump"):
            result = torch.compile(lambda x: torch.ops.twin.bump(x) * 3)(data(4).to(U))
    assert_same(result, (data(4) + 2) * 3)
