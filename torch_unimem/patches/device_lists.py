"""The parts of torch that decide by a device's name."""

import functools
from typing import Any

import torch
from wrapt import register_post_import_hook

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem._base.torch_internals import tree_map_only
from torch_unimem.engines import choice


def _give_optimizers_the_engines_default() -> None:
    """Make optimizers choose between the for-loop and foreach as on the engine's own device.

    torch picks foreach for any out-of-tree device, which loses on the CPU and on MPS. Where the
    state does not fit on the GPU, the for-loop passes over it once. torch also
    refuses the CPU state of an optimizer that took steps before its model was moved, so that
    follows.
    """

    def devices(stock: Any) -> Any:
        def with_foreach() -> list[str]:
            names: list[str] = stock()
            is_listed = (
                _C.chosen_engine() and choice.resolve() in names and not _C.is_writing_back()
            )
            return [name for name in names if name != "unimem" or is_listed]

        return with_foreach

    def group(stock_group: Any, lists: Any, with_indices: bool = False) -> Any:
        try:
            return stock_group(lists, with_indices)
        except RuntimeError:
            for param, *others in zip(*filter(None, lists), strict=False):
                for state in others:
                    if param.is_unimem and state is not None and state.is_cpu and state.dim():
                        state.data = state.to(param.device)
            return stock_group(lists, with_indices)

    torch_internals.replace("foreach_devices", devices)
    torch_internals.replace(
        "group_by_device", lambda stock: staticmethod(lambda *a, **k: group(stock, *a, **k))
    )


def _give_linear_cross_entropy_the_cpus_defaults(stock: Any) -> Any:
    """Its chunked form picks an accumulation dtype by the device's name, coarsely for ours."""

    def as_cpu(value: Any) -> Any:
        ours = isinstance(value, torch.device) and value.type == "unimem"
        return torch.device("cpu") if ours else value

    @functools.wraps(stock)
    def adjust(*args: Any, **kwargs: Any) -> Any:
        return stock(*map(as_cpu, args), **{name: as_cpu(v) for name, v in kwargs.items()})

    return adjust


def _average_models_as_on_the_cpu(stock: Any) -> Any:
    """Its foreach form cannot average integer buffers."""
    return lambda: [d for d in stock() if d != "unimem"]


def _keep_data_parallel_to_one_device(module: Any) -> None:
    """It would move a CPU module to unimem, and a unimem module to a GPU.

    All unimem devices use the same processors, so such a module is not replicated either.
    """
    cls = module.DataParallel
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

    torch_internals.replace(
        "data_parallel_device", lambda stock: lambda: None if stock() == "unimem" else stock()
    )
    cls.__init__, cls.forward = init, forward


def _allow_flex_attention(stock: Any) -> Any:
    """It refuses a device that it does not know, though its eager form runs on any."""

    @functools.wraps(stock)
    def validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "unimem":
            stock(query, key, value)

    return validate_device


def _move_masked_tensors_in_place(_: Any) -> None:
    """A MaskedTensor clones the parts that it is made of, also those that were just moved."""
    table, op = torch_internals.masked_ops, torch.ops.aten._to_copy
    stock = table[op]

    def to_copy(source: Any, **options: Any) -> Any:
        target = options.get("device") or source.device
        if target == source.device or "unimem" not in (source.device.type, target.type):
            return stock(source, **options)
        return torch_internals.masked_to_copy(source, options)

    table[op] = to_copy


def _ask_about_attention_as_the_gpu(stock: Any) -> Any:
    """Each fused kernel first looks at its operands' device."""

    def can_use(given: Any, debug: bool) -> Any:
        engine = _C.active_engine() if given.query.is_unimem else None
        if engine and engine.device.type == "cuda" and not given.query.is_nested:
            operands = given.query, given.key, given.value, given.attn_mask
            shapes = (x if x is None else _C.shape_on(engine, x) for x in operands)
            given = type(given)(*shapes, given.dropout, given.is_causal, given.enable_gqa)
        return stock(given, debug)

    torch_internals.never_compile(can_use)
    return can_use


def apply() -> None:
    """Apply these."""
    _give_optimizers_the_engines_default()
    if torch.backends.cuda.is_built():
        torch_internals.replace_attention_questions(_ask_about_attention_as_the_gpu)
    if "cross_entropy_defaults" in torch_internals.PLACES:
        torch_internals.replace(
            "cross_entropy_defaults", _give_linear_cross_entropy_the_cpus_defaults
        )
    torch_internals.replace("averaging_devices", _average_models_as_on_the_cpu)
    register_post_import_hook(_keep_data_parallel_to_one_device, "torch.nn.parallel.data_parallel")
    if not torch_internals.flex_attention_knows_us():
        torch_internals.replace("attention_devices", _allow_flex_attention)
    torch_internals.when_loaded("masked_ops", _move_masked_tensors_in_place)
