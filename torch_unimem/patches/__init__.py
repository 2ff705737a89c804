"""Every change that the import makes to torch's Python, each with its reason."""

from torch_unimem.patches import (
    accelerator,
    autograd,
    compiler,
    device_lists,
    distributed,
    dlpack,
    host_calls,
    storages,
)


def apply() -> None:
    """Apply them all."""
    for subject in (
        accelerator,
        autograd,
        compiler,
        device_lists,
        distributed,
        dlpack,
        host_calls,
        storages,
    ):
        subject.apply()
