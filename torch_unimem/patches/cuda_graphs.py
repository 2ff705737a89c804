"""A CUDA graph captures the `cuda` engine's kernels. See csrc/residency/capture.h."""

import contextlib
import functools
from typing import Any

import torch

from torch_unimem import _C
from torch_unimem._base.torch_internals import is_built_with_xpu
from torch_unimem.patches.compiler import is_in_compiled_code

_CAPTURE = "_unimem_capture"  # In it a graph keeps its capture, and what ends its stream's turn.
_IS_OPEN = "_unimem_is_open"
_ENDS = {"capture_end", "capture_end_pre"}  # Older releases lack the second.


def _note_capture(graph: Any, is_open: bool, gpu: str) -> None:
    if getattr(graph, _IS_OPEN, False) != is_open:
        _C.note_capture(torch.device(gpu), is_open)
        setattr(graph, _IS_OPEN, is_open)


def _note_captures(kind: Any, gpu: str) -> None:
    """The capture counts as open from before its start until after its end."""

    def around(stock: Any, starts: bool) -> Any:
        @functools.wraps(stock)
        def call(self: Any, *args: Any, **options: Any) -> None:
            is_open = starts and getattr(self, _IS_OPEN, False)
            if starts:
                _note_capture(self, True, gpu)
            try:
                stock(self, *args, **options)
                is_open = starts
            finally:
                _note_capture(self, is_open, gpu)

        return call

    for name in {"capture_begin", *_ENDS} & {*dir(kind)}:
        setattr(kind, name, around(getattr(kind, name), starts=name not in _ENDS))


def _ending_the_capture(stock: Any) -> Any:
    @functools.wraps(stock)
    def end(self: Any) -> None:
        capture, on_its_stream = getattr(self, _CAPTURE, (None, contextlib.nullcontext()))
        with on_its_stream:
            if capture:
                capture.end()
            stock(self)

    return end


def _capture_graphs() -> None:
    kind: Any = torch.cuda.CUDAGraph
    stock_begin = kind.capture_begin
    stock_replay, stock_reset = kind.replay, kind.reset

    @functools.wraps(stock_begin)
    def capture_begin(self: Any, *args: Any, **options: Any) -> None:
        if not _C.is_in_use() or is_in_compiled_code():
            stock_begin(self, *args, **options)
            return
        engine, stream = _C.active_engine(), torch.cuda.current_stream()
        gpu = stream.device
        if engine and engine.device.type == "cuda" and not torch.cuda.memory_allocated(gpu):
            gpu = engine.device  # The current GPU has no tensor to capture.
        if stream == torch.cuda.default_stream() or stream.device != gpu:
            stream = torch.cuda.Stream(gpu)  # The program's own stream was one of unimem's.
        capture = _C.Capture(engine, stream.stream_id, gpu)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(capture.end)
            on_its_stream = on_failure.enter_context(contextlib.ExitStack())
            on_its_stream.enter_context(torch.cuda.stream(stream))  # For raw kernels too.
            # A stricter mode would forbid the uploads, which are not on this stream.
            stock_begin(self, *args[:1], **options | {"capture_error_mode": "relaxed"})
            on_failure.pop_all()
        setattr(self, _CAPTURE, (capture, on_its_stream))

    @functools.wraps(stock_replay)
    def replay(self: Any) -> None:
        capture, _ = getattr(self, _CAPTURE, (None, None))
        capture.replay(functools.partial(stock_replay, self)) if capture else stock_replay(self)

    @functools.wraps(stock_reset)
    def reset(self: Any) -> None:
        vars(self).pop(_CAPTURE, None)
        stock_reset(self)

    kind.capture_begin, kind.replay, kind.reset = capture_begin, replay, reset
    for name in _ENDS & {*dir(kind)}:
        setattr(kind, name, _ending_the_capture(getattr(kind, name)))


def _take_a_unimem_stream() -> None:
    stock = torch.cuda.graph.__init__

    @functools.wraps(stock)
    def init(
        self: Any, cuda_graph: Any, pool: Any = None, stream: Any = None, *args: Any, **options: Any
    ) -> None:
        is_ours = stream is not None and stream.device.type == "unimem"
        stock(self, cuda_graph, pool, None if is_ours else stream, *args, **options)

    torch.cuda.graph.__init__ = init  # type: ignore[method-assign]


def apply() -> None:
    """Apply these."""
    if torch.backends.cuda.is_built():
        _capture_graphs()
        _note_captures(torch.cuda.CUDAGraph, "cuda")
        _take_a_unimem_stream()
    if is_built_with_xpu() and hasattr(torch.xpu, "XPUGraph"):
        _note_captures(torch.xpu.XPUGraph, "xpu")
