"""The size of the pages that a tensor really has, as the kernel tells it."""

import mmap
import re
from collections import Counter
from pathlib import Path

import torch

from torch_unimem import _C

_SMAPS = Path("/proc/self/smaps")
_TRANSPARENT_SIZE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) .*\n((?:[A-Z].*\n)+)", re.M)
_TRANSPARENT_FIELDS = ("AnonHugePages", "ShmemPmdMapped", "FilePmdMapped")


def page_size(tensor: torch.Tensor) -> int:
    """Return the size of the pages that hold most of a CPU or unimem tensor.

    Linux gives its figures for whole mappings, so neighbours in the tensor's segment count too.
    Memory that was never touched has base pages, and on macOS all memory has.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.device.type not in ("cpu", "unimem"):
        found = tensor.device if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise TypeError(f"page_size takes a CPU or unimem tensor, not {found}.")
    if tensor.layout == torch.strided and _C.is_on_gpu(tensor.untyped_storage()):
        raise ValueError("This tensor is in the GPU's own memory, and has no pages on the host.")
    extents = [
        (
            part.address,
            part.address
            + part.itemsize
            + sum((n - 1) * step for n, step in zip(part.sizes, part.strides, strict=True)),
        )
        for part in _C.byte_layouts(tensor)
    ]
    held: Counter[int] = Counter({mmap.PAGESIZE: 0})
    for first, last, text in _MAPPING.findall(_SMAPS.read_text() if _SMAPS.exists() else ""):
        overlap = sum(
            max(0, min(int(last, 16), end) - max(int(first, 16), begin)) for begin, end in extents
        )
        if overlap:
            kib = {name: int(value) for name, value in re.findall(r"(\w+): +(\d+) kB", text)}
            huge = sum(kib.get(name, 0) for name in _TRANSPARENT_FIELDS)
            transparent = 2 * huge > kib["Rss"]
            held[
                int(_TRANSPARENT_SIZE.read_text()) if transparent else kib["KernelPageSize"] * 1024
            ] += overlap
    return held.most_common(1)[0][0]
