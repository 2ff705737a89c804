"""Whole models give the CPU's values."""

import copy

import pytest
import torch
from gpu_helpers import NOT_CACHED, assert_close, can_load, shift_weights
from helpers import ROOT, U, needs_files_in_place, run

from torch_unimem import audit
from torch_unimem.cli.bench.probes.steps import STEPS


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.usefixtures("cpu_stream")
def test_two_steps(name):
    results = []
    for device in (U, "cpu"):
        torch.manual_seed(0)
        step = STEPS[name](device, tiny=True)
        results.append(torch.stack([step(), step()]).float())
    narrow = name in ("decode", "prefill", "vit_autocast")
    scale = results[1].abs().max().item()
    assert_close(results[0] / scale, results[1] / scale, 5e-2 if narrow else 2e-3)


@needs_files_in_place
@pytest.mark.usefixtures("on_the_host")
def test_a_hugging_face_checkpoint_moves_once_and_gives_the_cpus_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=500, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    shift_weights(tmp_path / "model.safetensors", 13)  # As safetensors once wrote its files.
    model = GPT2LMHeadModel.from_pretrained(tmp_path)
    twin, prompt = copy.deepcopy(model), torch.tensor([[5, 6, 7]])
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    with audit() as report:
        tokens = model.to(U).generate(prompt.to(U, copy=True), **options)
    assert tokens.tolist() == twin.generate(prompt, **options).tolist()
    moved = sum(record.copied_bytes for record in report.records if "re-homed" in record.reason)
    assert moved == sum(weight.nbytes for weight in twin.parameters())
    assert report.fallbacks == {}


def test_the_example_generates_the_cpus_tokens():
    if not can_load("distilbert/distilgpt2"):
        pytest.skip(NOT_CACHED)
    done = run(ROOT / "examples" / "distilgpt2.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tokens equal the CPU's: True" in done.stdout
    assert "ops on the GPU engine" in done.stdout
