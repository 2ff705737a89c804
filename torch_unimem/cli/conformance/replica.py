"""Independent copies of a sample, one for each side of a comparison."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_unimem._base.torch_internals import (
    copy_sign_bits,
    sparse_indices,
    sparse_values,
    storage_id,
)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse tensor's index tensors, then its values."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return [sparse_indices(tensor), sparse_values(tensor)]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


class Replica:
    """Copies CPU samples into new bytes on one device.

    Strides, offsets, conjugate bits and views of one storage all survive. The CPU's copy and the
    device's never share a byte, so neither can pass by being compared with itself.
    """

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.tensors: list[torch.Tensor] = []
        self.uses_device = False
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __call__(self, value: Any) -> Any:
        """Return `value` with its tensors, generators and device names on this device."""
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, PackedSequence):
            return PackedSequence(self(value[0]), value[1].clone(), *self(tuple(value[2:])))
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, torch.Generator):
            return torch.Generator(self.device).set_state(value.get_state())
        # Where torch finds a GPU, some samples name it.
        if isinstance(value, str | torch.device) and str(value) in ("cpu", "cuda", "cuda:0"):
            self.uses_device = True
            return self.device if isinstance(value, torch.device) else str(self.device)
        return value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._copies:
            build: Callable[[torch.Tensor], torch.Tensor] = self._dense
            if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
                build = self._whole
            copy = build(tensor.detach()).requires_grad_(tensor.requires_grad)
            self._copies[id(tensor)] = (tensor, copy)  # Holding the original keeps its id unique.
            self.tensors.append(copy)
            self.uses_device = True
        return self._copies[id(tensor)][1]

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone().to(self.device)

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage_id(storage) not in self._storages:
            fresh = torch.empty(0, dtype=torch.uint8).set_(storage).clone()
            self._storages[storage_id(storage)] = fresh.to(self.device).untyped_storage()
        copy = torch.empty(0, dtype=tensor.dtype, device=self.device).set_(
            self._storages[storage_id(storage)],
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        copy_sign_bits(tensor, copy)
        return copy
