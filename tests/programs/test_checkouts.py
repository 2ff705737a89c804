"""Programs that come as repositories. CHECKOUTS names a folder with a clone of each."""

import json
import os
import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image


def checkout(name):
    if not (folder := Path(os.environ.get("CHECKOUTS", ""), name)).is_dir():
        pytest.skip(f"CHECKOUTS has no clone of {name}")
    return folder


def train_timm(run, source):
    random = np.random.default_rng(0)
    for number in range(16):
        (folder := run.folder / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 128 << number % 2, (40, 40, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    options = (
        "--data-dir images --model resnet10t --num-classes 2 --img-size 32 -b 8 -j 1 --epochs 1"
    )
    options += " --log-interval 1 --opt adamw --opt-kwargs fused=True --channels-last --model-ema"
    printed = run(source / "train.py", *options.split(), "--device=cpu" if run.on_cpu else "--amp")
    assert ("Training in mixed precision" in printed) != run.on_cpu
    losses = [float(loss) for loss in re.findall(r"Train: .*? Loss: ([\d.]+)", printed)]
    (saved,) = run.folder.glob("output/train/*/last.pth.tar")
    return losses, "amp_scaler" in torch.load(saved, "cpu", weights_only=False)


def test_timm_trains_in_float16_with_loss_scaling(both):
    (found, scales), (expected, _) = both(train_timm, checkout("pytorch-image-models"))
    assert scales
    assert len(found) == 2
    assert found == pytest.approx(expected, rel=0.02)


def train_nanogpt(run, source):
    (data := run.folder / "data/counting").mkdir(parents=True)
    for part in ("train", "val"):
        (np.arange(4096) % 61).astype(np.uint16).tofile(data / f"{part}.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))
    (run.folder / "configurator.py").symlink_to(source / "configurator.py")
    options = "dataset=counting n_layer=2 n_head=2 n_embd=32 block_size=16 batch_size=4 max_iters=4"
    options += " gradient_accumulation_steps=2 eval_iters=1 decay_lr=False learning_rate=0.01"
    options += " device=cpu compile=False" if run.on_cpu else " dtype=float16"
    options += " compile=False" * run.is_simulated  # Its Triton kernels compute nothing.
    printed = run(source / "train.py", *(f"--{option}" for option in options.split()))
    assert f"using fused AdamW: {not run.on_cpu}" in printed
    return [float(loss) for loss in re.findall(r"iter \d+: loss ([\d.]+)", printed)]


def test_nanogpt_trains_in_float16(both):
    found, expected = both(train_nanogpt, checkout("nanoGPT"))
    assert len(found) == 5
    assert found == pytest.approx(expected, rel=0.01)


def generate_with_gpt_fast(run, source, mode):
    """The model counts up, by a margin that outlasts quantization."""
    import sentencepiece

    (folder := run.folder / "stories15M").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"w{number}" for number in range(40_000)),
        model_prefix=folder / "tokenizer",
        model_type="word",
        vocab_size=32_000,
        minloglevel=2,
    )
    torch.manual_seed(0)
    model = runpy.run_path(source / "model.py")["Transformer"].from_name(folder.name)
    model.output.weight.data = model.tok_embeddings.weight.data.roll(1, 0)
    torch.save(model.state_dict(), checkpoint := folder / "model.pth")
    if mode == "int8" or not run.on_cpu:  # The CPU lacks these int4 ops.
        options = [f"--checkpoint_path={checkpoint}", f"--mode={mode}"]
        run(source / "quantize.py", *options, uses_the_device=mode == "int4")
        (checkpoint,) = folder.glob(f"*{mode}*")
    options = "--prompt=w12345 --top_k=1 --num_samples=1 --max_new_tokens=3"
    printed = run(source / "generate.py", f"--checkpoint_path={checkpoint}", *options.split())
    return re.search(r"^w12345 .+", printed, re.M)[0]


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_gpt_fast_quantizes_and_generates(both, mode, request):
    if mode == "int4" and "native" in request.node.name:
        pytest.skip("it packs its weights in a way that the stock device refuses since torch 2.5")
    found, expected = both(generate_with_gpt_fast, checkout("gpt-fast"), mode)
    assert found == expected == "w12345 w12346 w12347 w12348"


def sample_with_comfyui(run, source):
    script = Path(__file__).with_name("comfyui_workflow.py")
    return json.loads(
        re.search("^found (.+)", run(script, source, *["--cpu"] * run.on_cpu), re.M)[1]
    )


def test_comfyui_samples_in_float16(both):
    (kind, dtype, found), (_, _, expected) = both(sample_with_comfyui, checkout("ComfyUI"))
    assert (kind, dtype) == ("GPU", "torch.float16")
    assert found == pytest.approx(expected, abs=0.03)
