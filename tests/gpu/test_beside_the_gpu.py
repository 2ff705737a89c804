"""Programs that use the stock GPU, in a process that has imported the backend."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from gpu_helpers import needs_cuda
from helpers import U, data, ordinary_results, run_script

from torch_unimem import _C
from torch_unimem.engines import self_check

pytestmark = needs_cuda


def test_ordinary_programs_give_the_same_results_with_the_import():
    expected, found = ordinary_results("cuda"), ordinary_results("cuda", "torch_unimem")
    others = ("transformers", "accelerate", "peft", "lightning", "diffusers", "torchvision")
    assert {name.partition("_")[0] for name in expected} == {"torch", *filter(find_spec, others)}
    assert found.keys() == expected.keys()
    for name, (device, values) in expected.items():
        assert found[name][0] == device, name
        # A convolution's backward adds in another order at each run.
        ours, theirs = (torch.tensor(v, dtype=torch.float64) for v in (found[name][1], values))
        noise = 1e-5 * theirs.abs().max().item()
        torch.testing.assert_close({name: ours}, {name: theirs}, rtol=0, atol=noise)


def gradients(*devices, stream=None):
    x, scale = data(3).to(devices[0]).requires_grad_(), torch.tensor(2.0, requires_grad=True)
    y = x
    with torch.cuda.stream(stream):
        for device in devices:
            y = y.to(device)
            y = y.sin() * y.sum() * scale
    torch.cuda.synchronize()
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    first.square().sum().backward()
    assert (x.grad.device.type, scale.grad.device.type) == (devices[0], "cpu")
    return torch.cat([x.grad.cpu(), scale.grad[None]])


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize(
    "devices", [["cuda"] * 3, ["cuda", U, "cuda"], [U, "cuda", U], ["cpu", "cuda", U]]
)
def test_backward_runs_through_both_devices_in_one_process(devices, own_stream):
    torch.ones(1, device=U)
    found = gradients(*devices, stream=torch.cuda.Stream() if own_stream else None)
    torch.testing.assert_close(found, gradients("cpu", "cpu", "cpu"), rtol=1e-3, atol=1e-3)


def backward_that_pauses(weight, through, has_begun, may_go_on, own_streams=False):
    streams = (torch.cuda.Stream(), torch.unimem.Stream()) if own_streams else (None, None)
    with torch.cuda.stream(streams[0]), torch.unimem.stream(streams[1]):
        y = (weight * 2).to(through)
        y.register_hook(lambda _: (has_begun.set(), may_go_on.wait(60), None)[-1])
        y.sum().backward()


@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("second", ["cuda", U])
@pytest.mark.parametrize(("home", "first"), [("cuda", U), (U, "cuda")])
def test_a_pass_outlasts_another_threads_mixed_pass_through_its_weight(
    home, first, second, own_streams
):
    weight = torch.ones(2, device=home, requires_grad=True)
    torch.cuda.synchronize()
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))
    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(backward_that_pauses, weight, first, first_began, second_began)
        first_began.wait(60)
        arguments = weight, second, second_began, first_ended, own_streams
        other = pool.submit(backward_that_pauses, *arguments)
        one.exception(), first_ended.set()
        one.result(), other.result()
    torch.cuda.synchronize()
    assert weight.grad.tolist() == [4, 4]


@pytest.mark.parametrize("home", ["cuda", U])
def test_threads_mix_passes_of_every_kind_through_one_weight(home):
    weight = torch.ones(2, device=home, requires_grad=True)

    def train(through):
        for _ in range(40):
            (weight * 2).to(through).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, ["cuda", U] * 2))
    assert weight.grad.tolist() == [320, 320]


def test_a_bare_process_group_is_the_stock_one_and_serves_the_device_later():
    body = """
        import torch.distributed as dist
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        config, gathered = dist.get_backend_config(), torch.zeros(2, device="unimem")
        dist.all_gather_into_tensor(gathered, torch.ones(2, device="unimem"))
        print(json.dumps([config, gathered.tolist()]))
    """
    assert run_script(body) == ["cuda:nccl", [1, 1]]


def test_the_self_check_notices_an_allocator_that_passes_us_by(monkeypatch):
    engine = _C.active_engine()
    assert self_check._allocates_through_us(engine)
    monkeypatch.setattr(_C, "launch", lambda *given: given[-1]())  # That would divert it.
    assert not self_check._allocates_through_us(engine)


def test_torchscript_runs_backward_through_both_devices():
    unit = torch.jit.CompilationUnit("def f(y):\n  y.sum().backward()\n")
    x = torch.ones(2, device=U, requires_grad=True)
    unit.f((x * 2).cuda() * 3)
    assert x.grad.tolist() == [6, 6]


def test_the_gpu_is_the_accelerator_until_unimem_is_used():
    body = """
        def ask():
            return [torch.accelerator.current_accelerator().type, torch.device(0).type]

        before = ask()
        torch.ones(1).to("unimem")
        torch.cuda.synchronize()
        print(json.dumps([before, ask()]))
    """
    assert run_script(body) == [["cuda"] * 2, [U] * 2]


def test_a_redirected_script_reaches_the_gpu_through_the_engine():
    body = """
        torch_unimem.redirect()
        with torch.unimem.audit() as report:
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
            with torch.autocast("cuda"):
                loss = model(torch.randn(2, 4, device="cuda")).sum()
            loss.backward()
            torch.optim.AdamW(model.parameters(), fused=True).step()
        names = torch.cuda.get_device_name(), torch.unimem.get_device_name()
        print(json.dumps([str(loss.device), report.launches > 5, report.cpu_ops, len({*names})]))
    """
    assert run_script(body) == ["unimem:0", True, 0, 1]
