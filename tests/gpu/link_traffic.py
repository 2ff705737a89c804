"""Prints what each pass of a large model sends over the link: `link_traffic.py DEVICE WORK [SIZE]`.

It is for counting mode, which never touches the weights, so they need no memory.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

os.environ["USE_HUB_KERNELS"] = "0"
sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
from gpu_helpers import asked_of_the_gpu
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)

SIZES = {
    "59M": (512, 1536, 8, 8, 16, 4096),
    "8B": (4096, 14336, 32, 8, 32, 128256),
    "3B": (3072, 8192, 24, 8, 28, 128256),
    "13B": (5120, 13824, 40, 40, 40, 32000),
}
FIELDS = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers"


def placed(make, dtype, device):
    with torch.device("meta"):
        model = make()
    return model.to(dtype).to_empty(device="cpu").eval().requires_grad_(False).to(device)


def llama(device, size, **changes):
    config = dict(zip([*FIELDS.split(), "vocab_size"], SIZES[size], strict=True)) | changes
    config["max_position_embeddings"] = 8192
    return placed(lambda: LlamaForCausalLM(LlamaConfig(**config)), torch.bfloat16, device)


def tokens(device, count):
    return torch.ones(1, count, dtype=torch.long).to(device)


def decoding(model, device):
    cache = model(tokens(device, 16)).past_key_values
    return lambda: model(tokens(device, 1), past_key_values=cache).logits.argmax().item()


def decode(device, size):
    return [decoding(llama(device, size), device)] * 6


def prefill(device, size):
    model = llama(device, size)
    return [lambda: model(tokens(device, 4096), use_cache=False, logits_to_keep=1)] * 5


def chat(device, size):
    """Prompts of many lengths leave blocks of many sizes in torch's cache."""
    model = llama(device, size)
    prompts = (16, 1000, 40, 3000)
    return [lambda count=count: model(tokens(device, count)) for count in prompts]


def frozen_backward(device, size):
    model = llama(device, size)
    model.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows.requires_grad_())
    options = {"use_cache": False, "logits_to_keep": 1}
    return [lambda: model(tokens(device, 128), **options).logits.sum().backward()] * 5


def two_models(device, size):
    first, second = (llama(device, size, num_hidden_layers=20) for _ in range(2))
    passes = [lambda model=model: model(tokens(device, 1)) for model in (first, second)]
    return [passes[0]] * 2 + [passes[1]] * 5 + [passes[0]] * 5


def training(model, device, length, **options):
    model.train().gradient_checkpointing_enable()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, **options)

    def step():
        given = tokens(device, length)
        with torch.autocast(device, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            loss = model(given, labels=given, use_cache=False).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad()

    return [step] * 5


def full_fine_tune(device, size):
    return training(llama("cpu", size).float().requires_grad_().to(device), device, 128)


def lora(device, size):
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(llama("cpu", size), config).to(device)
    return training(model, device, 1024, fused=True)


def experts(device, size):
    """Sixteen layers of Qwen3-30B-A3B: 128 experts, of which a token takes 8."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = Qwen3MoeConfig(num_experts=128, num_experts_per_tok=8, **sizes)
    config._experts_implementation = size
    model = placed(lambda: Qwen3MoeForCausalLM(config), torch.bfloat16, device)
    return [lambda: model(tokens(device, 1), use_cache=False).logits.argmax().item()] * 20


def pictures(device, _):
    """A text encoder of 2.5 GiB, and a UNet and a VAE of SDXL's size."""
    from diffusers import AutoencoderKL, UNet2DConditionModel

    words = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20}
    denoising = {"cross_attention_dim": 1280, "use_linear_projection": True}
    denoising |= {"down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2]}
    denoising |= {"up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"]}
    denoising |= {"transformer_layers_per_block": (1, 2, 10), "attention_head_dim": (5, 10, 20)}
    decoding = {"down_block_types": ["DownEncoderBlock2D"] * 4, "layers_per_block": 2}
    decoding |= {"up_block_types": ["UpDecoderBlock2D"] * 4}
    text, unet, vae = (
        placed(make, torch.float16, device)
        for make in (
            lambda: CLIPTextModel(CLIPTextConfig(num_hidden_layers=64, **words)),
            lambda: UNet2DConditionModel(block_out_channels=(320, 640, 1280), **denoising),
            lambda: AutoencoderKL(block_out_channels=(128, 256, 512, 512), **decoding),
        )
    )

    def picture():
        prompt = text(tokens(device, 77))[0]
        latents = torch.zeros(1, 4, 64, 64, dtype=torch.float16, device=device)
        for _ in range(20):
            latents = latents - unet(latents, 1, prompt).sample
        vae.decode(latents).sample.sum().item()

    return [picture] * 4


def prefetch(device, _):
    """Ten pinned batches of 150 MiB, each moved on a side stream during the step before its own."""
    module, weight = torch.get_device_module(device), torch.ones(1024, 1024, device=device)
    side, batches = module.Stream(), []

    def steps():
        for _ in range(10):
            batch = torch.empty(150 * 256, 1024, pin_memory=True)
            module.current_stream().wait_stream(side)
            with module.stream(side):
                batches.append(batch.to(device, non_blocking=True))
            batches[-1].record_stream(module.current_stream())
            (batches.pop(0) if len(batches) > 1 else weight) @ weight

    return [steps] * 3


def measured(one_pass, audit):
    with asked_of_the_gpu() as asked, audit() as report:
        one_pass()
    del asked["by name"]
    return (
        asked
        | {"in place": report and report.in_place_bytes}
        | {"free": torch.cuda.mem_get_info()[0]}
    )


if __name__ == "__main__":
    device, work, size = (*sys.argv[1:], "8B")[:3]
    audit = contextlib.nullcontext
    if device == "unimem":
        from torch_unimem import audit
    print(json.dumps([measured(one_pass, audit) for one_pass in globals()[work](device, size)]))
