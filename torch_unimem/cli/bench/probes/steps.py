"""The steps that the gpu suite runs. A tiny one has the same ops on small tensors."""

import os
import pkgutil
import runpy
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .networks import Gpt, resnet
from .transformers_and_unet import Llama, Unet, Vit

Call = Callable[[], torch.Tensor]


def _training(model: nn.Module, loss_of: Call, **options: Any) -> Call:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, **options)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _llama(device: str, layers: int, tiny: bool) -> Llama:
    model = Llama(layers, 192, 1000) if tiny else Llama(layers)
    return model.to(torch.bfloat16).to(device).eval()


def _gpt(tiny: bool) -> Gpt:
    return Gpt(6, 64, 1000) if tiny else Gpt()


def decode(device: str, tiny: bool, layers: int = 30) -> Call:
    """One token of a 135M Llama in bfloat16, after a prompt of 128."""
    model, prompt = _llama(device, layers, tiny), torch.randint(1000, (1, 128)).to(device)
    caches: list[list[torch.Tensor]] = [[] for _ in model.layers]
    with torch.no_grad():
        model(prompt, caches)
    return torch.no_grad()(lambda: model(prompt[:, :1], [list(cache) for cache in caches]))


def prefill(device: str, tiny: bool) -> Call:
    """2,048 tokens through four of its layers."""
    model = _llama(device, 4, tiny)
    prompt = torch.randint(1000, (1, 32 if tiny else 2048)).to(device)
    return torch.no_grad()(lambda: model(prompt, [[] for _ in model.layers]))


def mapped_checkpoint(device: str, tiny: bool) -> Call:
    """One token of distilgpt2, whose weights lie at odd addresses in a mapped file."""
    model = _gpt(tiny).eval()
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"odd")
        file.writelines(weight.detach().numpy().data for weight in model.parameters())
        file.flush()
        mapped: Any = torch.UntypedStorage.from_file(file.name, False, file.tell())
    start = 3
    for weight in model.parameters():
        part, start = mapped[start : start + weight.nbytes], start + weight.nbytes
        weight.data = torch.empty(0).set_(part).view_as(weight)
    del part
    model, token = model.to(device), torch.ones(1, 1, dtype=torch.long).to(device)
    return torch.no_grad()(lambda: model(token))


def gpt_training(device: str, tiny: bool) -> Call:
    """distilgpt2 on 4 x 128 tokens that the host holds, with dropout and AdamW."""
    model, text = _gpt(tiny).to(device), torch.randint(1000, (4, 9 if tiny else 129))
    model.tokens.register_forward_hook(lambda module, inputs, x: F.dropout(x, 0.1))

    def loss() -> torch.Tensor:
        tokens = text.to(device)
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return _training(model, loss)


def _images(tiny: bool) -> torch.Tensor:
    return torch.rand(2, 3, 64, 64) if tiny else torch.rand(8, 3, 224, 224)


def resnet_inference(device: str, tiny: bool) -> Call:
    """ResNet-50 on 8 images that the host holds."""
    model, images = resnet(width=4 if tiny else 64).to(device).eval(), _images(tiny)
    return torch.no_grad()(lambda: model(images.to(device)))


def resnet_training(device: str, tiny: bool) -> Call:
    """The same with AdamW."""
    model, images = resnet(width=4 if tiny else 64).to(device), _images(tiny)
    return _training(model, lambda: model(images.to(device)).square().mean())


