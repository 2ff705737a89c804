"""With native moves, a step asks of the GPU what it does after a copy. It needs no values."""

import re

import pytest
import torch
from gpu_helpers import asked_of_the_gpu, assert_the_same_kernels
from test_counts import counts
from torch.utils._python_dispatch import TorchDispatchMode
from writing_ops import check_all

from torch_unimem import _C, set_flags, shares_memory

STEPS = ("decode", "mapped_checkpoint", "gpt_training", "resnet_training", "vit_autocast")
STEPS += ("hugging_face_decode", "hugging_face_training", "new_batches", "cudnn_lstm")
STEPS += ("compiled_decode", "graphed_decode", "captured_decode", "ddp_training")
# The simulated GPU has no cuSOLVER, cuFFT or cuSPARSE.
NEED_OTHER_LIBRARIES = r"^linalg|^fft|^lu|cholesky|svd|qr|inverse|solve|sparse"


@pytest.fixture(autouse=True)
def moving_natively(restore_flags):
    set_flags(native_moves=True, placement="host")
    _C.set_smallest_native_move(1)
    yield
    _C.set_smallest_native_move(2**20)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_the_kernels_and_the_waits_of_one_after_a_copy(name, request):
    chosen = [test for test in request.session.items if test.function is request.function]
    names = tuple(test.callspec.params["name"] for test in chosen)
    stock, ours = sides = [counts(device, names)[name] for device in ("cuda", "native")]
    assert all(isinstance(side, dict) for side in sides), sides
    assert_the_same_kernels(ours, stock)
    assert ours["waits"] <= stock["waits"]
    assert ours["graph launches"] == stock["graph launches"]
    assert ours["moved natively"] > 0 or name == "mapped_checkpoint"  # Its weights are misaligned.


def test_a_move_asks_for_no_copy_kernel_or_wait():
    source = torch.ones(2**22)
    torch.ones(2**22).cuda(), torch.cuda.synchronize()
    with asked_of_the_gpu() as asked:
        result = source.cuda()
    assert shares_memory(source, result)
    assert (asked["copied bytes"], asked["kernels"], asked["waits"]) == (0, 0, 0)


class StraightToTheKernel(TorchDispatchMode):
    """Passes over the kernel in front, as a call from C++ past the dispatcher does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        key = torch._C.DispatchKey.CUDA
        if op._schema.is_mutable and op.has_kernel_for_dispatch_key(key):
            return op._op_dk(key, *args, **kwargs or {})
        return op(*args, **kwargs or {})


def test_the_hook_sees_the_writes_of_cudas_kernels_and_the_schemas_see_the_rest():
    def still_sharing(**options):
        ran, _, sharing = check_all(
            torch.Tensor.cuda, torch.cuda.synchronize, leave_out=NEED_OTHER_LIBRARIES, **options
        )
        assert len(ran) > 380
        return sharing

    change_no_bytes = still_sharing()  # The samples of dropout are not in training.
    assert all(
        re.search("dropout|resize|squeeze|as_strided|^t_|transpose", n) for n in change_no_bytes
    )
    past_the_hook = still_sharing(around=StraightToTheKernel) - change_no_bytes
    assert all(name.startswith("_foreach") for name in past_the_hook)


def test_inductors_kernel_gets_bytes_of_its_own_to_write():
    result = (source := torch.ones(2**12)).cuda()
    torch.compile(lambda x: x.sin_().mul_(2))(result)
    assert not shares_memory(source, result)
