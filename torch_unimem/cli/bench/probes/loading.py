"""What the load suite asks of a process: to make a checkpoint, or to load one and use it once."""

import os
import resource
import sys
import zipfile
from pathlib import Path
from typing import Any

import psutil
import torch

from .networks import Gpt

FORMATS = {"safetensors": "model.safetensors", "torch.load": "model.pt"}
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


def _generated(tiny: bool) -> Gpt:
    return Gpt(2, 256, 4096) if tiny else Gpt(12, 1024)


def make(folder: str, kind: str, tiny: bool) -> str:
    """Save a model with random weights, and return the file."""
    path = os.path.join(folder, FORMATS[kind])
    torch.manual_seed(0)
    if kind == "safetensors":
        from safetensors.torch import save_file

        save_file(_generated(tiny).state_dict(), path)
    else:
        torch.save(_generated(tiny).state_dict(), path)
    return path


def download(name: str) -> str:
    """Return the folder of a Hugging Face model, with what is needed to run it."""
    from huggingface_hub import snapshot_download

    return str(snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"]))


def weight_files(path: str) -> list[Path]:
    """Return a checkpoint's files. Of a folder that has several formats, those of the first."""
    if os.path.isfile(path):
        return [Path(path)]
    return next(filter(None, (sorted(Path(path).glob(f"*{end}")) for end in _WEIGHTS)), [])


def _read(path: str, device: str) -> Any:
    if not path.endswith(".safetensors"):
        return torch.load(path, map_location=device)
    from safetensors.torch import load_file

    return load_file(path, device)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _count_tensors(file: Path) -> int:
    """Read no more of the file than its index, where the format allows that."""
    if file.suffix != ".safetensors":
        found = torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file))
        return sum(tensor.numel() > 0 for tensor in _tensors_in(found))
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        names = opened.keys()
        return sum(0 not in opened.get_slice(name).get_shape() for name in names)


def fault_of(path: str) -> str | None:
    """Return why `first_token` could not load a user's checkpoint, if that shows at once."""
    files = weight_files(path)
    if os.path.isdir(path):
        if not Path(path, "config.json").is_file():
            return "it has no config.json"
        # A trainer leaves other pickles beside the weights.
        files = [file for file in files if file.stem.startswith(("model", "pytorch_model"))]
        if not files:
            return "it has no model*.safetensors or pytorch_model*.bin"
    for file in files:
        name = file.name if os.path.isdir(path) else "it"
        if file.is_file() and file.stat().st_size == 0:
            return f"{name} is empty"
        try:
            if _count_tensors(file) == 0:
                return f"{name} holds no tensor"
        except Exception as error:
            reader = "safetensors" if file.suffix == ".safetensors" else "torch.load"
            words = str(error).strip().partition("\n")[0].partition(". ")[0]
            return f"{reader} cannot read {name} ({type(error).__name__}: {words})"
    return None


def _peak() -> int:
    """Linux hands ru_maxrss down from the parent, and starts VmHWM afresh."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def first_token(path: str, device: str, tiny: bool | None, is_direct: bool) -> dict[str, Any]:
    """Load, move and use a checkpoint. `tiny` is None unless `make` saved it.

    A file of the user's comes with no model, so there each tensor is read once. With `is_direct`
    the weights are read straight to the device.
    """
    place = device if is_direct else "cpu"
    model: Any = None
    if os.path.isdir(path):
        import transformers

        config = transformers.AutoConfig.from_pretrained(path)
        model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    elif tiny is not None:
        with torch.device("meta"):
            model = _generated(tiny)
    prompt = torch.arange(8, device=device)[None]
    resident = psutil.Process().memory_info().rss
    with torch.no_grad():
        if os.path.isdir(path):
            model = model.from_pretrained(
                path, dtype="auto", **{"device_map": place} if is_direct else {}
            )
            model = model.to(device)
            result = model(prompt).logits[0, -1].argmax()
        elif model is not None:
            model.load_state_dict(_read(path, place), assign=True)
            result = model.to(device).generate(prompt, 1).argmax()
        else:
            moved = [
                tensor.to(device) for tensor in _tensors_in(_read(path, place)) if tensor.numel()
            ]
            result = torch.stack([tensor.max().float() for tensor in moved]).argmax()
    found = {"token": result.item(), "peak_host_bytes": _peak() - resident, "peak_device_bytes": 0}
    if device not in ("cpu", "unimem"):
        gpu = getattr(torch, device)
        on_gpu = gpu.driver_allocated_memory if device == "mps" else gpu.max_memory_reserved
        found["peak_device_bytes"] = on_gpu()
    return found
