import pytest
from helpers import run, run_script

THREE = {"TORCH_UNIMEM_DEVICES": "3"}


def test_a_peer_move_is_a_retag_and_a_copy_lands_on_the_target():
    report = run_script(
        """
        m = torch.unimem
        u = torch.arange(1024.0, device="unimem:2")
        peer, copy = u.to("unimem:1"), u.to("unimem:0", copy=True)
        peer[0] = 7
        with m.device(1):
            current = torch.ones(1, device="unimem").device
        print(json.dumps([
            [m.device_count(), torch.accelerator.device_count(), m.can_device_access_peer(0, 2)],
            [str(t) for t in (peer.device, (peer + u).device, current)],
            [u[0].item(), copy[0].item(), copy[5].item()],
            [m.memory_allocated(i) for i in range(3)],
        ]))
        """,
        THREE,
    )
    assert report == [[3, 3, True], ["unimem:1"] * 3, [0, 0, 5], [4096] * 3]


def test_a_slice_of_a_shared_storage_counts_on_the_device_that_holds_it():
    report = run_script(
        """
        u = torch_unimem.share(torch.empty(1024, device="unimem:0"), "unimem:1")
        sliced = torch.empty(0, device=u.device).set_(u.untyped_storage()[:4096])
        back = torch_unimem.share(sliced, "unimem:0")
        print(json.dumps([torch.unimem.memory_allocated(i) for i in range(3)]))
        """,
        THREE,
    )
    assert report == [4096, 4096, 0]


def test_a_model_trains_across_devices():
    ours, theirs = run_script(
        """
        def gradients(*devices):
            torch.manual_seed(0)
            layers = [torch.nn.Linear(4, 4).to(device) for device in devices]
            x = torch.randn(3, 4)
            for layer, device in zip(layers, devices):
                x = layer(x.to(device)).tanh()
            x.sum().backward()
            assert all(l.weight.grad.device == l.weight.device for l in layers)
            return [layer.weight.grad.tolist() for layer in layers]
        print(json.dumps([gradients("unimem:0", "unimem:2", "unimem:1"), gradients(*["cpu"] * 3)]))
        """,
        THREE,
    )
    assert ours == theirs


def test_each_of_torchruns_ranks_has_a_device():
    assert run_script("print(torch.unimem.device_count())", {"LOCAL_WORLD_SIZE": "48"}) == 48


@pytest.mark.parametrize("value", ["0", "two", "2x", "1000"])
def test_a_bad_device_count_is_named(value):
    done = run("-c", "import torch_unimem", env={"TORCH_UNIMEM_DEVICES": value})
    assert f"'{value}' for TORCH_UNIMEM_DEVICES. The choices are: 1 to 64" in done.stderr
