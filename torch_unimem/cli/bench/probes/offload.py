"""What the offload suite asks of a process: to generate or to train, under a cap on GPU memory."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from . import timing

PROMPT_LENGTH, TRAINING_LENGTH, WARM_STEPS = 16, 128, 4
_AUDITED = ("uploaded_bytes", "downloaded_bytes", "in_place_bytes", "waits")


def _generated(width: int, layers: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=4 * width, num_attention_heads=width // 64, **sizes)
    return LlamaForCausalLM(config)


def _load(name: str | None, tiny: bool) -> Any:
    from transformers import AutoModelForCausalLM

    if name:
        model: Any = AutoModelForCausalLM.from_pretrained(name)
    else:
        model = _generated(512 if tiny else 2048, 24).bfloat16()
    return model.eval().requires_grad_(False)


def _with_a_device_map(model: Any, cap: int) -> Any:
    import accelerate
    from transformers.modeling_layers import GradientCheckpointingLayer as Layer

    # By itself it leaves nothing for activations, cuBLAS and the allocator's segments of 20 MiB.
    room = {0: cap - max(cap // 10, 64 << 20), "cpu": 2**50}
    layers = sorted({type(m).__name__ for m in model.modules() if isinstance(m, Layer)})
    return accelerate.dispatch_model(model, accelerate.infer_auto_device_map(model, room, layers))


def _capped(path: str, gpu: str, cap: int | None) -> str:
    """Set the cap, and return the path's device."""
    if cap:
        module = getattr(torch, gpu)
        module.set_per_process_memory_fraction(min(1.0, cap / module.mem_get_info()[1]))
    if cap and path == "unimem":  # As on a GPU of that size.
        ours = torch.get_device_module(path)
        ours.set_per_process_memory_fraction(min(1.0, 0.98 * cap / ours.mem_get_info()[1]))
    return "unimem" if path == "unimem" else gpu


def _measured(step: Callable[[], None], path: str, gpu: str, rounds: int) -> dict[str, Any]:
    """Time each step after a few warm ones. A step ends with a wait."""
    seconds = [timing.time_round(step, 1, "cpu") for _ in range(WARM_STEPS + rounds)]
    found = {"seconds": timing.summarize(seconds[WARM_STEPS:])}
    if path == "unimem":
        with torch.get_device_module(path).audit() as report:
            step()
        found |= {name: getattr(report, name) for name in _AUDITED}
    return found | {"peak_device_bytes": getattr(torch, gpu).max_memory_reserved()}


def generate(path: str, gpu: str, name: str | None, tiny: bool, cap: int | None) -> dict[str, Any]:
    """Time a token. `path` is "stock", "device map" or "unimem"."""
    model, device, rounds = _load(name, tiny), _capped(path, gpu, cap), 3 if tiny else 15
    found = {"model_bytes": sum(weight.nbytes for weight in model.parameters())}
    model = _with_a_device_map(model, cap or 2**50) if path == "device map" else model.to(device)
    given, cache, tokens = torch.arange(PROMPT_LENGTH)[None], None, []

    def step() -> None:
        nonlocal given, cache
        output = model(given.to(device), past_key_values=cache)
        tokens.append(output.logits[0, -1].argmax().item())
        given, cache = torch.tensor([tokens[-1:]]), output.past_key_values

    return found | _measured(step, path, gpu, rounds) | {"tokens": tokens[: WARM_STEPS + rounds]}


def train(path: str, gpu: str, tiny: bool, cap: int | None) -> dict[str, Any]:
    """Time a step of a full fine-tune with AdamW. `path` is "stock", "torchao" or "unimem"."""
    model = _generated(*((512, 8) if tiny else (1024, 16)))
    device, rounds, losses = _capped(path, gpu, cap), 2 if tiny else 8, []
    model.to(device).gradient_checkpointing_enable()
    if path == "torchao":
        offloading = importlib.import_module("torchao.optim").CPUOffloadOptimizer
        optimizer = offloading(model.parameters(), offload_gradients=True, lr=1e-4, fused=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    given = torch.arange(TRAINING_LENGTH)[None].to(device)

    def step() -> None:
        loss = model(given, labels=given, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    found = {"state_bytes": 4 * sum(weight.nbytes for weight in model.parameters())}
    return found | _measured(step, path, gpu, rounds) | {"losses": losses[: WARM_STEPS + rounds]}


def pinned_rate(gpu: str) -> float:
    """Return the rate of a plain upload from pinned memory."""
    source = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=gpu)
    rounds = (timing.time_round(lambda: target.copy_(source, True), 4, gpu) for _ in range(3))
    return source.nbytes / min(rounds)
