"""Prints what one warm step of each model asks of the GPU: `counted_steps.py DEVICE STEP...`."""

import contextlib
import gc
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(USE_HUB_KERNELS="0")
sys.path += [
    str(Path(__file__).parents[1] / "support"),
    str(Path(__file__).parents[2] / "torch_unimem/cli/bench"),
]

import torch
from gpu_helpers import ENCODER, PRETRAINED, asked_of_the_gpu, has_own_memory, shift_weights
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


def encoding(model, device):
    model.to(device).eval().requires_grad_(False)
    tokens = torch.ones(2, 16, dtype=torch.long).to(device)
    return lambda: model(tokens)


def pretrained_encoder(device, tiny):
    from transformers import AutoModel

    return encoding(AutoModel.from_pretrained(ENCODER), device)


def encoder_off_16_bytes(device, tiny):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        BertModel(BertConfig(vocab_size=500, **sizes)).save_pretrained(folder)
        shift_weights(Path(folder, "model.safetensors"), 8)
        return encoding(BertModel.from_pretrained(folder), device)


def new_batches(device, tiny):
    """Each step has inputs in new bytes and of another length, as a loader gives them."""
    table, lengths = torch.ones(2**12, 8, device=device), iter(range(400, 300, -1))

    def step():
        images, rows = torch.ones(next(lengths), 2**12), torch.ones(64, dtype=torch.long)
        return (images.to(device) @ table)[rows.to(device)].sum().item()

    return step


def cudnn_lstm(device, tiny):
    step = torch.backends.cudnn.flags(enabled=True)(STEPS["lstm_training"])(device, tiny)
    return torch.backends.cudnn.flags(enabled=True)(step)


MORE = hugging_face_decode, hugging_face_training, encoder_off_16_bytes, new_batches, cudnn_lstm
REAL = pretrained_decode, pretrained_fine_tuning, pretrained_encoder
ALL = STEPS | {step.__name__: step for step in (*MORE, *REAL)} | CUDA_STEPS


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
    # The driver does not see the host's copies, and a profile has no registrations.
    asked["copied bytes"] += report.copied_bytes
    asked["registrations"] = asked.get("registrations", 0) + report.registrations
    return asked | {"on the CPU": [op for op, _ in report.fallbacks]}


if __name__ == "__main__":
    device, *names = sys.argv[1:]
    is_native = device == "native"
    if is_native:
        os.environ.update(TORCH_UNIMEM_NATIVE_MOVES="1", TORCH_UNIMEM_PLACEMENT="host")
    if device != "cuda":
        import torch_unimem
    if is_native:
        device = "cuda"
        torch_unimem._C.set_smallest_native_move(2**12)  # The models are tiny.
    for name in names:
        gc.collect(), torch.get_device_module(device).empty_cache()
        with torch_unimem.audit() if is_native else contextlib.nullcontext() as moves:
            found = count(ALL[name](device, True), device)
        print(json.dumps({name: found | {"moved natively": moves and moves.retags}}), flush=True)
