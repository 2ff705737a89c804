"""Checkpoints reach the stock GPU with no copy, or with one that replaces the file's pages."""

import pytest
import safetensors.torch
import simulated_gpu
import torch
from gpu_helpers import fall_behind, native_gpu, shift_weights, uses_files_in_place
from helpers import assert_same, data, needs_files_in_place, run_script

from torch_unimem import audit, flags

GPU = native_gpu()
pytestmark = needs_files_in_place


def weights(seed=0):
    return {name: data(512, 1024, seed=seed + n) for n, name in enumerate("ab")}


def save(path, seed=0, lead=0):
    if path.suffix == ".pt":
        return torch.save(weights(seed), path)
    path.write_bytes(safetensors.torch.save(weights(seed)))
    return shift_weights(path, lead)


def moved(loaded):
    return {name: weight.to(GPU) for name, weight in loaded.items()}


LOADS = {
    "read.pt": lambda path: torch.load(path, map_location=GPU),
    "mapped.pt": lambda path: torch.load(path, map_location=GPU, mmap=True),
    "mapped and moved.pt": lambda path: moved(torch.load(path, mmap=True)),
    "direct.safetensors": lambda path: safetensors.torch.load_file(path, device=GPU),
    "moved.safetensors": lambda path: moved(safetensors.torch.load_file(path)),
}


@pytest.mark.parametrize("name", LOADS)
def test_a_load_copies_nothing_and_outlives_a_rewrite(name, tmp_path):
    save(path := tmp_path / name)
    with audit() as report:
        loaded = LOADS[name](path)
    if name == "read.pt" or (uses_files_in_place() and (GPU, name) != ("mps", "mapped.pt")):
        assert (report.retags, report.copies) == (2, 0)
    elif GPU != "mps":
        assert {r.reason for r in report.records} == {
            "this driver cannot use a mapped file in place"
        }
    loaded["a"].add_(1), fall_behind()
    doubled = loaded["b"] * 2
    assert_same(LOADS[name](path)["a"], weights()["a"], GPU)
    save(path, seed=7)
    assert_same(doubled, weights()["b"] * 2, GPU)
    assert_same(loaded["a"], weights()["a"] + 1, GPU)
    assert_same(loaded["b"], weights()["b"], GPU)


def test_weights_off_16_bytes_are_copied_with_that_reason(tmp_path):
    save(path := tmp_path / "file.safetensors", lead=8)
    with audit() as report:
        loaded = moved(safetensors.torch.load_file(path))
    assert [("16-byte" in r.reason, r.copies) for r in report.records] == [(True, 2)]
    assert_same(loaded["b"], weights()["b"], GPU)


def test_from_pretrained_reserves_no_second_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=1024, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    shift_weights(tmp_path / "model.safetensors", 0)
    size, gpu = (tmp_path / "model.safetensors").stat().st_size, torch.get_device_module(GPU)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=GPU)

    most = getattr(gpu, "max_memory_allocated", torch.mps.current_allocated_memory)
    tokens = torch.arange(8, device=GPU)[None]
    getattr(gpu, "reset_peak_memory_stats", int)()  # MPS has no peak, and gets no warm-up.
    before = most()
    with audit() as report:
        model = load()
        peak = most() - before
        logits = model(tokens).logits
    if uses_files_in_place():
        assert report.retagged_bytes > 0.99 * size
        assert max(peak, report.copied_bytes) < 0.01 * size
    assert peak < 1.05 * size
    with flags(native_moves=False):
        assert torch.equal(logits, load()(tokens).logits)


@pytest.mark.skipif(not simulated_gpu.MODE, reason="a real GPU's memory is not in the resident set")
@pytest.mark.parametrize("lead", [0, 8])
def test_a_load_peaks_at_the_files_size_though_its_largest_weight_comes_last(lead, tmp_path):
    sizes = {"a": 2**24, "a's bias": 100, "b": 2**24, "z": 2**25}
    path = tmp_path / "file.safetensors"
    safetensors.torch.save_file({name: torch.ones(size) for name, size in sizes.items()}, path)
    shift_weights(path, lead)
    body = f"""
        import pathlib, safetensors.torch
        def peak():
            return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        torch.ones(2**18).cuda().sum().item()
        before, loaded = peak(), safetensors.torch.load_file("{path}", device="cuda")
        firsts = [weight[:1].item() for weight in loaded.values()]
        print(json.dumps([firsts, (peak() - before) << 10]))
    """
    variables = {"TORCH_UNIMEM_NATIVE_MOVES": "1", "TORCH_UNIMEM_PLACEMENT": "host"}
    firsts, peak = run_script(body, variables)
    assert firsts == [1] * 4
    assert peak < 1.05 * path.stat().st_size
