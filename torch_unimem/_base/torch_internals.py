"""Every name that torch keeps private, and every difference between its versions.

A new release of torch is a change here, and in csrc/base/torch_internals.h. Each key of `PLACES`
can be imported from this module, which loads that part of torch only then.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from wrapt import register_post_import_hook

_TESTING = "torch.testing._internal"
PLACES = {
    # Devices.
    "compiler_skip": "torch._dynamo.eval_frame:skip_code",
    "compiler_constant_types": "torch._dynamo.utils:common_constant_types",
    "accelerator_index": "torch.accelerator:_get_device_index",
    "accelerator_memory_index": "torch.accelerator.memory:_get_device_index",
    "backend_name": "torch._C:_get_privateuse1_backend_name",
    "cuda_index": "torch.cuda:_get_device_index",
    "current_cuda_index": "torch._C:_cuda_getDevice",
    "has_bf16_kernels": "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "is_built_with_xpu": "torch.xpu:_is_compiled",
    "register_device_module": "torch:_register_device_module",
    # Tensors and storages.
    "extension": "torch._C:",
    "TensorBase": "torch._C:TensorBase",
    "convert_module": "torch.nn:Module._apply",
    "DispatchKey": "torch._C:DispatchKey",
    "dispatch_keys": "torch._C:_dispatch_keys",
    "is_traceable_wrapper": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "keeps_the_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "masked_ops": "torch.masked.maskedtensor._ops_refs:_MASKEDTENSOR_DISPATCH_TABLE",
    "negative_view": "torch:_neg_view",
    "new_shared_storage": "torch:UntypedStorage._new_shared",
    "no_autocast": "torch._C:_DisableAutocast",
    "no_torch_function": "torch._C:DisableTorchFunction",
    "preserved_version": "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "read_storage": "torch:UntypedStorage._set_from_file",
    "save_legacy": "torch.serialization:_legacy_save",
    "save_package": "torch.package.package_exporter:PackageExporter._persistent_id",
    "save_zip": "torch.serialization:_save",
    "schemas_named": "torch._C:_jit_get_schemas_for_operator",
    "send_cuda_storage": "torch:UntypedStorage._share_cuda_",
    "sparse_indices": "torch:Tensor._indices",
    "sparse_values": "torch:Tensor._values",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "typed_storage_address": "torch:TypedStorage._data_ptr",
    "write_storage": "torch:UntypedStorage._write_file",
    # What decides by a device's name.
    "attention_devices": "torch.nn.attention.flex_attention:_validate_device",
    "autocast_cast": "torch.amp.autocast_mode:_cast",
    "autograd_engine": "torch.autograd:Variable._execution_engine",
    "averaging_devices": "torch.optim.swa_utils:_get_foreach_kernels_supported_devices",
    "build_extension": "torch.utils.cpp_extension:_jit_compile",
    "data_parallel_device": "torch.nn.parallel.data_parallel:_get_available_device_type",
    "dtensor_random_state": "torch.distributed.tensor._random:_PhiloxState.__init__",
    "foreach_devices": "torch.optim.optimizer:_get_foreach_kernels_supported_devices",
    "group_by_device": "torch.optim.optimizer:Optimizer._group_tensors_by_device_and_dtype",
    "is_cuda_source": "torch.utils.cpp_extension:_is_cuda_file",
    "end_of_batch": "torch.distributed.distributed_c10d:ProcessGroup._end_coalescing",
    "new_group": "torch.distributed.distributed_c10d:_new_process_group_helper",
    # The compiler.
    "aoti_compile": "torch._inductor:aoti_compile_and_package",
    "aoti_load": "torch._inductor:aoti_load_package",
    "aoti_model": "torch.export.pt2_archive._package:AOTICompiledModel",
    "cudagraphify": "torch._inductor.compile_fx:cudagraphify",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "fake_dispatch": "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
    "fake_of_real": "torch._subclasses.fake_tensor:FakeTensorConverter.from_real_tensor",
    "fake_init": "torch._subclasses.fake_tensor:FakeTensor.__init__",
    "CompiledFxGraph": "torch._inductor.output_code:CompiledFxGraph",
    "OutputCode": "torch._inductor.output_code:OutputCode",
    "compile_outer": "torch._inductor.compile_fx:compile_fx",
    "default_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "compile_inner": "torch._inductor.compile_fx:_compile_fx_inner",
    "functional_decomposes": "torch._subclasses.functional_tensor:autograd_would_have_decomposed",
    "inductor_config": "torch._inductor.config:",
    "inductor_state": "torch._inductor.virtualized:V",
    "proxy_decomposes": "torch.fx.experimental.proxy_tensor:autograd_would_have_decomposed",
    "register_script_builtin": "torch.jit._builtins:_register_builtin",
    "tracing_context": "torch._guards:TracingContext.try_get",
    "with_meta_kernels": "torch._subclasses.fake_tensor:in_kernel_invocation_manager",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    # The conformance databases.
    "module_db": f"{_TESTING}.common_modules:module_db",
    "op_databases": f"{_TESTING}.common_methods_invocations:",
    "optim_db": f"{_TESTING}.common_optimizers:optim_db",
    "set_deterministic": "torch._C:_set_deterministic_algorithms",
    "test_utilities": f"{_TESTING}.common_utils:",
}
if hasattr(torch.nn, "LinearCrossEntropyOptions"):  # New in torch 2.13.
    PLACES["cross_entropy_defaults"] = "torch.nn:LinearCrossEntropyOptions._adjust"

# Before this, several of torch's MPS kernels lose an output that has a storage offset.
OLDEST_MPS_TORCH = "2.16"

# Code that is known by its name, on the stack.
GROUP_MAKER = "torch.distributed.distributed_c10d."
COMPILER_DRIVERS = ("torch._dynamo.device_interface.", "torch._inductor.")
KERNEL_REGISTRARS = ("torch.library.", "torch._library.")
CUSTOM_OPS = "torch._library.custom_ops"
COMPILER_EVALUATORS = "torch._dynamo.variables."
KERNEL_LAUNCHERS = (
    "torch.cuda.",
    "torch._inductor.runtime.",
    "torch.distributed._symmetric_memory.",
)
ADDRESS_FORWARDERS = {"data_ptr", "_data_ptr", "__torch_function__", "handle_torch_function"}
SAVERS = ("torch.serialization", "torch.package.package_exporter")
STORAGE_LOADER = "load_tensor"
NO_SPARSE_SAMPLES = "_sample_inputs_unspecified"

# What torch.compiler.assume_constant_result sets, without its slow import.
CONSTANT_TO_THE_COMPILER = "_dynamo_marked_constant"
RAW_STREAM_GETTER = "_cuda_getCurrentRawStream"
CUDA_KERNEL_COMPILER = "_compile_kernel"


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(PLACES[name])


def when_loaded(name: str, call: Callable[[Any], None]) -> None:
    """Call `call` with the module that has a key of `PLACES`, once something has imported it."""
    register_post_import_hook(call, PLACES[name].partition(":")[0])


def replace(name: str, wrap: Callable[[Any], Any]) -> None:
    """Put what `wrap` makes of a key of `PLACES` in its place, once that has been imported."""
    module, _, path = PLACES[name].partition(":")
    holder, _, attribute = path.rpartition(".")

    def swap(loaded: Any) -> None:
        owner = pkgutil.resolve_name(f"{module}:{holder}") if holder else loaded
        setattr(owner, attribute, wrap(getattr(owner, attribute)))

    when_loaded(name, swap)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep the compiler from taking a wrapper for the program's code when torch calls it."""
    when_loaded("compiler_skip", lambda module: module.skip_code(function.__code__))


