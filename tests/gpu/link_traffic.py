"""Prints what each pass of a large Llama sends over the link: `link_traffic.py DEVICE WORK [SIZE]`.

It is for counting mode, which never touches the weights, so they need no memory.
"""

import json
import os
import sys
from pathlib import Path

os.environ["USE_HUB_KERNELS"] = "0"
sys.path.append(str(Path(__file__).parents[1] / "support"))

import torch
from gpu_helpers import asked_of_the_gpu
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    "8B": (4096, 14336, 32, 8, 32, 128256),
    "3B": (3072, 8192, 24, 8, 28, 128256),
    "13B": (5120, 13824, 40, 40, 40, 32000),
}
FIELDS = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers"


def llama(device, size, **changes):
    config = dict(zip([*FIELDS.split(), "vocab_size"], SIZES[size], strict=True)) | changes
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(max_position_embeddings=8192, **config))
    return model.bfloat16().to_empty(device="cpu").eval().requires_grad_(False).to(device)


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


def measured(one_pass):
    with asked_of_the_gpu() as asked:
        one_pass()
    del asked["by name"]
    return asked | {"free": torch.cuda.mem_get_info()[0]}


if __name__ == "__main__":
    device, work, size = (*sys.argv[1:], "8B")[:3]
    if device == "unimem":
        import torch_unimem  # noqa: F401
    print(json.dumps([measured(one_pass) for one_pass in globals()[work](device, size)]))
