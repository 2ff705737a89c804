"""A native move copies nothing, and gives a copy's values."""

import ctypes
import io
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from gpu_helpers import (
    fall_behind,
    fill_by_a_raw_kernel,
    native_gpu,
    needs_cuda,
    uses_files_in_place,
)
from helpers import U, assert_same, data, run_script
from torch import nn

from torch_unimem import _C, audit, flags, shares_memory

GPU = native_gpu()
MODULE = torch.get_device_module(GPU)
SHAPE = 512, 1024  # 2 MiB.


def large(seed=0):
    return data(*SHAPE, seed=seed)


def moved(source):
    with audit(forbid_copies=True):
        result = source.to(GPU)
    assert shares_memory(source, result)
    return result


MOVES = {
    "to": lambda x: x.to(GPU),
    "without blocking": lambda x: x.to(GPU, non_blocking=True),
    "like another": lambda x: x.to(torch.empty(0, device=GPU)),
    "as_tensor": lambda x: torch.as_tensor(x, device=GPU),
    "transposed": lambda x: x.t().to(GPU),
    "rows": lambda x: x[256:].to(GPU),
    "channels last": lambda x: x.view(4, 16, 16, -1).permute(0, 3, 1, 2).to(GPU),
    "its storage": lambda x: torch.empty(0, device=GPU).set_(x.untyped_storage().to(device=GPU)),
} | ({"cuda": torch.Tensor.cuda} if GPU == "cuda" else {})


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_move_copies_nothing_and_gives_what_the_stock_one_does(move):
    def describe(t):
        return (
            t.device,
            t.shape,
            t.stride(),
            t.storage_offset(),
            t.untyped_storage().nbytes(),
            t._version,
        )

    source = large()
    with audit(forbid_copies=True) as report:
        ours = move(source)
    with flags(native_moves=False):
        stock = move(large())
    assert (report.retags, report.retagged_bytes) == (1, ours.nbytes)
    assert shares_memory(source, ours)
    assert describe(ours) == describe(stock)
    assert torch.equal((ours * 2).cpu(), (stock * 2).cpu())


COPIES = {
    "too small": lambda: data(99),
    "gaps": lambda: data(1024, 1024)[:, ::2],
    "16-byte": lambda: large().view(-1)[1:],
    "an array": lambda: torch.from_numpy(large().numpy().copy()),
    "pinned": lambda: large().pin_memory(),
    "unimem device's memory": lambda: (large().to(U) * 1).cpu(),
}


@pytest.mark.parametrize("reason", COPIES)
def test_any_other_is_the_stock_copy_with_its_reason(reason):
    source = COPIES[reason]()
    with audit() as report:
        result = source.to(GPU)
    if reason == "unimem device's memory" and report.retags:
        pytest.skip("this engine's results are in no pool")
    assert [(reason in r.reason, r.copied_bytes) for r in report.records] == [(True, source.nbytes)]
    assert_same(result, source.clone(), GPU)


GPU_WRITES = {
    "in place": lambda t: t.zero_(),
    "a view": lambda t: t.t()[:].mul_(0),
    "out": lambda t: torch.mul(t, 0, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 0),
    "from the host": lambda t: t.copy_(torch.zeros(SHAPE)),
    "the storage": lambda t: t.untyped_storage().fill_(0),
    "DLPack": lambda t: torch.from_dlpack(t).zero_(),
    "compiled": torch.compile(lambda t: t.mul_(0), backend="aot_eager"),
} | ({"a raw kernel": lambda t: fill_by_a_raw_kernel(t, 0)} if GPU == "cuda" else {})


@pytest.mark.parametrize("write", GPU_WRITES.values(), ids=GPU_WRITES)
def test_a_write_on_the_gpu_reaches_neither_the_source_nor_a_second_move(write):
    source = large()
    first, second = moved(source), moved(source)
    write(first)
    assert_same(first.abs(), torch.zeros(SHAPE), GPU)
    assert_same(source, large(), "cpu")
    assert_same(second, large(), GPU)
    assert shares_memory(source, second)


HOST_WRITES = {
    "in place": lambda x: x.zero_(),
    "an array": lambda x: x.numpy().fill(0),
    "shared memory": lambda x: x.share_memory_().zero_(),
    "a larger size": lambda x: x.resize_(2, *SHAPE).zero_(),
}


