"""Registers the device with torch."""

import torch

from torch_unimem import _C, adapters, device, patches, stand_ins
from torch_unimem._base import op_check, torch_internals
from torch_unimem.device import settings
from torch_unimem.engines.gpus import may_find_a_gpu
from torch_unimem.patches import serialization
from torch_unimem.redirection import redirect

_UNNAMED = "privateuseone"


def register() -> None:
    """Register everything in one step: a named backend with a part missing breaks CPU code too."""
    taken_by = torch_internals.backend_name()
    if taken_by == "unimem":  # The package is being reloaded.
        return
    if taken_by != _UNNAMED:
        raise ImportError(
            f"torch has room for one out-of-tree device, and {taken_by!r} has taken it. Use "
            "torch_unimem in a process without that backend; if it loads by itself, set "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    op_check.check()
    settings.load_environment()
    adapters.load_environment()
    _C.register_backend(may_find_a_gpu())
    _C.learn_storage_slices(torch.UntypedStorage(1, device="cpu")[:])
    stand_ins.register()
    torch.utils.rename_privateuse1_backend("unimem")
    vars(device)["redirect"] = redirect  # It depends on everything else.
    device.__all__.append("redirect")
    torch_internals.register_device_module("unimem", device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    serialization.register()
    patches.apply()
    adapters.apply()
