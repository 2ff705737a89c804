"""What programs use of CUDA beside its ops."""

import pytest
import torch
from helpers import assert_same, data, run_script


@pytest.mark.parametrize("way", ["copy_", "to"])
def test_a_graph_replays_its_copies_from_and_to_pinned_memory(way):
    staged, back = data(8).pin_memory(), torch.zeros(8).pin_memory()
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if way == "copy_":
            back.copy_(x.copy_(staged, non_blocking=True) * 2, non_blocking=True)
        else:
            back = (staged.cuda(non_blocking=True) * 2).to("cpu", non_blocking=True)
    for seed in (1, 2):
        earlier = staged.cuda()
        staged.copy_(data(8, seed=seed)), graph.replay(), torch.cuda.synchronize()
        assert torch.equal(back, data(8, seed=seed) * 2)
        assert_same(earlier, data(8, seed=seed - 1))


@pytest.mark.parametrize("option", ["enable_timing", "interprocess", "external"])
def test_an_event_has_cudas_handle(option):
    event, side = torch.cuda.streams.Event(**{option: True}), torch.cuda.streams.Stream()
    assert event.cuda_event == 0
    with torch.cuda.stream(side):
        doubled = data(8).cuda() * 2
        side.record_event(event)
    handle, _ = event.cuda_event, side.record_event(event)
    assert event.cuda_event == event._as_parameter_.value == handle != 0
    torch.cuda.current_stream().wait_event(event), event.wait(side), event.synchronize()
    assert event.query()
    assert isinstance(event, torch.cuda.Event)
    assert_same(doubled, data(8) * 2)


def test_the_default_tensor_type_may_be_cudas():
    assert run_script("""
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        torch.optim.SGD([torch.ones(2)])  # It imports the compiler.
        made = [torch.ones(2).is_cuda, torch.Tensor(2).is_cuda]
        torch.set_default_tensor_type(torch.FloatTensor)
        print(json.dumps([*made, torch.ones(2).is_cuda]))
    """) == [True, True, False]


def test_another_kind_of_gpu_does_not_answer():
    with pytest.raises((RuntimeError, AttributeError)):
        torch.mps.current_allocated_memory()
    torch.mps.empty_cache()


def test_a_second_gpu_and_a_foreign_stream_are_refused_with_the_remedy():
    with pytest.raises(RuntimeError, match="torchrun, or run without"):
        torch.ones(1).to("cuda:7")
    with pytest.raises(ValueError, match="cuda_stream"):
        torch.cuda.set_stream(torch.cuda.ExternalStream(64))