@pytest.mark.parametrize("write", HOST_WRITES.values(), ids=HOST_WRITES)
@pytest.mark.parametrize("has_address", [False, True])
@pytest.mark.parametrize("is_freed", [False, True])
def test_a_write_to_the_source_reaches_no_kernel(write, has_address, is_freed):
    source = large()
    result = moved(source)
    if has_address:
        source.data_ptr()
    fall_behind()
    doubled = result * 2
    result = None if is_freed else result
    write(source)
    assert not source.any()
    assert_same(doubled, large() * 2, GPU)
    if not is_freed:
        assert_same(result, large(), GPU)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch's writes pass for raw ones")
def test_a_source_stays_at_the_address_that_it_gave():
    source, values = large(), large(seed=1)
    address = source.data_ptr()
    first = moved(source)
    source.zero_()
    ctypes.memmove(address, values.data_ptr(), values.nbytes)
    assert_same(source, values, "cpu")
    assert_same(first, large(), GPU)


def test_a_write_beside_a_moved_slice_copies_only_the_slice():
    rows, order = torch.ones(8, *SHAPE), torch.arange(SHAPE[0])
    result = moved(rows[0])
    with audit() as report:
        torch.index_select(rows[1], 0, order, out=rows[3])  # It takes its input's address first.
        rows.add_(1)
    assert report.copied_bytes == result.nbytes
    assert_same(rows, torch.full_like(rows, 2), "cpu")
    assert_same(result, torch.ones(SHAPE), GPU)


@pytest.mark.parametrize("reader", ["none", "a view", "a thread"])
def test_a_written_source_leaves_unless_another_may_be_reading_it(reader):
    body = f"""
        import threading

        def place(tensor):
            return torch_unimem._C.byte_layouts(tensor)[0].address

        source = torch.ones(2**19)
        result, before = source.to({GPU!r}), place(source)
        if {reader == "a thread"}:
            threading.Thread().start()
        (source[:] if {reader == "a view"} else source).add_(1)
        print(json.dumps([place(source) == before, place(result) == before, result.sum().item()]))
    """
    found = run_script(body, {"TORCH_UNIMEM_NATIVE_MOVES": "1", "TORCH_UNIMEM_PLACEMENT": "host"})
    assert found == [reader != "none", reader == "none", 2**19]


torch.library.define("native_tests::slow_read", "(Tensor x) -> Tensor")
has_address = threading.Event()


@torch.library.register_kernel("native_tests::slow_read", None)
def slow_read(x):
    """It launches its kernel long after it has taken the address, as cuBLAS's first call does."""
    at_that_address = torch._C._construct_storage_from_data_pointer(
        _C.byte_layouts(x)[0].address, x.device, x.nbytes
    )
    has_address.set()
    time.sleep(0.5)
    return x.new_empty(0).set_(at_that_address).view_as(x).clone()


@needs_cuda
def test_an_op_on_a_result_may_wait_for_a_thread_that_writes_either_side():
    source, library = large(), torch.library.Library("native_tests", "FRAGMENT")
    result = moved(source)
    library.define("waits(Tensor x) -> Tensor")
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()

        def waits(x):
            other.submit(lambda: (x.data_ptr(), source.zero_())).result(timeout=20)
            return x.clone()

        library.impl("waits", waits, "CUDA")
        assert_same(torch.ops.native_tests.waits(result), large(), GPU)
    assert not source.any()


@needs_cuda
def test_a_write_is_kept_if_the_source_dies_while_another_thread_makes_the_copy():
    with ThreadPoolExecutor(1) as other:
        for _ in range(20):
            sources = [torch.zeros(SHAPE)]
            result = moved(sources[0])
            fall_behind(), torch.ones(2**22, device=GPU).cumsum(0)
            asked = other.submit(result.data_ptr)
            time.sleep(0.002)
            sources.clear(), result.add_(1), asked.result()
            assert_same(result, torch.ones(SHAPE), GPU)


