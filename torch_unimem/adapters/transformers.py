"""Pipelines, Trainer and the hub's kernels have fixed lists of devices."""

import functools
import inspect
from pathlib import Path
from typing import Any

import torch

from torch_unimem import adapters
from torch_unimem.adapters import rebind, should_choose_unimem, unless_moves_are_native
from torch_unimem.device import rng, streams
from torch_unimem.device.selection import resolve
from torch_unimem.engines import choice


def _pipelines(module: Any) -> None:
    stock = module.Pipeline.__init__

    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock).bind(*args, **kwargs)
        device = call.arguments.get("device")
        placed = getattr(call.arguments["model"], "hf_device_map", None) is not None
        unnamed = device is None or (isinstance(device, int) and device >= 0)
        if unnamed and not placed and should_choose_unimem():
            call.arguments["device"] = resolve(device)
        stock(*call.args, **call.kwargs)

    module.Pipeline.__init__ = init


def _trainer(module: Any) -> None:
    setup = vars(module.TrainingArguments)["_setup_devices"]
    stock_setup, stock_bf16 = setup.func, module.is_torch_bf16_gpu_available

    @functools.wraps(stock_setup)
    def setup_devices(self: Any) -> torch.device:
        device: torch.device = stock_setup(self)
        state = self.distributed_state
        if state is None or state.device.type != "unimem" or self.use_cpu:
            return device
        self._n_gpu = 1
        return resolve(state.device)

    setup.func = setup_devices
    stock_tf32 = module.is_torch_tf32_available
    module.is_torch_tf32_available = lambda: should_choose_unimem() or stock_tf32()
    module.is_torch_bf16_gpu_available = lambda: should_choose_unimem() or stock_bf16()


def _random_state(module: Any) -> None:
    """Trainer saves the random streams of a fixed list of devices, and none of them is ours."""
    trainer = module.Trainer
    stock_save, stock_load = trainer._save_rng_state, trainer._load_rng_state

    def file_in(self: Any, folder: str) -> Path:
        rank = f"_{self.args.process_index}" * (self.args.world_size > 1)
        return Path(folder, f"rng_state{rank}.pth")

    def states_in(file: Path) -> Any:
        with module.safe_globals():
            return torch.load(file, weights_only=True)

    @functools.wraps(stock_save)
    def save(self: Any, output_dir: str) -> None:
        stock_save(self, output_dir)
        if self.args.device.type == "unimem":
            file = file_in(self, output_dir)
            torch.save(states_in(file) | {"unimem": rng.get_rng_state(self.args.device)}, file)

    @functools.wraps(stock_load)
    def load(self: Any, checkpoint: str | None) -> None:
        stock_load(self, checkpoint)
        if checkpoint and self.args.device.type == "unimem" and file_in(self, checkpoint).is_file():
            states = states_in(file_in(self, checkpoint))
            state = states.get("unimem", states.get("cuda"))
            if isinstance(state, list):  # One for each of a machine's GPUs.
                state = state[self.args.local_process_index % len(state)]
            if state is not None:
                rng.set_rng_state(state, self.args.device)

    trainer._save_rng_state, trainer._load_rng_state = save, load


def _quantizers(module: Any) -> None:
    """With no device map, each quantizer takes the first of a fixed list of GPUs, or the CPU."""

    def place_on_unimem(cls: Any) -> None:
        if not (stock := vars(cls).get("update_device_map")):
            return

        @functools.wraps(stock)
        def update_device_map(self: Any, device_map: Any) -> Any:
            found = stock(self, device_map)
            chose_the_cpu = device_map is None and found in ("cpu", {"": "cpu"})
            return {"": resolve(None)} if chose_the_cpu and should_choose_unimem() else found

        cls.update_device_map = update_device_map

    defined = module.HfQuantizer.__subclasses__()  # If the program imported them before us.
    for cls in defined:
        place_on_unimem(cls)
        defined += cls.__subclasses__()
    module.HfQuantizer.__init_subclass__ = classmethod(place_on_unimem)


def _offloaded_cache(_: Any) -> None:
    """It asks `torch.cuda` for the default stream of any device."""
    stock = torch.cuda.default_stream

    @functools.wraps(stock)
    def default_stream(device: Any = None) -> Any:
        is_ours = isinstance(device, torch.device) and device.type == "unimem"
        return streams.default_stream(device) if is_ours else stock(device)

    if not adapters.always:
        torch.cuda.default_stream = default_stream


def _hub_kernels(module: Any) -> None:
    """They are built for the stock GPUs, and the `kernels` package refuses any other name."""
    if not (stock := getattr(module, "_kernels_kernelize", None)):
        return  # That package is not installed.

    @functools.wraps(stock)
    def kernelize(model: Any, *, device: str, **options: Any) -> Any:
        if device != "unimem":
            return stock(model, device=device, **options)
        if choice.is_meant():
            return stock(model, device="cuda", **options)
        with module.use_kernel_mapping({}, inherit_mapping=False):
            return stock(model, device="cpu", **options)

    module._kernels_kernelize = kernelize


def _warm_up(module: Any) -> None:
    stock = module.caching_allocator_warmup
    rebind(stock, unless_moves_are_native(stock))


CHANGES = {
    "transformers.cache_utils": _offloaded_cache,
    "transformers.integrations.hub_kernels": _hub_kernels,
    "transformers.modeling_utils": _warm_up,
    "transformers.pipelines.base": _pipelines,
    "transformers.quantizers.base": _quantizers,
    "transformers.trainer": _random_state,
    "transformers.training_args": _trainer,
}
