"""Every change that the import makes to torch's Python, each with its reason."""

import functools
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_unimem import _C, shared_memory
from torch_unimem.after_import import after_import
from torch_unimem.settings import get_flags


class _CallingThreadEngine:
    """torch's autograd engine, with every backward pass kept on the thread that asks for it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._started = False

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._started:
            # Not at import: on a GPU machine this starts threads, which rule out a later fork.
            _C.start_autograd_without_device_thread()
            self._started = True
        with torch.autograd.set_multithreading_enabled(False):
            return self._engine.run_backward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _keep_backward_on_the_calling_thread() -> None:
    """See Note [No device thread] in csrc/runtime/backward.cpp."""
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _CallingThreadEngine(variable._execution_engine)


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


def _name_the_dlpack_device() -> None:
    """`Tensor.__dlpack_device__` knows out-of-tree devices only by a name that none of them has."""
    stock = torch.Tensor.__dlpack_device__

    @functools.wraps(stock)
    def dlpack_device(self: torch.Tensor) -> Any:
        if self.device.type == "unimem" and not torch.overrides.has_torch_function_unary(self):
            return DLDeviceType.kDLExtDev, self.device.index
        return stock(self)

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]


def _let_dlpack_say_whether_to_copy() -> None:
    """`Tensor.__dlpack__` takes any change of device for a copy.

    It would hand out an alias for `copy=True`, and refuse `copy=False`. Neither it nor `to_dlpack`
    leaves a mark on the storage, which copy-on-write and a GPU engine have to know as exported.
    """
    stock = torch.Tensor.__dlpack__
    ours = {DLDeviceType.kDLCPU: "cpu", DLDeviceType.kDLExtDev: "unimem"}

    def note_export(tensor: torch.Tensor, options: dict[str, Any]) -> None:
        plain = not torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python)
        if plain and tensor.device.type in ours.values() and not options.get("copy"):
            _C.note_export(tensor.untyped_storage())

    @functools.wraps(stock)
    def dlpack(self: torch.Tensor, **options: Any) -> Any:
        kind, index = options.get("dl_device") or (None, 0)
        if kind in ours and {ours[kind], self.device.type} == {"cpu", "unimem"}:
            if options.get("copy") is False and get_flags()["transfer"] != "share":
                raise BufferError('copy=False needs a move that shares. Set transfer="share".')
            self = self.to(torch.device(ours[kind], index), copy=bool(options.get("copy")))
            options |= {"dl_device": None, "copy": None}
        capsule = stock(self, **options)
        note_export(self, options)
        return capsule

    @functools.wraps(torch.to_dlpack)
    def to_dlpack(data: torch.Tensor, **options: Any) -> Any:
        capsule = torch._C._to_dlpack(data, **options)
        note_export(data, options)
        return capsule

    torch.Tensor.__dlpack__ = dlpack  # type: ignore[method-assign]
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = to_dlpack  # type: ignore[assignment]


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


def _wait_before_swapping_bytes() -> None:
    """`byteswap` writes a storage from the host, whichever device it is on."""
    stock = torch.UntypedStorage.byteswap

    @functools.wraps(stock)
    def byteswap(self: torch.UntypedStorage, dtype: torch.dtype) -> None:
        if self.device.type == "unimem":
            torch.accelerator.synchronize(self.device)
        stock(self, dtype)

    torch.UntypedStorage.byteswap = byteswap  # type: ignore[assignment]


def _give_gloo_the_device(module: Any) -> None:
    """Our collectives run on a group's CPU backend, so a gloo group serves both devices or neither.

    A bare init_process_group() would otherwise serve only the accelerator.
    """
    module.Backend.default_device_backend_map["unimem"] = "gloo"
    stock = module.BackendConfig.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        named = self.device_backend_map
        if (backend := named.get("cpu", named.get("unimem"))) == "gloo":
            self.device_backend_map = {"cpu": backend} | named | {"unimem": backend}

    module.BackendConfig.__init__ = init


def _let_dtensor_draw_as_on_the_cpu(module: Any) -> None:
    """DTensor takes any device's random state for a Philox seed and offset. Ours is the CPU's."""
    stock = module.is_rng_supported_mesh
    module.is_rng_supported_mesh = lambda mesh: mesh.device_type != "unimem" and stock(mesh)


def _share_storages_between_processes() -> None:
    """For any device but the CPU, share_memory_() does nothing, and sending a tensor fails."""
    storage: Any = torch.UntypedStorage

    def for_ours(stock: Any, ours: Any) -> Any:
        @functools.wraps(stock)
        def either(self: torch.UntypedStorage) -> Any:
            moved = self.device.type == "unimem" or _C.in_shared_memory(self)
            return (ours if moved else stock)(self)

        return either

    storage.share_memory_ = for_ours(storage.share_memory_, shared_memory.share_memory_)
    storage.is_shared = for_ours(storage.is_shared, _C.in_shared_memory)
    reduce = torch.multiprocessing.reductions.reduce_storage
    ForkingPickler.register(storage, for_ours(reduce, shared_memory.reduce))
    stock_new = storage._new_shared.__func__

    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type == "unimem":
            return _C.share_storage(stock_new(cls, size), torch.device(device))
        return stock_new(cls, size, device=device)

    storage._new_shared = classmethod(new_shared)


def apply() -> None:
    """Apply them all."""
    _keep_backward_on_the_calling_thread()
    _give_optimizers_the_engines_default()
    _name_the_dlpack_device()
    _let_dlpack_say_whether_to_copy()
    _give_the_profiler_device_times()
    _give_linear_cross_entropy_the_cpus_defaults()
    _share_storages_between_processes()
    _wait_before_swapping_bytes()
    for tracer in ("torch._subclasses.functional_tensor", "torch.fx.experimental.proxy_tensor"):
        after_import(tracer, _let_export_decompose_routed_ops)
    after_import("torch._inductor.compile_fx", _compile_for_the_engine)
    after_import("torch.distributed.distributed_c10d", _give_gloo_the_device)
    after_import("torch.distributed.tensor._random", _let_dtensor_draw_as_on_the_cpu)