@needs_cuda
@pytest.mark.parametrize("side", ["source", "result"])
def test_a_read_that_another_thread_has_begun_keeps_its_bytes(side):
    if side == "result" and not uses_files_in_place():
        pytest.skip("the GPU has the bytes at another address")
    source = large()
    has_address.clear()
    with ThreadPoolExecutor(1) as other:
        result = moved(source) if side == "result" else None
        read = other.submit(
            torch.ops.native_tests.slow_read, result if side == "result" else source
        )
        has_address.wait()
        result = result if side == "result" else moved(source)
        source.index_fill_(0, torch.tensor([0]), 7)
        if side == "source":
            result.zero_()
        found = read.result().cpu()
    assert torch.equal(found[side == "source" :], large()[side == "source" :])


def test_a_forked_child_writes_the_source_in_place():
    source = large()
    result, view = moved(source), source[1:]
    if (child := os.fork()) == 0:
        signal.alarm(20)
        view.numpy().fill(0)
        os._exit(int(source.numpy()[1:].any()))
    assert os.waitpid(child, 0)[1] == 0
    assert_same(result, large(), GPU)


@needs_cuda
def test_the_program_may_pin_a_source_whose_moves_then_copy():
    source, runtime = large(), torch.cuda.cudart()
    result = moved(source)
    assert int(runtime.cudaHostRegister(source.data_ptr(), source.nbytes, 0)) == 0
    try:
        again = source.to(GPU)
        assert source.is_pinned()
        assert not any(shares_memory(source, t) for t in (result, again))
    finally:
        runtime.cudaHostUnregister(source.data_ptr())
    assert_same(result, large(), GPU)


def test_a_buffer_that_is_refilled_through_its_address_is_copied():
    staging, results = torch.zeros(SHAPE), []
    address = staging.data_ptr()
    for seed in range(3):
        values = large(seed)
        ctypes.memmove(address, values.data_ptr(), values.nbytes)
        results.append(staging.to(GPU))
    for seed, result in enumerate(results):
        assert_same(result, large(seed), GPU)


def test_the_last_holder_writes_in_place():
    with audit(forbid_copies=True):
        result = moved(large()).add_(1)
        address, cloned = result.data_ptr(), result.clone()
        result.copy_(cloned * 2)
        source = large()
        moved(source)
        MODULE.synchronize()
        source.add_(1)
    assert result.data_ptr() == address
    assert_same(result, (large() + 1) * 2, GPU)


def test_a_move_to_the_unimem_device_may_share_the_bytes_too():
    source = large()
    ours, native = source.to(U), moved(source)
    source.add_(1), ours.add_(2), native.add_(3)
    for added, tensor in enumerate((source, ours, native), 1):
        assert_same(tensor, large() + added, tensor.device.type)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("keeps_the_sources", [False, True])
