"""torch.distributed."""

import functools
import hashlib
from typing import Any

import torch
from wrapt import register_post_import_hook

from torch_unimem import _C
from torch_unimem._base.torch_internals import replace, serve_unimem_as_the_cpu
from torch_unimem.engines import choice

_SEED_AND_OFFSET_BYTES = 16


def backend_of_the_gpu() -> tuple[str, str] | None:
    """Return the engine's kind of GPU and torch's backend for that, if it has one."""
    kind = choice.likely()
    name = {"cuda": "nccl", "xpu": "xccl"}.get(kind)
    return (kind, name) if name and torch.distributed.is_backend_available(name) else None


def _give_groups_the_device(module: Any) -> None:
    """Our collectives run on a group's backend for the engine's GPU, or else on that for the CPU.

    Until the program has used or named the device, a group has the backends that torch gives it.
    """
    module.Backend.default_device_backend_map["unimem"] = "gloo"
    stock = module.BackendConfig.__init__

    @functools.wraps(stock)
    def init(self: Any, backend: str) -> None:
        stock(self, backend)
        named, gloo = self.device_backend_map, module.Backend("gloo")
        if not (_C.is_in_use() or "unimem" in named):
            return
        kind, on_gpu = backend_of_the_gpu() or (None, None)
        if on_gpu and backend == "undefined":
            named = {"cpu": gloo, kind: module.Backend(on_gpu)}
        if on_gpu and named.get(kind, named.get("unimem")) == on_gpu:
            self.device_backend_map = named | dict.fromkeys(
                (kind, "unimem"), module.Backend(on_gpu)
            )
        elif backend == "undefined" or named.get("cpu", named.get("unimem")) == gloo:
            self.device_backend_map = {"cpu": gloo} | named | {"unimem": gloo}

    module.BackendConfig.__init__ = init


def _bind_groups_to_the_gpu(stock: Any) -> Any:
    """NCCL connects at once to the `device_id` that it is given, which has to be its own.

    A group that was made before the device's first use serves it later, through the CPU's gloo.
    """

    @functools.wraps(stock)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device_id")
        if isinstance(device, torch.device) and device.type == "unimem":
            _C.note_use()
            if backend_of_the_gpu():
                engine = choice.open_engine(choice.resolve(None, device.index), device.index)
                kwargs["device_id"] = engine.device if engine else device
        group, store = stock(*args, **kwargs)
        if isinstance(group, torch.distributed.ProcessGroup):
            serve_unimem_as_the_cpu(group)
        return group, store

    return new_group


def _end_batches_in_the_queue(stock: Any) -> Any:
    """NCCL starts a batch of sends and receives at its end, which passes no kernel of ours."""

    def end(group: Any, device: torch.device) -> Any:
        engine = _C.chosen_engine()
        is_ours = device.type == "unimem"
        if not engine or not (
            is_ours or (device.type == engine.device.type and _C.has_open_batch())
        ):
            return stock(group, device)

        # A batch is named after its first tensor, which may be the GPU's own.
        programs = None if is_ours else torch.get_device_module(device).current_stream(device)

        def start_and_join() -> Any:
            try:
                if programs is not None:
                    torch.get_device_module(device).current_stream().wait_stream(programs)
                if work := stock(group, device):
                    work.wait()
            finally:
                _C.end_batch()
            return work

        named = device if is_ours else torch.device("unimem", _C.resolve_index(-1))
        return _C.launch(engine, "batch of collectives", named, start_and_join)

    return end


def _give_dtensor_a_seed_and_an_offset(stock: Any) -> Any:
    """DTensor gives each shard an offset in a GPU's stream. Those of `cpu` and `mps` have none.

    So it gets a hash of the state for a seed, which is alike on all ranks. Our generator takes a
    seed and an offset back, and starts a stream from both.
    """

    @functools.wraps(stock)
    def init(self: Any, state: torch.Tensor) -> None:
        is_ours = torch.accelerator.current_accelerator() == torch.device("unimem")
        if is_ours and state.numel() != _SEED_AND_OFFSET_BYTES:
            seed = hashlib.blake2b(bytes(state.tolist()), digest_size=8).digest()
            state = torch.tensor([*seed, *bytes(8)], dtype=torch.uint8, device="cpu")
        stock(self, state)

    return init


def apply() -> None:
    """Apply these."""
    register_post_import_hook(_give_groups_the_device, "torch.distributed.distributed_c10d")
    replace("end_of_batch", _end_batches_in_the_queue)
    replace("new_group", _bind_groups_to_the_gpu)
    replace("dtensor_random_state", _give_dtensor_a_seed_and_an_offset)
