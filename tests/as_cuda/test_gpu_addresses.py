"""A tensor's address is one that the GPU can use, for as long as the tensor lives."""

import os
import site
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from gpu_helpers import (
    HARDWARE,
    asked_of_the_gpu,
    fall_behind,
    fill_by_a_raw_kernel,
    has_own_memory,
    room_for,
)
from helpers import assert_same, data
from torch import nn

from torch_unimem import audit, flags

SIZE = 2**16


def installed(source):
    """Return the names of a module whose code seems to lie among the installed packages."""
    names = {"__name__": "some_library", "torch": torch}
    exec(compile(source, os.path.join(site.getsitepackages()[0], "some_library.py"), "exec"), names)
    return names


def fill_at(address, nbytes, byte):
    class At:
        data_ptr, nbytes = staticmethod(lambda: address), None

    At.nbytes = nbytes
    fill_by_a_raw_kernel(At, byte)


def test_is_cuda_is_true_for_every_caller():
    assert installed("ask = lambda x: x.is_cuda")["ask"](torch.ones(1).cuda())


@pytest.mark.parametrize("is_used_first", [False, True])
@pytest.mark.parametrize("ask", ["the tensor", "its storage", "a subclass"])
def test_a_raw_kernel_writes_the_tensor_and_not_its_source(is_used_first, ask):
    source = data(SIZE)
    moved = source.cuda()
    if is_used_first:
        moved.sum().item()
    subclass = moved.as_subclass(type("Subclass", (torch.Tensor,), {}))
    asked = {"the tensor": moved, "its storage": moved.untyped_storage(), "a subclass": subclass}
    fill_at(asked[ask].data_ptr(), moved.nbytes, 0)
    assert_same(moved, torch.zeros(SIZE))
    assert torch.equal(source, data(SIZE))


def test_an_address_lasts_through_waits_moves_and_ops_on_the_cpu():
    x = data(SIZE).cuda()
    address = x[4:].data_ptr()
    torch.cuda.synchronize()
    before = x.cpu()
    with flags(engine="cpu"):
        x.add_(1)
    fall_behind()
    fill_at(address, 8, 0)
    assert x[3:7].tolist() == [(data(SIZE)[3] + 1).item(), 0, 0, (data(SIZE)[6] + 1).item()]
    assert torch.equal(before, data(SIZE))
    assert x[4:].data_ptr() == address


def test_a_wait_after_a_raw_kernel_is_a_real_one():
    x = torch.ones(SIZE).cuda()
    address = x.data_ptr()
    torch.cuda.synchronize()
    with asked_of_the_gpu() as asked:
        fill_at(address, x.nbytes, 0)
        torch.cuda.synchronize()
    assert asked["waits"] == 1