def replace_accelerator_questions(wrap: Callable[[Any], Any]) -> None:
    """Wrap the functions that say which the accelerator is."""
    for name in ("_accelerator_getAccelerator", "_get_accelerator"):
        setattr(torch._C, name, wrap(getattr(torch._C, name)))


def replace_cache_calls(kind: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap the functions that wait for a kind of GPU, or empty its cache."""
    for device in (kind, "accelerator"):
        for call in ("emptyCache", "synchronize", "synchronizeDevice", "deviceSynchronize"):
            if stock := getattr(torch._C, f"_{device}_{call}", None):
                setattr(torch._C, f"_{device}_{call}", wrap(stock))


def replace_metal_launch(wrap: Callable[[Any], Any]) -> None:
    """Wrap the call of a kernel from `torch.mps.compile_shader`. Only a Mac's torch has them."""
    kernel = vars(torch._C)["_mps_MetalKernel"]
    kernel.__call__ = wrap(kernel.__call__)


def untyped_storage_of(typed: Any) -> torch.UntypedStorage:
    """Return a TypedStorage's bytes, with no warning."""
    untyped: torch.UntypedStorage = typed._untyped_storage
    return untyped


def traced_frame(caller: FrameType) -> Any:
    """Return `caller`, or the frame of the program whose line it evaluates for the compiler."""
    if not caller.f_globals.get("__name__", "").startswith(COMPILER_EVALUATORS):
        return caller
    if caller.f_code.co_name == "create" and caller.f_back:  # Of an f-string.
        caller = caller.f_back
    evaluators = ("const_getattr", "constant_fold_handler", "call_format", "str_impl")
    evaluates = caller.f_code.co_name.endswith(evaluators)
    return caller.f_locals["tx"].output.current_tx if evaluates else caller


def trace_as_constant(text: type[str]) -> None:
    """Have the compiler take a subclass of `str` for a constant, and call that class's methods."""

    def define(module: Any) -> None:
        __getattr__("compiler_constant_types").add(text)
        if not (stock := getattr(module, "StrConstantVariable", None)):
            return
        # From 2.16, each type of constant has a class that calls the built-in type's own slots.
        methods = {"startswith": module.Method(module._constant_method(text.startswith))}
        slots = {
            "tp_methods": stock.tp_methods | methods,
            "tp_richcompare_impl": stock._richcompare_slot(text),
            "sq_contains_impl": stock._sequence_slot(text.__contains__, stock.sq_contains_impl),
            "tp_hash_impl": lambda self, tx: (hash(self.value), False),
            "tp_str_impl": lambda self, tx: self,
        }
        module._CONSTANT_VT_FOR_TYPE[text] = ours = type(stock)("Constant", (stock,), slots)
        module._CONSTANT_VT_CLASSES |= {ours}

    register_post_import_hook(define, f"{COMPILER_EVALUATORS}constant")


def trace_tensor_attribute(name: str, answer: Callable[[torch.device, Any], bool]) -> None:
    """Have the compiler take an attribute for what `answer` says of the device and the frame."""

    def define(module: Any) -> None:
        def attribute(self: Any, tx: Any) -> Any:
            frame = tx.output.current_tx
            return self.device and module.ConstantVariable.create(answer(self.device, frame))

        setattr(module.TensorVariable, f"method_attr_{name}", attribute)

    register_post_import_hook(define, f"{COMPILER_EVALUATORS}tensor")


def has_sound_mps_kernels() -> bool:
    """Return whether this torch is OLDEST_MPS_TORCH or later."""
    return torch.__version__ >= OLDEST_MPS_TORCH


def has_write_hook() -> bool:
    """Return whether a storage can tell us of any library's write."""
    return torch.__version__ >= "2.13"


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Return the very dictionary in which a module keeps them."""
    return module._parameters


def flex_attention_knows_us() -> bool:
    """Return whether it accepts an out-of-tree device."""
    return torch.__version__ >= "2.16"


def has_unspecified_output(op: Any) -> bool:
    """Return whether an OpInfo is marked so. torch 2.11 has no such mark."""
    return getattr(op, "has_nondeterministic_output", False)


def without_autograd_cache() -> Any:
    """Return a context in which AOTAutograd neither reads nor writes its cache."""
    config = importlib.import_module("torch._functorch.config")
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def is_overload(op: Any) -> bool:
    """Return whether it is one overload of an op, and no higher-order one."""
    return isinstance(op, torch._ops.OpOverload)


def replace_attention_questions(wrap: Callable[[Any], Any]) -> None:
    """Wrap the functions that say whether a fused kernel would take some operands."""
    for kernel in ("flash", "mem_efficient", "cudnn"):
        name = f"_can_use_{kernel}_attention"
        setattr(torch._C, name, wrap(getattr(torch._C, name)))


def mutated_inputs(compiled: Any, graph: torch.fx.Graph) -> set[int]:
    """Return the inputs that Inductor's code for the graph writes. In doubt that is all of them."""
    if isinstance(compiled, __getattr__("CompiledFxGraph")):
        return set(compiled.mutated_input_idxs)
    calls = any(node.op.startswith("call") for node in graph.nodes)
    return set(range(len(graph.find_nodes(op="placeholder")))) if calls else set()


def _graph_metadata() -> Any:
    context = __getattr__("tracing_context")()
    return context and context.fw_metadata


def mutated_after_the_graph(inputs: Sequence[Any], options: dict[str, Any]) -> set[int]:
    """Return the inputs that AOTAutograd writes once the graph in compilation has run."""
    metadata = _graph_metadata()
    if options.get("is_backward") or not metadata or len(metadata.input_info) != len(inputs):
        return set()
    return {position for position, info in enumerate(metadata.input_info) if info.mutates_data}


def donated_inputs(options: dict[str, Any]) -> set[int]:
    """Return the inputs whose bytes the graph in compilation may use again."""
    metadata = _graph_metadata()
    return set(metadata.bw_donated_idxs or ()) if options.get("is_backward") and metadata else set()


def keep_cuda_graphs(options: dict[str, Any], allowed: bool) -> bool:
    """Turn them off for the graph in compilation unless `allowed`. Return whether they are on."""
    if wanted := options.get("cudagraphs"):
        wanted.value = allowed
    return bool(wanted)


def traced_value(node: Any) -> Any:
    """Return the fake value of a node's argument, which is a constant or another node."""
    return node.meta["val"] if isinstance(node, torch.fx.Node) else node


def op_called_by(node: torch.fx.Node) -> Any:
    """Return the overload that a node calls, also through a wrapper for its effects, or None."""
    is_wrapper = isinstance(node.target, torch._ops.HigherOrderOperator)
    named = node.args[:2] if is_wrapper else [node.target]
    return next((op for op in named if is_overload(op)), None)


def serve_unimem_as_the_cpu(group: Any) -> None:
    """If a process group has gloo for the CPU and nothing for unimem, give unimem that backend."""
    cpu, ours, served = torch.device("cpu"), torch.device("unimem"), group._device_types
    if cpu in served and ours not in served and group._get_backend(cpu).name() == "gloo":
        group._register_backend(ours, group.BackendType.GLOO, group._get_backend(cpu))


def schema_of(op: Any) -> Any:
    """Return the schema of an op's overload."""
    return op._schema


def has_kernel(op: Any, device_type: str) -> bool:
    """Return whether an op's overload has a kernel of its own for a kind of device."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), device_type.upper()))


def has_composite_kernel(op: Any) -> bool:
    """Return whether an op's overload has a kernel that serves every device."""
    kinds = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has(op.name(), f"Composite{kind}") for kind in kinds)


def storage_id(storage: Any) -> int:
    """Return a number that all Python objects of one storage have in common."""
    return int(storage._cdata)


def change_typed_storage(storage: Any, change: Callable[[Any], Any]) -> Any:
    """Return a TypedStorage around what `change` makes of the untyped one, with no warning."""
    return storage._new_wrapped_storage(change(storage._untyped_storage))


def copy_sign_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    """Make `target` a conjugate or negative view exactly if `source` is one."""
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def masked_to_copy(source: Any, options: dict[str, Any]) -> Any:
    """Return a MaskedTensor around `_to_copy` of the parts. Its constructor would clone them."""
    data = torch.ops.aten._to_copy(source._masked_data, **options)
    mask = torch.ops.aten._to_copy(source._masked_mask, **options | {"dtype": torch.bool})
    moved = torch.masked.MaskedTensor.__new__(torch.masked.MaskedTensor, data, mask)
    moved._masked_data, moved._masked_mask = data, mask
    return moved
