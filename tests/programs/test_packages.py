"""Programs that come as packages, with their defaults for a GPU."""

import csv
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPERS_NAMES = {
    r"^model\.": "",
    "layers": "blocks",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    "encoder_attn": "cross_attn",
    "self_attn": "attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def transcribe(run):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("openai/whisper-tiny", "model.safetensors"))
    for theirs, ours in WHISPERS_NAMES.items():
        weights = {re.sub(theirs, ours, name): value for name, value in weights.items()}
    sizes = {"n_mels": 80, "n_vocab": 51865, "n_audio_ctx": 1500, "n_text_ctx": 448}
    for side in ("audio", "text"):
        sizes |= {f"n_{side}_state": 384, f"n_{side}_head": 6, f"n_{side}_layer": 4}
    torch.save({"dims": sizes, "model_state_dict": weights}, run.folder / "tiny.pt")
    words = "The weather is very nice today."
    subprocess.run(["espeak-ng", "-s130", "-w", run.folder / "speech.wav", words], check=True)
    run("whisper", "speech.wav", "--model=./tiny.pt", "--language=en", "--output_format=txt")
    return (run.folder / "speech.txt").read_text()


def test_whisper_transcribes_in_float16(both):
    found, expected = both(transcribe)
    assert found == expected
    assert "today" in found


def train_yolo(run):
    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (run.folder / kind).mkdir()
    for number in range(8):
        x, y = random.integers(16, 48, 2)
        image = Image.fromarray(random.integers(0, 99, (64, 64, 3), np.uint8))
        ImageDraw.Draw(image).rectangle((x - 12, y - 12, x + 12, y + 12), "white")
        image.save(run.folder / f"images/{number}.png")
        (run.folder / f"labels/{number}.txt").write_text(f"0 {x / 64} {y / 64} 0.375 0.375")
    dataset = {"path": str(run.folder), "train": "images", "val": "images", "names": ["square"]}
    (run.folder / "squares.yaml").write_text(json.dumps(dataset))
    options = f"model=yolo11n.yaml data=squares.yaml epochs=1 imgsz=64 batch=8 project={run.folder}"
    options += " workers=0 plots=False"
    run("yolo", "train", *options.split(), YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(run.folder))
    (row,) = csv.DictReader((run.folder / "train/results.csv").read_text().splitlines())
    return [float(value) for name, value in row.items() if name.startswith("train/")]


def test_yolo_trains_in_mixed_precision(both):
    found, expected = both(train_yolo)
    assert found == pytest.approx(expected, rel=0.02)


def small_llama(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=49152, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


def fine_tune(run):
    small_llama(run.folder / "model")
    (run.folder / "text").mkdir()
    rows = (json.dumps({"text": f"{n} and {n} make {2 * n}."}) for n in range(16))
    (run.folder / "text/train.jsonl").write_text("\n".join(rows))
    options = "--model_name_or_path model --dataset_name text --output_dir tuned --max_steps 3"
    options += " --logging_steps 1 --learning_rate 0.01" + " --use_cpu --bf16 0" * run.on_cpu
    printed = run("trl", "sft", *options.split())
    return [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", printed)]


def test_trl_fine_tunes_in_bfloat16(both):
    found, expected = both(fine_tune)
    assert len(found) == 3
    assert found == pytest.approx(expected, rel=0.01)


def script(run, name, *arguments):
    printed = run(HERE / name, *arguments)
    return json.loads(re.search("^found (.+)", printed, re.M)[1])


def test_bitsandbytes_loads_a_model_in_4_bits(both, request):
    """On a GPU it launches its own binaries, which the simulated GPU can only count."""
    (on_gpu, text), (_, expected) = both(script, "load_in_4_bits.py", SMOL, gpu_mode="counting")
    assert on_gpu
    assert text == expected or "cpu engine" not in request.node.name


def test_bitsandbytes_launches_the_stock_devices_kernels(launcher):
    ours, stock = (
        script(launcher(where, "counting"), "quantized_layers.py")
        for where in ("simulated GPU", "stock GPU")
    )
    assert ours == stock
    assert "4bit" in str(ours[0])


@pytest.mark.parametrize(("stage", "offloads"), [(2, True), (3, False), (3, True)])
def test_deepspeeds_zero_trains(stage, offloads, both):
    (on_gpu, losses), (_, expected) = both(script, "train_with_zero.py", stage, offloads)
    assert on_gpu
    assert losses == pytest.approx(expected, rel=1e-3)


def test_a_lightning_run_resumes(both):
    (on_gpu, whole, resumed), (_, expected, _) = both(script, "resume_lightning.py")
    assert on_gpu
    assert resumed == whole
    assert whole == pytest.approx(expected, abs=0.02)
