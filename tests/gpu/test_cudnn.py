"""The routes that an H100 takes by default: cuDNN's attention, batch norm and convolutions."""

import copy

import pytest
import simulated_gpu
import torch
import torch.nn.functional as F
from gpu_helpers import HARDWARE, assert_close
from helpers import U, data
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_unimem import audit

is_hopper = HARDWARE and not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)
pytestmark = pytest.mark.skipif(
    not is_hopper and simulated_gpu.MACHINE != "hopper", reason="it needs an sm_90 with cuDNN"
)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_takes_cudnn_in_both_directions(is_causal):
    def outcome(device, dtype):
        x = data(2, 4, 64, 64, dtype=torch.half).to(device, dtype).requires_grad_()
        result = F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)
        result.sum().backward()
        return result.detach().float(), x.grad.float()

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), audit(trace=True) as report:
        found = outcome(U, torch.half)
    assert "aten::_scaled_dot_product_cudnn_attention_backward" in {op.op for op in report.ops}
    for ours, theirs in zip(found, outcome("cpu", torch.float), strict=True):
        assert_close(ours, theirs, 2e-2)


def test_batch_norm_takes_cudnn_and_keeps_its_statistics_from_the_source():
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    model = copy.deepcopy(twin)
    source = model[1].running_mean
    with audit(trace=True) as report:
        model.to(U)(data(4, 3, 9, 9).to(U)).sin().sum().backward()
    twin(data(4, 3, 9, 9)).sin().sum().backward()
    assert "aten::cudnn_batch_norm_backward" in {op.op for op in report.ops}
    assert_close(model[0].weight.grad, twin[0].weight.grad)
    assert_close(model[1].running_mean, twin[1].running_mean)
    assert (source.count_nonzero(), report.fallbacks) == (0, {})