def test_a_model_trains_as_it_does_after_a_copy(options, keeps_the_sources):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1024, 512), nn.Linear(512, 1))
        sources = [p.detach() for p in model.parameters()] * keeps_the_sources
        before, batch = [source.clone() for source in sources], large().requires_grad_()
        optimizer = torch.optim.AdamW(model.to(GPU).parameters(), **options)
        for _ in range(2):
            model(batch.to(GPU)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        assert all(map(torch.equal, sources, before))
        return [batch.grad, *(p.cpu() for p in model.parameters())]

    with audit() as report:
        ours = train()
    with flags(native_moves=False):
        torch.testing.assert_close(ours, train())
    first_writes = [r.copied_bytes for r in report.records if "first write" in r.reason]
    assert (report.retags, sum(first_writes)) == (3, 2**21 * keeps_the_sources)


def test_saving_cloning_and_resizing_work():
    source, file = large(), io.BytesIO()
    result = moved(source)
    with audit(forbid_copies=True):
        torch.save(result, file)
    lazy = result._lazy_clone().add_(1)
    result.resize_(2, *SHAPE)[1] = 0
    assert_same(torch.load(io.BytesIO(file.getvalue())), large(), GPU)
    assert_same(lazy, large() + 1, GPU)
    assert_same(result._lazy_clone().sum(0), large(), GPU)
    assert_same(source, large(), "cpu")


@needs_cuda
def test_readers_on_other_threads_never_see_the_sources_writes():
    source, seen, enough = torch.zeros(SHAPE), set(), threading.Event()
    latest = [moved(source)]

    def serve():
        while not enough.is_set():
            seen.add(tuple(float(extreme) for extreme in latest[0].aminmax()))

    readers = [threading.Thread(target=serve) for _ in range(2)]
    for reader in readers:
        reader.start()
    for _ in range(30):
        source.fill_(1).zero_()
        latest[0] = source.to(GPU)
    enough.set()
    for reader in readers:
        reader.join()
    assert seen == {(0, 0)}


@needs_cuda
@pytest.mark.parametrize("stream", ["the move's", "a recorded one", "one that C++ recorded"])
def test_freed_bytes_last_until_their_streams_have_passed(stream):
    side, source = torch.cuda.Stream(), large()
    with torch.cuda.stream(side if stream == "the move's" else None):
        result = moved(source)
    if stream == "a recorded one":
        result.record_stream(side)
    elif stream == "one that C++ recorded":  # The kernel calls the allocator.
        torch.ops.aten.record_stream.default.redispatch(
            torch.DispatchKeySet(torch.DispatchKey.CUDA), result, side
        )
    with torch.cuda.stream(side):
        fall_behind()
        doubled = result * 2
    del result
    torch.cuda.current_stream().synchronize()
    source.zero_()
    side.synchronize()
    assert_same(doubled, large() * 2, GPU)


@needs_cuda
def test_a_copy_for_an_address_leaves_other_streams_their_bytes():
    side, source = torch.cuda.Stream(), large()
    result = moved(source)
    with torch.cuda.stream(side):
        fall_behind()
        doubled = result * 2
    result.data_ptr(), source.zero_(), side.synchronize()
    assert_same(doubled, large() * 2, GPU)


@needs_cuda
@pytest.mark.parametrize("keeps_the_source", [False, True])
def test_a_graph_sees_later_writes_to_its_input_and_none_to_the_source(keeps_the_source):
    source, graph = large(), torch.cuda.CUDAGraph()
    static, dying = moved(source), [moved(large())]
    source = source if keeps_the_source else large()
    with torch.cuda.graph(graph):
        doubled = static * 2
        dying.clear()
    source.zero_(), graph.replay()
    assert_same(doubled, large() * 2, GPU)
    static.copy_(large(seed=1)), graph.replay()
    assert_same(doubled, large(seed=1) * 2, GPU)
    assert not source.any()


@needs_cuda
def test_a_capture_that_cpp_starts_keeps_its_inputs_address_too():
    source, graph, past_python = large(), torch.cuda.CUDAGraph(), torch._C._CUDAGraph
    static = moved(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        past_python.capture_begin(graph, pool=None, capture_error_mode="global")
        doubled = static * 2
        past_python.capture_end(graph)
    static.copy_(large(seed=1)), graph.replay()
    assert_same(doubled, large(seed=1) * 2, GPU)
    moved(large())  # The capture is over.


@needs_cuda
def test_a_tensor_leaves_the_hosts_bytes_for_another_process_unless_its_address_is_out():
    def send(tensor):
        with audit() as report:
            try:
                tensor.untyped_storage()._share_cuda_()
            except RuntimeError as error:  # The simulated GPU has no handles for processes.
                if "native move" in str(error):
                    raise
        return [record.reason for record in report.records]

    result, used = moved(large()), moved(large())
    assert send(result) == ["result of a native move is sent to a process"]
    assert_same(result, large(), GPU)
    used.data_ptr()
    with pytest.raises(RuntimeError, match=r"Send its clone\(\)"):
        send(used)


def resident():
    return psutil.Process().memory_info().rss >> 20


def test_freed_results_do_not_pile_up_behind_the_queue():
    total, before, most = torch.zeros(1, device=GPU), resident(), 0
    for _ in range(24):
        total += moved(torch.ones(10 << 20))[-1:]
        most = max(most, resident() - before)
    assert most < 400  # Of 960 MiB.
    assert total.item() == 24
    MODULE.empty_cache()
    assert resident() - before < 39


@pytest.mark.skipif(GPU == "mps", reason="macOS takes such pages back only when it needs them")
def test_a_slice_does_not_keep_the_rest_of_its_dead_buffer():
    before, whole = resident(), torch.ones(64, 2**20)
    rows = [moved(whole[3]), moved(whole[40:42])]
    del whole
    assert resident() - before < 40  # Of 256 MiB.
    assert [row.sum().item() for row in rows] == [2**20, 2**21]
