"""Every change that the import makes to torch's and Triton's Python, each with its reason."""

from torch_unimem.patches import (
    accelerator,
    autograd,
    compiler,
    cuda_graphs,
    device_lists,
    distributed,
    dlpack,
    extensions,
    fake_tensors,
    host_calls,
    native_moves,
    parameters,
    storages,
    triton,
)


def apply() -> None:
    """Apply them all."""
    for subject in (
        accelerator,
        autograd,
        compiler,
        cuda_graphs,
        device_lists,
        distributed,
        dlpack,
        extensions,
        fake_tensors,
        host_calls,
        native_moves,
        parameters,
        storages,
        triton,
    ):
        subject.apply()
