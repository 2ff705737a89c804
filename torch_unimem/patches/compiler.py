"""torch.compile, torch.export and the profiler."""

import functools
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem.after_import import after_import


def _give_the_profiler_device_times() -> None:
    """The profiler waits for device times from a vendor's tracer. Have it time each op itself."""
    profile: Any = torch.autograd.profiler.profile
    stock = profile.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.enabled and self.use_device == "unimem" and self.use_cpu:
            self.profiler_kind = torch.autograd.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK
            self.kineto_activities.discard(torch.autograd.ProfilerActivity.PrivateUse1)

    profile.__init__ = init


def _compile_for_the_engine(module: Any) -> None:
    """Inductor generates code by the device's name. Show it the engine's device instead."""
    stock = module._compile_fx_inner

    @functools.wraps(stock)
    def compile_inner(graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        from torch_unimem import compiling

        return compiling.compile_graph(stock, graph, inputs, options)

    module._compile_fx_inner = compile_inner


def _let_export_decompose_routed_ops(module: Any) -> None:
    """Tracers keep a composite whole if the device has a kernel for it. Ours only picks a route."""
    stock = module.autograd_would_have_decomposed

    @functools.wraps(stock)
    def would_decompose(op: Any, arguments: Any) -> Any:
        ours = (isinstance(a, torch.Tensor) and a.device.type == "unimem" for a in arguments)
        return (_C.has_gpu_route(op.name()) and any(ours)) or stock(op, arguments)

    module.autograd_would_have_decomposed = would_decompose


def apply() -> None:
    """Apply these."""
    _give_the_profiler_device_times()
    for tracer in ("torch._subclasses.functional_tensor", "torch.fx.experimental.proxy_tensor"):
        after_import(tracer, _let_export_decompose_routed_ops)
    after_import("torch._inductor.compile_fx", _compile_for_the_engine)