def test_a_tensor_that_has_given_its_address_is_not_evicted():
    if not has_own_memory():
        pytest.skip("nothing is evicted")
    x = torch.ones(2**20).cuda()
    address = x.data_ptr()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + 2**24) / total)
    try:
        others = [torch.ones(2**20, device="cuda") for _ in range(12)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    fill_at(address, x.nbytes, 0)
    assert [x.sum().item(), sum(others).sum().item()] == [0, 12 * 2**20]


def test_an_address_that_was_noted_before_a_capture_holds_and_raw_kernels_are_captured():
    x, graph = data(8).cuda(), torch.cuda.CUDAGraph()
    noted = x.data_ptr()
    with torch.cuda.graph(graph):
        doubled = x * 2
        fill_by_a_raw_kernel(doubled[:2], 0)
    x.copy_(data(8, seed=1)), graph.replay()
    assert_same(doubled, torch.cat([torch.zeros(2), data(8, seed=1)[2:] * 2]))
    assert x.data_ptr() == noted


def test_a_kernel_with_the_name_of_a_sets_method_gets_the_gpus_address():
    source = data(SIZE)
    x, library = source.cuda(), SimpleNamespace(add=lambda at: fill_at(at, source.nbytes, 0))
    library.add(x.data_ptr())
    assert_same(x, torch.zeros(SIZE))
    assert torch.equal(source, data(SIZE))


def test_an_address_lasts_through_share_memory_and_gloo_and_is_not_sent_away():
    x = data(SIZE).cuda()
    address = int(x.data_ptr())
    x.share_memory_()
    with pytest.raises(RuntimeError, match="Send its clone"):
        ForkingPickler.dumps(x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_gather([x], data(SIZE, seed=1).cuda())
    finally:
        dist.destroy_process_group()
    fill_at(address, 8, 0)
    assert_same(x, torch.cat([torch.zeros(2), data(SIZE, seed=1)[2:]]))


@pytest.mark.skipif(not has_own_memory(), reason="nothing is evicted")
def test_no_eviction_takes_freed_bytes_that_a_raw_kernel_still_writes():
    def numbered(numbers):
        return [torch.full((SIZE,), float(n), device="cuda") for n in numbers]

    with room_for(16 * SIZE * 4):
        large = torch.ones(8 * SIZE, device="cuda")
        numbered(range(40))
        staying = numbered(range(10))
        addresses = [int(x.data_ptr()) for x in (*staying, large)]  # The last has no room.
        others = numbered(range(4))
        [staying[0].add_(1) for _ in range(5)]
        fall_behind(), fill_at(addresses[-1], large.nbytes, 0x7F)
        del large
        others += numbered(range(4, 60))
    assert [x.max().item() for x in others] == list(range(60))


FINDERS = """
def by_a_set(weights):
    return len({weight.data_ptr() for weight in weights})

def by_storages(weights):
    groups = {}
    for weight in weights:
        key = weight.device, weight.untyped_storage().data_ptr()
        groups.setdefault(key, []).append(weight)
    return len(groups)

def by_a_variable(weights):
    seen = {}
    for weight in weights:
        address = weight.data_ptr()
        if address not in seen:
            seen[address] = weight
    return len(seen)

def by_adding(weights):
    seen = set()
    for weight in weights:
        seen.add(weight.data_ptr())
    return len(seen)

def by_comparing(weights):
    return 3 - (weights[0].data_ptr() == weights[1].data_ptr())

def by_safetensors(weights):
    from safetensors.torch import _find_shared_tensors
    return len(_find_shared_tensors(dict(enumerate(weights))))
"""


@pytest.mark.parametrize("name", [name for name in installed(FINDERS) if name.startswith("by_")])
def test_looking_for_tied_weights_uploads_and_copies_nothing(name):
    sources = nn.ParameterList([data(SIZE), data(SIZE, seed=1)])
    tied, other = (source.detach().cuda() for source in sources)
    with audit() as report:
        assert installed(FINDERS)[name]([tied, tied.detach(), other]) == 2
    assert (report.uploaded_bytes, report.copies) == (0, 0)


class Array:
    """As CuPy and Numba make one from a tensor."""

    def __init__(self, tensor):
        self.owner, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


TAKERS = {
    "as_tensor": lambda x: torch.as_tensor(Array(x), device="cuda"),
    "asarray": lambda x: torch.asarray(obj=Array(x)),
    "from_dlpack": torch.from_dlpack,
    "a capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "a named stream": lambda x: torch.from_dlpack(x.__dlpack__(stream=1)),
}


@pytest.mark.parametrize("way", TAKERS)
def test_another_librarys_array_is_a_view_both_ways(way):
    source = data(4, 8)
    x = source.cuda()
    view = TAKERS[way](x[1:].t())
    view.mul_(3)
    assert_same(x, torch.cat([data(4, 8)[:1], data(4, 8)[1:] * 3]))
    x.zero_()
    del x
    assert_same(view + torch.ones(1).cuda(), torch.ones(3, 8).t())
    assert torch.equal(source, data(4, 8))


def test_torch_tensor_copies_such_an_array_and_dlpack_names_cuda():
    x = data(8).cuda()
    torch.tensor(Array(x)).zero_()
    assert_same(x, data(8))
    assert x.__dlpack_device__()[0] == torch.utils.dlpack.DLDeviceType.kDLCUDA
    assert torch.equal(torch.from_dlpack(x.__dlpack__(dl_device=(1, 0))), data(8))


@pytest.mark.skipif(not HARDWARE, reason="CuPy links a CUDA runtime of its own")
def test_cupy_takes_a_tensor_and_gives_one_back():
    cupy = pytest.importorskip("cupy")
    x = data(4, 8).cuda()
    for take in (cupy.asarray, cupy.from_dlpack):
        array = take(x)
        assert array.data.ptr == x.data_ptr()
        for give in (torch.as_tensor, torch.from_dlpack):
            give(array[1]).add_(1)
    torch.testing.assert_close(x[1].cpu(), data(4, 8)[1] + 4)
