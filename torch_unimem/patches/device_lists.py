"""The parts of torch that decide by a device's name."""

import functools
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_unimem import _C
from torch_unimem.after_import import after_import


def _give_optimizers_the_engines_default() -> None:
    """Make optimizers default to the for-loop on the cpu engine, and to foreach on a GPU.

    torch picks foreach for any out-of-tree device, which is slower on CPU kernels. It also refuses
    the CPU state of an optimizer that took steps before its model was moved, so that follows.
    """
    module: Any = vars(sys.modules["torch.optim.optimizer"])
    stock_devices = module["_get_foreach_kernels_supported_devices"]
    stock_group = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def devices() -> list[str]:
        return [name for name in stock_devices() if name != "unimem" or _C.chosen_engine()]

    def group(lists: Any, with_indices: bool = False) -> Any:
        try:
            return stock_group(lists, with_indices)
        except RuntimeError:
            for param, *others in zip(*filter(None, lists), strict=False):
                for state in others:
                    if param.is_unimem and state is not None and state.is_cpu and state.dim():
                        state.data = state.to(param.device)
            return stock_group(lists, with_indices)

    module["_get_foreach_kernels_supported_devices"] = devices
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(group)  # type: ignore[assignment]


def _give_linear_cross_entropy_the_cpus_defaults() -> None:
    """Its chunked form picks an accumulation dtype by the device's name, coarsely for ours."""
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)  # New in torch 2.13.
    stock = getattr(options, "_adjust", None)
    if options is None or stock is None:
        return

    def as_cpu(value: Any) -> Any:
        ours = isinstance(value, torch.device) and value.type == "unimem"
        return torch.device("cpu") if ours else value

    @functools.wraps(stock)
    def adjust(*args: Any, **kwargs: Any) -> Any:
        return stock(*map(as_cpu, args), **{name: as_cpu(v) for name, v in kwargs.items()})

    options._adjust = adjust


def _average_models_as_on_the_cpu(module: Any) -> None:
    """Its foreach form cannot average integer buffers."""
    stock = module._get_foreach_kernels_supported_devices
    module._get_foreach_kernels_supported_devices = lambda: [d for d in stock() if d != "unimem"]


def _keep_data_parallel_to_one_device(module: Any) -> None:
    """It would move a CPU module to unimem, and a unimem module to a GPU.

    All unimem devices use the same processors, so such a module is not replicated either.
    """
    stock_type, cls = module._get_available_device_type, module.DataParallel
    stock_init, stock_forward = cls.__init__, cls.forward

    def device_of(wrapped: Any) -> torch.device | None:
        first = next(wrapped.parameters(), None) if isinstance(wrapped, torch.nn.Module) else None
        return first.device if first is not None and first.device.type == "unimem" else None

    @functools.wraps(stock_init)
    def init(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if not device_of(module):
            return stock_init(self, module, *args, **kwargs)  # type: ignore[no-any-return]
        torch.nn.Module.__init__(self)
        self.module, self.device_ids = module, []

    @functools.wraps(stock_forward)
    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        if not (device := device_of(self.module)):
            return stock_forward(self, *inputs, **kwargs)
        inputs, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device), (inputs, kwargs))
        return self.module(*inputs, **kwargs)

    module._get_available_device_type = lambda: None if stock_type() == "unimem" else stock_type()
    cls.__init__, cls.forward = init, forward


def _allow_flex_attention(module: Any) -> None:
    """It refuses a device that it does not know, though its eager form runs on any."""
    stock = module._validate_device

    @functools.wraps(stock)
    def validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "unimem":
            stock(query, key, value)

    module._validate_device = validate_device


def _move_masked_tensors_in_place(module: Any) -> None:
    """A MaskedTensor clones the parts that it is made of, also those that were just moved."""
    table, op = module._MASKEDTENSOR_DISPATCH_TABLE, torch.ops.aten._to_copy
    stock = table[op]

    def to_copy(source: Any, **options: Any) -> Any:
        target = options.get("device") or source.device
        if target == source.device or "unimem" not in (source.device.type, target.type):
            return stock(source, **options)
        data = op(source._masked_data, **options)
        mask = op(source._masked_mask, **options | {"dtype": torch.bool})
        moved = module.MaskedTensor.__new__(module.MaskedTensor, data, mask)
        moved._masked_data, moved._masked_mask = data, mask
        return moved

    table[op] = to_copy


def apply() -> None:
    """Apply these."""
    _give_optimizers_the_engines_default()
    _give_linear_cross_entropy_the_cpus_defaults()
    after_import("torch.optim.swa_utils", _average_models_as_on_the_cpu)
    after_import("torch.nn.parallel.data_parallel", _keep_data_parallel_to_one_device)
    after_import("torch.nn.attention.flex_attention", _allow_flex_attention)
    after_import("torch.masked.maskedtensor._ops_refs", _move_masked_tensors_in_place)
