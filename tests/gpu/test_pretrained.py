"""With no flag set, a pretrained model loads, moves, generates and is fine-tuned as on the CPU."""

import pytest
import torch
from gpu_helpers import ENCODER, NOT_CACHED, PRETRAINED, assert_close, can_load, has_own_memory
from helpers import U, needs_files_in_place

from torch_unimem import audit


def generate_and_fine_tune(device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(PRETRAINED)("The capital of France", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    with audit(forbid_copies=True):
        model.to(device)
    tokens = model.generate(**prompt.to(device), max_new_tokens=12, do_sample=False)
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-5), []
    for _ in range(2):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    return tokens.tolist(), torch.stack(losses).detach()


def test_the_tokens_and_the_losses_are_the_cpus(monkeypatch):
    if not can_load(PRETRAINED):
        pytest.skip(NOT_CACHED)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    with audit() as report:
        tokens, losses = generate_and_fine_tune(U)
    expected_tokens, expected_losses = generate_and_fine_tune("cpu")
    assert tokens == expected_tokens
    assert_close(losses, expected_losses)
    assert losses[1] < losses[0]
    assert report.fallbacks == {}
    assert report.copied_bytes < 2**16, report


@needs_files_in_place
def test_an_encoder_whose_weights_are_off_16_bytes_gives_the_cpus_embeddings(monkeypatch):
    if not can_load(ENCODER):
        pytest.skip(NOT_CACHED)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    from transformers import AutoModel, AutoTokenizer

    texts = ["A move copies nothing.", "So does this one, which is longer."]
    batch = AutoTokenizer.from_pretrained(ENCODER)(texts, padding=True, return_tensors="pt")
    model = AutoModel.from_pretrained(ENCODER).requires_grad_(False)
    expected, nbytes = model(**batch).last_hidden_state, sum(p.nbytes for p in model.parameters())
    assert all(weight.data_ptr() % 16 for weight in model.parameters())
    with audit() as report:
        found = [model.to(U)(**batch.to(U)).last_hidden_state for _ in range(2)]
    assert_close(found[1], expected)
    assert report.fallbacks == {}
    assert 0 <= report.copied_bytes - (0 if has_own_memory() else nbytes) < 2**16, report
