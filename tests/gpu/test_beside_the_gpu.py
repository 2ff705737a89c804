"""Programs that use the stock GPU, in a process that has imported the backend."""

from importlib.util import find_spec

import pytest
import torch
from gpu_helpers import needs_cuda
from helpers import U, data, ordinary_results, run_script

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