def lstm_training(device: str, tiny: bool) -> Call:
    """Two layers of 512 over 32 steps."""
    width = 16 if tiny else 512
    model, x = nn.LSTM(width, width, 2).to(device), torch.rand(32, width // 8, width).to(device)
    return _training(model, lambda: model(x)[0].square().mean())


def vit_autocast(device: str, tiny: bool) -> Call:
    """ViT-S/16 on 8 images, under autocast, with fused AdamW and dropout."""
    model, images = (Vit(12, 64, 64) if tiny else Vit()).to(device), _images(tiny).to(device)
    labels = torch.randint(1000, (len(images),)).to(device)
    autocast = torch.autocast(device, torch.bfloat16)
    return _training(model, autocast(lambda: F.cross_entropy(model(images), labels)), fused=True)


def unet_training(device: str, tiny: bool) -> Call:
    """A diffusion UNet on 8 latents of 64 x 64, with noise drawn on the device."""
    model = Unet(16 if tiny else 128).to(device)
    clean = (torch.rand(2, 4, 8, 8) if tiny else torch.rand(8, 4, 64, 64)).to(device)

    def loss() -> torch.Tensor:
        noise, steps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=device)
        return F.mse_loss(model(clean + noise, steps), noise)

    return _training(model, loss)


def compiled_decode(device: str, tiny: bool) -> Call:
    """`decode` under torch.compile."""
    return torch.compile(decode(device, tiny, 2 if tiny else 30))


def graphed_decode(device: str, tiny: bool) -> Call:
    """The same with mode="reduce-overhead"."""
    return torch.compile(decode(device, tiny, 2 if tiny else 30), mode="reduce-overhead")


def captured_decode(device: str, tiny: bool) -> Call:
    """`decode`, replayed from a CUDA graph."""
    step, graph = decode(device, tiny, 2 if tiny else 30), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        logits = step()
    return lambda: (step, graph.replay(), logits)[-1]  # type: ignore[func-returns-value]


def compiled_gpt_training(device: str, tiny: bool) -> Call:
    """distilgpt2 under torch.compile and autocast, with fused AdamW."""
    model = (Gpt(2, 64, 1000) if tiny else Gpt()).to(device)
    tokens = torch.randint(1000, (4, 9 if tiny else 129)).to(device)

    @torch.compile
    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            logits = model(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    return _training(model, loss, fused=True)


def triton_kernel(device: str, tiny: bool) -> Call:
    """A hundred launches of a kernel of the user's."""
    from .triton_kernels import add

    x, total = (torch.ones(2**10 if tiny else 2**22).to(device) for _ in range(2))
    return lambda: [add(x, total) for _ in range(100)][-1]


def ddp_training(device: str, tiny: bool) -> Call:
    """distilgpt2 under DistributedDataParallel and NCCL, as the only rank."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    model = nn.parallel.DistributedDataParallel(_gpt(tiny).to(device), init_sync=False)
    tokens = torch.randint(1000, (4, 8 if tiny else 128)).to(device)
    return _training(model, lambda: model(tokens).square().mean())


def packaged_decode(device: str, tiny: bool) -> Call:
    """One token of distilgpt2, exported and packaged by AOTInductor."""
    model = (Gpt(2, 64, 1000) if tiny else Gpt()).to(device).eval()
    token = torch.ones(1, 1, dtype=torch.long).to(device)
    # By its path, since the stock device's process must not import the backend.
    private = runpy.run_path(str(Path(__file__).parents[3] / "_base/torch_internals.py"))["PLACES"]
    pack, load = (pkgutil.resolve_name(private[name]) for name in ("aoti_compile", "aoti_load"))
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        program = torch.export.export(model, (token,))
        package = load(pack(program, package_path=f"{folder}/model.pt2"))
    return lambda: package(token)


STEPS = {
    step.__name__: step
    for step in (
        decode,
        prefill,
        mapped_checkpoint,
        gpt_training,
        resnet_inference,
        resnet_training,
        lstm_training,
        vit_autocast,
        unet_training,
    )
}
# These are for CUDA, and need Triton.
CUDA_STEPS = {
    step.__name__: step
    for step in (
        compiled_decode,
        graphed_decode,
        captured_decode,
        compiled_gpt_training,
        triton_kernel,
        ddp_training,
    )
}
if "CUDA_HOME" in os.environ or shutil.which("nvcc"):  # AOTInductor needs the toolkit.
    CUDA_STEPS["packaged_decode"] = packaged_decode
