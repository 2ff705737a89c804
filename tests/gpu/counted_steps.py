"""Prints what one warm step of each model asks of the GPU: `counted_steps.py DEVICE [compiled]`."""

import gc
import json
import os
import sys
from pathlib import Path

os.environ.update(USE_HUB_KERNELS="0")
sys.path += [
    str(Path(__file__).parents[1] / "support"),
    str(Path(__file__).parents[2] / "torch_unimem/cli/bench"),
]

import torch
from gpu_helpers import PRETRAINED, asked_of_the_gpu, can_load, has_own_memory
from probes.steps import CUDA_STEPS, STEPS


def hugging_face_decode(device, tiny):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_attention_heads": 3}
    config = LlamaConfig(vocab_size=500, num_hidden_layers=30, num_key_value_heads=1, **sizes)
    model = LlamaForCausalLM(config).to(torch.bfloat16).to(device).eval().requires_grad_(False)
    tokens = torch.ones(1, 16, dtype=torch.long).to(device)
    cache = model(tokens).past_key_values
    return lambda: model(tokens[:, :1], past_key_values=cache).logits.argmax().item()


def hugging_face_training(device, tiny):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, n_embd=64, n_head=2, vocab_size=500)).to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.GradScaler(device)

    def step():
        tokens = torch.ones(4, 16, dtype=torch.long).to(device)
        with torch.autocast(device):
            loss = model(tokens, labels=tokens).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), scaler.update(), optimizer.zero_grad()

    return step


def pretrained(device):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(PRETRAINED).to(device)


def pretrained_decode(device, tiny):
    model = pretrained(device).requires_grad_(False)
    tokens = torch.ones(1, 16, dtype=torch.long).to(device)
    cache = model(tokens).past_key_values
    return lambda: model(tokens[:, :1], past_key_values=cache).logits.argmax().item()


def pretrained_fine_tuning(device, tiny):
    model = pretrained(device).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        tokens = torch.ones(2, 16, dtype=torch.long).to(device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step(), optimizer.zero_grad()

    return step


def cudnn_lstm(device, tiny):
    torch.backends.cudnn.enabled = True  # So it has to be last.
    return STEPS["lstm_training"](device, tiny)


REAL = (pretrained_decode, pretrained_fine_tuning) if can_load(PRETRAINED) else ()
MORE = hugging_face_decode, hugging_face_training, *REAL, cudnn_lstm
ALL = STEPS | {step.__name__: step for step in MORE}


def count(step, device):
    step(), step(), step()
    gc.collect(), torch.cuda.reset_peak_memory_stats()
    with asked_of_the_gpu() as asked:
        step()
    asked["gpu memory"] = torch.cuda.max_memory_allocated()
    if device != "unimem":
        return asked
    if not has_own_memory():
        asked["gpu memory"] = None
    with torch.unimem.audit() as report:
        step()
    # The driver does not see the host's copies.
    asked["copied bytes"] += report.copied_bytes
    return asked | {"on the CPU": [op for op, _ in report.fallbacks]}


if __name__ == "__main__":
    device = sys.argv[1]
    if device == "unimem":
        import torch_unimem  # noqa: F401
    steps = CUDA_STEPS if sys.argv[2:] else ALL
    print(json.dumps({name: count(build(device, True), device) for name, build in steps.items()}))
