"""Tells whether anything but one tensor can write bytes that torch has borrowed.

If nothing can, a move takes the bytes as it would torch's own. Otherwise it copies them.
"""

import weakref
from typing import Any

import numpy as np
import torch

from torch_unimem import _C
from torch_unimem.moves import batches


def _size_or_base(owner: Any) -> Any:
    """Return the object whose bytes `owner` shows or, if it has its own, their size.

    Zero means that others may reach them. The caller knows that `owner` has one reference.
    """
    if type(owner) is bytearray:
        return len(owner)
    if type(owner) is not np.ndarray or not owner.flags.writeable or weakref.getweakrefcount(owner):
        return 0
    if owner.flags.owndata:
        return owner.nbytes
    return owner.base if isinstance(owner.base, np.ndarray) else 0


def register() -> None:
    """Show the extension one example of each way in which torch borrows bytes."""
    _C.learn_storage_slices(torch.UntypedStorage(1, device="cpu")[:])
    array, buffer = np.zeros(1), bytearray(1)
    _C.learn_borrower(torch.from_numpy(array).untyped_storage(), array)
    _C.learn_borrower(torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage(), buffer)
    _C.set_owner_questions(_size_or_base, batches.is_unheld)
