"""torchvision has autocast rules for a fixed list of devices: its ops compute in float32."""

import functools
from typing import Any

import torch

from torch_unimem._base import torch_internals

_OPS = ("deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool")
_library = torch.library.Library("torchvision", "IMPL")


def _in_float32(op: Any, first: torch.Tensor, *others: Any) -> Any:
    def cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    each = torch_internals.tree_map_only
    with torch_internals.no_autocast():
        result = op(*each(torch.Tensor, functools.partial(cast, torch.float32), (first, *others)))
    return each(torch.Tensor, functools.partial(cast, first.dtype), result)


def _autocast(_: Any) -> None:
    for name in _OPS:
        if op := getattr(torch.ops.torchvision, name, None):
            _library.impl(name, functools.partial(_in_float32, op), "AutocastPrivateUse1")


CHANGES = {"torchvision": _autocast}
