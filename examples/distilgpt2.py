"""Moves the pretrained distilgpt2 to unimem, then generates and trains beside a CPU twin.

Run it with `python examples/distilgpt2.py`, after `pip install transformers`.
"""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_unimem

MODEL = "distilbert/distilgpt2"
PROMPT = "When the CPU and the GPU share their memory,"
TEXT = "A tensor is a view of some bytes. Moving it changes its label and leaves the bytes alone."
# Weights leave their file, once, when a GPU cannot read them there or when they are trained.
EXPECTED = ("re-homed", "first write")


def generate(model: Any, prompt: torch.Tensor) -> list[int]:
    """Return the prompt's tokens and 24 more, chosen greedily."""
    prompt = prompt.to(model.device)
    tokens = model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=24,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
    )
    return tokens[0].tolist()


def train(model: Any, text: torch.Tensor) -> list[float]:
    """Take three AdamW steps, with dropout, and return the losses."""
    torch.manual_seed(0)
    text = text.to(model.device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(text, labels=text).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    """Compare the two models and print the audit."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt, text = (tokenizer(words, return_tensors="pt").input_ids for words in (PROMPT, TEXT))
    model = AutoModelForCausalLM.from_pretrained(MODEL)

    twin = copy.deepcopy(model)  # The reference has bytes of its own.
    cpu_tokens, cpu_losses = generate(twin, prompt), train(twin, text)
    del twin

    # With the CPU's random stream, dropout drops the same elements as in the twin.
    with torch_unimem.flags(random="cpu"), torch_unimem.audit() as report:
        model.to("unimem")
        tokens, losses = generate(model, prompt), train(model, text)

    on_gpu = report.launches > 0  # It adds in another order.
    pairs = zip(losses, cpu_losses, strict=True)
    same_losses = all(math.isclose(*pair, rel_tol=1e-3 * on_gpu) for pair in pairs)
    copies = [record for record in report.records if not record.reason.startswith(EXPECTED)]

    print(f"device: {model.device} ({torch.get_device_module('unimem').get_device_name()})")
    print(f"text:   {tokenizer.decode(tokens)!r}")
    print(f"tokens equal the CPU's: {tokens == cpu_tokens}")
    print(f"losses: {', '.join(f'{loss:.6f}' for loss in losses)}")
    print(f"losses equal the CPU's{' to 0.1%' * on_gpu}: {same_losses}")
    print(report)
    if tokens != cpu_tokens or not same_losses or copies:
        raise SystemExit("The device differed from the CPU, or it copied.")


if __name__ == "__main__":
    main()
