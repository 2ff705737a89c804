"""torch.compile, torch.export and the profiler."""

import functools
import inspect
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import replace


def is_in_compiled_code() -> bool:
    """Return whether this thread is in compiled code, which has only the GPU's own tensors."""
    return _C.may_use_cuda_graph() is not None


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


def _compile_for_the_engine(stock: Any) -> Any:
    """Inductor generates code by the device's name. Show it the engine's device instead."""

    @functools.wraps(stock)
    def compile_inner(graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        from torch_unimem import compiling

        return compiling.compile_graph(stock, graph, inputs, options)

    return compile_inner


def _trace_for_the_engine(stock: Any) -> Any:
    """So does the tracing that comes before that."""

    @functools.wraps(stock)
    def compile_outer(graph: torch.fx.GraphModule, inputs: Any, *args: Any, **options: Any) -> Any:
        from torch_unimem import compiling

        call = inspect.signature(stock).bind(graph, inputs, *args, **options)
        return compiling.compile_function(stock, call.arguments)

    return compile_outer


def _graph_only_what_stays_in_place(stock: Any) -> Any:
    @functools.wraps(stock)
    def cudagraphify(model: Any, *args: Any, **options: Any) -> Any:
        graphed = stock(model, *args, **options)
        return lambda inputs: (model if _C.may_use_cuda_graph() is False else graphed)(inputs)

    return cudagraphify


def _package_for_the_engine(stock: Any) -> Any:
    @functools.wraps(stock)
    def compile_and_package(exported_program: Any, *args: Any, **options: Any) -> Any:
        from torch_unimem.compiling import packages

        return stock(packages.for_the_engine(exported_program), *args, **options)

    return compile_and_package


def _lend_to_packages(model: Any) -> Any:
    stock = model.__call__

    @functools.wraps(stock)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        from torch_unimem.compiling import packages

        return packages.call(stock, self, args, kwargs)

    model.__call__ = call
    return model


def _let_export_decompose_routed_ops(stock: Any) -> Any:
    """Tracers keep a composite whole if the device has a kernel for it. Ours only picks a route."""

    @functools.wraps(stock)
    def would_decompose(op: Any, arguments: Any) -> Any:
        ours = (isinstance(a, torch.Tensor) and a.device.type == "unimem" for a in arguments)
        return (_C.has_gpu_route(op.name()) and any(ours)) or stock(op, arguments)

    return would_decompose


def apply() -> None:
    """Apply these."""
    _give_the_profiler_device_times()
    replace("functional_decomposes", _let_export_decompose_routed_ops)
    replace("proxy_decomposes", _let_export_decompose_routed_ops)
    replace("compile_inner", _compile_for_the_engine)
    replace("compile_outer", _trace_for_the_engine)
    replace("cudagraphify", _graph_only_what_stays_in_place)
    replace("aoti_compile", _package_for_the_engine)
    replace("aoti_model", _lend_to_packages)
