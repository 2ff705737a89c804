"""What the offload suite asks of a process: to generate tokens, under a cap on GPU memory."""

import time
from typing import Any

import torch

from . import timing

PROMPT_LENGTH = 16


def _generated(tiny: bool) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (512, 24) if tiny else (2048, 24)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=4 * width, num_attention_heads=width // 64, **sizes)
    return LlamaForCausalLM(config).bfloat16()


def _load(name: str | None, tiny: bool) -> Any:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(name) if name else _generated(tiny)
    return model.eval().requires_grad_(False)


def _with_a_device_map(model: Any, cap: int) -> Any:
    import accelerate
    from transformers.modeling_layers import GradientCheckpointingLayer as Layer

    room = {0: cap * 9 // 10, "cpu": 2**50}  # It leaves nothing for activations by itself.
    layers = sorted({type(m).__name__ for m in model.modules() if isinstance(m, Layer)})
    return accelerate.dispatch_model(model, accelerate.infer_auto_device_map(model, room, layers))


def generate(path: str, gpu: str, name: str | None, tiny: bool, cap: int | None) -> dict[str, Any]:
    """Time each token after a few warm ones. `path` is "stock", "device map" or "unimem"."""
    model, module = _load(name, tiny), getattr(torch, gpu)
    found = {"model_bytes": sum(weight.nbytes for weight in model.parameters())}
    device = "unimem" if path == "unimem" else gpu
    if cap:
        total = module.mem_get_info()[1]
        module.set_per_process_memory_fraction(min(1.0, cap / total))
        if path == "unimem":  # As on a GPU of that size.
            ours = torch.get_device_module(device)
            ours.set_per_process_memory_fraction(min(1.0, 0.98 * cap / ours.mem_get_info()[1]))
    model = _with_a_device_map(model, cap or 2**50) if path == "device map" else model.to(device)
    given, cache, tokens, seconds = torch.arange(PROMPT_LENGTH)[None], None, [], []

    def step() -> None:
        nonlocal given, cache
        start = time.perf_counter()
        output = model(given.to(device), past_key_values=cache)
        tokens.append(output.logits[0, -1].argmax().item())
        seconds.append(time.perf_counter() - start)
        given, cache = torch.tensor([tokens[-1:]]), output.past_key_values

    for _ in range(4 + (3 if tiny else 15)):
        step()
    measured = {"seconds": timing.summarize(seconds[4:]), "tokens": list(tokens)}
    if path == "unimem":
        with torch.get_device_module(device).audit() as report:
            step()
        found |= {"uploaded_bytes": report.uploaded_bytes, "waits": report.waits}
    return found | measured | {"peak_device_bytes": module.max_memory_reserved()}


def pinned_rate(gpu: str) -> float:
    """Return the rate of a plain upload from pinned memory."""
    source = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=gpu)
    rounds = (timing.time_round(lambda: target.copy_(source, True), 4, gpu) for _ in range(3))
    return source.nbytes / min(rounds)
