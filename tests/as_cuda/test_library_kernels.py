"""Other libraries' ops take the kernels that they take on the stock device."""

import functools

import pytest
import torch
from helpers import assert_same, data
from torch.library import _scoped_library


def adding(step):
    return lambda x: x + step


@pytest.mark.parametrize("default", ["CompositeExplicitAutograd", "CompositeImplicitAutograd"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cuda_kernel_comes_before_the_default(default, order, mode):
    with _scoped_library("kernels_of", "DEF") as library, mode():
        library.define("which(Tensor x) -> Tensor")
        for key, step in [(default, 1), ("CPU", 2), ("CUDA", 3)][::order]:
            library.impl("which", adding(step), key)
        assert torch.ops.kernels_of.which(torch.zeros(1).cuda()).item() == 3
    assert not torch._C._dispatch_has_kernel("kernels_of::which")


def test_without_one_the_default_runs_and_has_its_gradient():
    with _scoped_library("kernels_of", "DEF") as library:
        library.define("which(Tensor x) -> Tensor")
        library.impl("which", lambda x: x * 2, "CompositeImplicitAutograd")
        library.impl("which", lambda x: x * 3, "CPU")
        x = torch.ones(1, device="cuda", requires_grad=True)
        torch.ops.kernels_of.which(x).backward()
    assert x.grad.item() == 2


def test_a_kernel_in_python_finds_the_stock_device_by_its_name():
    @torch.library.custom_op("kernels_of::late", mutates_args=())
    def late(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    x = data(4).cuda().requires_grad_()
    assert_same(late(x).detach(), data(4))

    @late.register_kernel("cuda")
    def on_cuda(x):
        with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.current_stream(x.device)):
            return x + torch.ones(4, device="cuda") + torch.ones(4).cuda()

    late.register_autograd(lambda _, gradient: gradient * 5)
    result = late(x)
    result.sum().backward()
    assert_same(result.detach(), data(4) + 1 + 1)
    assert_same(x.grad, torch.full((4,), 5.0))


def test_a_users_kernel_for_unimem_comes_before_both():
    with _scoped_library("kernels_of", "DEF") as library:
        library.define("which(Tensor x) -> Tensor")
        for step, key in enumerate(["CompositeExplicitAutograd", "CUDA", "PrivateUse1"]):
            library.impl("which", adding(step), key)
        assert torch.ops.kernels_of.which(torch.zeros(1).cuda()).item() == 2


def test_an_ops_rule_for_cudas_autocast_holds():
    with _scoped_library("kernels_of", "DEF") as library:
        library.define("cast(int first, Tensor x) -> Tensor")
        library.impl("cast", lambda _, x: x + 0, "CUDA")
        torch.library.register_autocast("kernels_of::cast", "cuda", torch.float16, lib=library)
        x = data(4).cuda()
        with torch.autocast("cuda"):
            assert_same(torch.ops.kernels_of.cast(1, x), data(4).half())
        assert torch.ops.kernels_of.cast(1, x).dtype == torch.float32


def test_an_ops_kernel_for_cudas_autograd_gives_the_gradient():
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: torch.ops.kernels_of.tripled(x))
        backward = staticmethod(lambda _, gradient: gradient * 3)

    def on_cuda(x):
        with torch._C._AutoDispatchBelowAutograd():
            return x * 3

    with _scoped_library("kernels_of", "DEF") as library:
        library.define("tripled(Tensor x) -> Tensor")
        library.impl("tripled", on_cuda, "CUDA")
        library.impl("tripled", Tripled.apply, "AutogradCUDA")
        x = torch.ones(1, device="cuda", requires_grad=True)
        torch.ops.kernels_of.tripled(x).backward()
    assert x.grad.item() == 3


def test_kernels_that_come_before_their_op_and_those_of_a_view_are_kept():
    with _scoped_library("kernels_of", "DEF") as library:
        library.impl("part", lambda x: x[:1], "CompositeExplicitAutograd")
        library.impl("part", lambda x: x[1:], "CUDA")
        library.define("part(Tensor(a) x) -> Tensor(a)")
        assert torch.ops.kernels_of.part(torch.arange(2).cuda()).item() == 1


def test_an_op_without_tensors_takes_the_kernel_of_its_device_argument():
    @torch.library.custom_op("kernels_of::made", mutates_args=(), device_types="cuda")
    def made(size: int, device: torch.device) -> torch.Tensor:
        return torch.ones(size, device=device)

    if torch.__version__ >= "2.13":  # torch 2.11 itself refuses a second kernel for such an op.
        made.register_kernel("cpu")(lambda size, device: torch.zeros(size, device=device))
        assert made(2, torch.device("cpu")).tolist() == [0, 0]
    assert_same(made(2, torch.device("cuda")), torch.ones(2))


def test_a_kernel_meets_global_tensors_and_autocast_and_its_cache_serves_the_program():
    scale, table = data(2, 2).cuda(), functools.cache(lambda: torch.eye(2, device="cuda"))
    with _scoped_library("kernels_of", "DEF") as library:
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: (x @ table()).to(x.dtype) * scale, "CUDA")
        x = torch.full((2, 2), 1.001, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert_same(torch.ops.kernels_of.scaled(x), data(2, 2))
    assert_same(scale * table(), data(2, 2) * torch.eye(2))


def test_compiled_code_follows_an_outer_autocast_and_may_hold_its_weights():
    layer, x = torch.nn.Linear(8, 8).cuda(), torch.ones(8, 8, device="cuda")
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(torch.fx.symbolic_trace(layer))(x), layer(x))
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.compile(lambda x: x @ x)(x).dtype == torch.bfloat16


def test_attentions_questions_get_the_stock_answers():
    cuda, heads = torch.backends.cuda, torch.ones(1, 1, 64, 128, device="cuda")
    answers = [
        ask(cuda.SDPAParams(x, x, x, None, 0.0, False, False))
        for x in (heads.half(), heads)
        for ask in (cuda.can_use_flash_attention, cuda.can_use_efficient_attention)
    ]
    assert answers == [True, True, False, True]


def test_libraries_questions_about_the_gpu_and_its_memory_are_answered():
    from accelerate.utils import get_max_memory

    assert torch.cuda.get_device_capability(torch.cuda.device(0)) >= (7, 0)  # As bitsandbytes asks.
    assert list(get_max_memory()) == [0]


def test_transformers_finds_cuda_and_compiles_its_generate():
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).cuda()
    cache = transformers.StaticCache(config, max_cache_len=16)
    given = {"past_key_values": cache, "cache": cache}
    assert transformers.utils.is_torch_cuda_available()
    assert model._valid_auto_compile_criteria(given, model.generation_config)
