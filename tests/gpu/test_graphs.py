"""Compiled code, CUDA graphs and Triton kernels give the CPU's values, with no wait."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_gpu
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from gpu_helpers import asked_of_the_gpu, assert_close, needs_cuda, on_device
from helpers import U, data, run_script
from torch import nn

from torch_unimem import audit, flags, share
from torch_unimem.cli.bench.probes.triton_kernels import add

pytestmark = needs_cuda


@pytest.fixture(autouse=True)
def compiled_afresh():
    """The simulated GPU computes none of Inductor's own kernels, so there it calls torch's."""
    torch.compiler.reset()
    options = (
        {"fallback_by_default": True, "selective_decompose": True} if simulated_gpu.MODE else {}
    )
    with torch._inductor.config.patch(options):
        yield


def twins():
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    return copy.deepcopy(twin).to(U), twin


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_follows_the_cpu_and_never_waits(mode):
    model, twin = twins()
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin)]
    for seed in range(5):
        x = on_device(4, 8, seed=seed)
        with audit() as report, asked_of_the_gpu() as asked:
            compiled(x).sin().sum().backward()
        twin(data(4, 8, seed=seed)).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert (report.copies, report.waits, report.fallbacks, asked["waits"]) == (0, 0, {}, 0)
    assert asked["graph launches"] == 2 * (mode != "default")
    assert_close(model[0].weight.detach(), twin[0].weight.detach())


def test_a_compiled_graph_leaves_what_it_only_reads_shared():
    kept, total = data(300), on_device(300, seed=1)
    weight = kept.to(U)
    step = torch.compile(lambda weight, total: total.add_(weight))
    step(on_device(300), on_device(300))  # The first compilation moves Inductor's constants.
    with audit() as report:
        step(weight, total)
    assert report.copies == 0
    kept.zero_()
    assert_close(total, data(300) + data(300, seed=1))


def write_then_read(u, x):
    x.add_(1)
    return u * 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("source", ["cpu", U])
def test_a_compiled_write_to_a_cpu_input_does_not_reach_the_other_side_of_its_move(source, mode):
    step = torch.compile(write_then_read, mode=mode)
    for seed in range(3):
        first = data(300, seed=seed).to(source, copy=True)
        u, x = first.to(U), first.cpu()
        assert_close(step(u, x), data(300, seed=seed) * 2)
        assert_close(u, data(300, seed=seed))
        assert torch.equal(x, data(300, seed=seed) + 1)


@torch.library.custom_op("gpu_graphs::bounds", mutates_args=(), device_types="cpu")
def bounds(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x - 1, x + 1


@torch.library.custom_op("gpu_graphs::bump", mutates_args=["x"], device_types="cpu")
def bump(x: torch.Tensor) -> None:
    x.add_(1)


bounds.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
bounds.register_autograd(lambda _, low, high: torch.add(*bounds(low + high)) / 2)


def bump_a_part(x):
    y = x * 2
    bump(y[1:])
    return y


ON_THE_CPU = {
    "two results": lambda x: torch.mul(*bounds(x.sin())),
    "beside fused attention": lambda x: bounds(F.scaled_dot_product_attention(*[x[:, None]] * 3))[
        1
    ],
    "in a branch": lambda x: torch.cond(x.sum() > 0, lambda y: bounds(y)[0], torch.neg, (x.abs(),)),
    "a write": bump_a_part,
    "a write to a strided input": lambda x: bump(x) or x * 1,
    "torch's own": lambda x: torch.histogram(x, 3)[0] * 2,
    "a product of integers": lambda x: (x[0] * 4).long() @ (x[1] * 4).long(),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_an_op_that_the_gpu_lacks_is_compiled_too(name):
    def given(device):
        x = data(3, 8, 8).to(device)
        return x[:, :, ::2] if "strided" in name else x

    step = ON_THE_CPU[name]
    assert_close(torch.compile(step, fullgraph=True)(given(U)), step(given("cpu")))


def test_such_an_op_has_its_gradient_and_leaves_the_rest_on_the_gpu():
    step = ON_THE_CPU["two results"]
    u, x = on_device(8).requires_grad_(), data(8).requires_grad_()
    compiled = torch.compile(step, dynamic=True, fullgraph=True)
    compiled(u).sum().backward(), step(x).sum().backward()
    assert_close(u.grad, x.grad)
    with asked_of_the_gpu() as asked:
        compiled(u)
    assert asked["kernels"] > 0


def test_the_output_of_an_earlier_run_is_refused_as_on_the_stock_device():
    double = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    outputs = [double(on_device(4, seed=seed)) for seed in range(4)]
    assert_close(outputs[-1], data(4, seed=3) * 2)
    for use in (torch.neg, torch.Tensor.cpu):
        with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
            use(outputs[0])


@pytest.mark.parametrize(
    ("dtype", "masked", "kernel"),
    [(torch.half, False, "flash|cudnn"), (torch.float, True, "efficient")],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_traced_attention_is_fused(dtype, masked, kernel, dynamic):
    def outcome(attend, device):
        x = data(2, 2, 16, 12 + 4 * masked, dtype=dtype).to(device).requires_grad_()
        result = attend(x, x, x, data(16, 16).to(device) if masked else None)
        result.sum().backward()
        return result.detach(), x.grad

    attend = lambda *given: F.scaled_dot_product_attention(*given)  # noqa: E731
    compiled = torch.compile(attend, backend="aot_eager", dynamic=dynamic, fullgraph=True)
    with audit(trace=True) as report:
        found = outcome(compiled, U)
    assert any(f"{name}_attention_backward" in report.ops.table() for name in kernel.split("|"))
    for ours, theirs in zip(found, outcome(attend, "cpu"), strict=True):
        assert_close(ours, theirs, 2e-2)


def test_a_triton_kernel_takes_unimem_tensors():
    x, total = on_device(3000), data(3000, seed=1)
    with audit() as report:
        moved = add(x, total.to(U)) * 2
    assert report.waits <= report.copies <= 1
    assert_close(moved, 2 * (data(3000) + data(3000, seed=1)))
    assert torch.equal(total, data(3000, seed=1))


@triton.jit
def add_both(pair, scale, out, size: tl.constexpr):
    offsets = tl.arange(0, size)
    tl.store(out + offsets, tl.load(pair[0] + offsets) + scale * tl.load(pair[1] + offsets))


def test_a_triton_kernel_takes_them_in_a_tuple_and_by_keyword():
    out = on_device(64, seed=2)
    add_both[(1,)]((on_device(64), on_device(64, seed=1)), size=64, out=out, scale=3.0)
    assert_close(out, data(64) + 3 * data(64, seed=1))


@pytest.mark.parametrize("device", ["cuda", U])
def test_a_triton_kernels_write_to_a_cpu_tensor_does_not_reach_its_move(device):
    out = data(64).pin_memory()
    u, ones = out.to(U), torch.ones(64, device=device)
    add_both[(1,)]((ones, ones), 1.0, out, 64)
    torch.cuda.synchronize()
    assert_close(u, data(64))
    assert out.tolist() == [2] * 64


def captured(step):
    torch.cuda.current_blas_handle()  # cuBLAS cannot make its handle during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


CHANGES = {
    "an op": lambda u, values: u.copy_(values.to(U)),
    "a copy from the host": lambda u, values: u.copy_(values),
    "the cpu engine": lambda u, values: flags(engine="cpu")(u.copy_)(values.to(U)),
    "numpy": lambda u, values: u.numpy().__setitem__(..., values.numpy()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_later_writes_reach_a_graph_and_its_results_are_a_copys(change):
    source, weights = data(4, 8), data(8, 8, seed=9)
    x, weight, count = source.to(U), weights.to(U), torch.zeros((), device=U)
    graph, y = captured(lambda: (x @ weight).relu() + count.add_(1))
    earlier = []
    for seed in range(1, 4):
        change(x, data(4, 8, seed=seed))
        weights.zero_()
        junk = [torch.full((4, 8), torch.nan, device=U) for _ in range(8)]
        graph.replay()
        earlier.append(y.cpu())
        y.numpy()
        assert all(tensor.isnan().all() for tensor in junk)
    expected = [(data(4, 8, seed=n) @ data(8, 8, seed=9)).relu() + n for n in range(1, 4)]
    torch.testing.assert_close(earlier, expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(source, data(4, 8))


def test_a_whole_training_step_is_captured():
    model, twin = twins()
    x = on_device(4, 8)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin)]
    graph, _ = captured(lambda: (model(x).square().sum().backward(), optimizers[0].step()))
    for _ in range(3):
        with audit() as report:
            graph.replay()
        optimizers[1].zero_grad(), twin(data(4, 8)).square().sum().backward(), optimizers[1].step()
    assert (report.waits, report.copies, report.uploaded_bytes) == (0, 0, 0)
    assert_close(model[0].weight.detach(), twin[0].weight.detach())


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda u: u.sum().item(), "A copy between the host and the device cannot be captured"),
        (lambda u: u.cpu(), "cannot be captured"),
        (lambda u: u + torch.ones(4, 4), "cannot be captured"),
        (lambda u: u.long() @ u.long(), "An op on the CPU cannot be captured"),
    ],
)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_cannot_replay_is_an_error_and_nothing_is_lost(step, words):
    u = on_device(4, 4)
    with pytest.raises(RuntimeError, match=words):
        captured(lambda: step(u))
    assert_close(u + 1, data(4, 4) + 1)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_shared_tensor_and_another_engine_are_refused():
    host = data(4)
    shared = share(host)
    with pytest.raises(RuntimeError, match=r"host shares the tensor .* clone\(\)"):
        captured(shared.neg)
    with flags(engine="cpu"), pytest.raises(RuntimeError, match="cannot be captured"):
        captured(shared.neg)


def test_another_threads_wait_leaves_a_capture_whole():
    u, other = on_device(4), on_device(4, seed=1)
    with ThreadPoolExecutor(1) as pool:
        graph, (y, read) = captured(lambda: (u * 2, pool.submit(other.cpu).result()))
    graph.replay()
    assert_close(y, data(4) * 2)
    assert torch.equal(read, data(4, seed=1))


def test_a_program_that_has_not_used_the_device_captures_in_its_own_mode():
    body = """
        stock, modes = torch.cuda.CUDAGraph.capture_begin, []
        torch.cuda.CUDAGraph.capture_begin = lambda *args, **options: (
            modes.append(options["capture_error_mode"]) or stock(*args, **options)
        )
        import torch_unimem
        x = torch.ones(2, device="cuda")
        for _ in range(2):
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                x.add_(1)
            torch.unimem.init()
        print(json.dumps(modes))
    """
    assert run_script(body, backend=False) == ["thread_local", "relaxed"]


def test_a_redirected_program_captures_on_its_own_stream():
    assert run_script("""
        torch_unimem.redirect()
        x, graph, stream = torch.ones(2).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            y, was_capturing = x * 2, torch.cuda.is_current_stream_capturing()
        x.fill_(4), graph.replay()
        layer = torch.cuda.make_graphed_callables(torch.nn.PReLU().cuda(), (-x,))
        layer(-2 * x).sum().backward()
        print(json.dumps([y.tolist(), was_capturing, layer.weight.grad.item()]))
    """) == [[8, 8], True, -16]


@pytest.mark.skipif(simulated_gpu.MACHINE != "discrete", reason="it needs a small GPU")
def test_a_streaming_model_is_compiled_without_a_graph_and_refused_a_capture():
    body = """
        import simulated_gpu, warnings
        warnings.simplefilter("ignore")
        torch._inductor.config.fallback_by_default = True
        twin = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))
        expected, model = twin(torch.ones(1, 1024)), twin.requires_grad_(False).to("unimem")
        x = torch.ones(1, 1024, device="unimem")
        compiled = torch.compile(model, mode="reduce-overhead")
        same = [torch.allclose(compiled(x).cpu(), expected, atol=1e-5) for _ in range(4)]
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                model(x)
        except RuntimeError as error:
            launches = simulated_gpu.counts()["graph launches"]
            print(json.dumps([same, launches, "streaming" in str(error)]))
    """
    assert run_script(body, {"SIMULATED_GPU_MEMORY_MIB": "60"}) == [[True] * 4, 0, True]
