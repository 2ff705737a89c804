"""The guard, hooks, generators and pinned memory that ordinary programs use."""

import copy
import pickle

import pytest
import torch
from helpers import U, assert_same, data, run, run_script
from torch.utils.data import DataLoader, TensorDataset


def test_importing_changes_no_cpu_result():
    program = """
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout(0.3)
        )
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            x = torch.randn(4, 2, 8, 8, dtype=torch.float64).to("cpu", torch.float32)
            model(x).square().mean().backward()
            optimizer.step()
        print(json.dumps([p.flatten().tolist() for p in model.state_dict().values()]))
    """
    assert run_script(program) == run_script(program, backend=False)


def test_nothing_autoloads_and_the_import_is_silent():
    assert run_script("print(json.dumps(hasattr(torch, 'unimem')))", backend=False) is False
    done = run("-W", "error", "-c", "import torch_unimem")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.unimem.manual_seed])
@pytest.mark.usefixtures("cpu_stream")
def test_with_random_cpu_the_default_generator_shares_the_cpus_stream(seed):
    torch.manual_seed(5)
    expected = [torch.randn(20), torch.rand(3), torch.randperm(9)]
    seed(5)
    assert_same(torch.randn(20, device=U), expected[0])
    assert_same(torch.rand(3), expected[1], device="cpu")
    assert_same(torch.randperm(9, device=U), expected[2])
    assert torch.unimem.initial_seed() == 5


def test_a_generator_replays_copies_and_pickles():
    generator, reference = torch.Generator(U).manual_seed(8), torch.Generator().manual_seed(8)
    assert generator.device == torch.device(U, 0)
    assert_same(torch.rand(4, generator=generator, device=U), torch.rand(4, generator=reference))
    twins = [
        torch.Generator(U).set_state(generator.get_state()),
        generator.clone_state(),
        copy.deepcopy(generator),
        pickle.loads(pickle.dumps(generator)),
    ]
    expected = torch.randn(4, generator=reference)
    for twin in (generator, *twins):
        assert_same(torch.empty(4, device=U).normal_(generator=twin), expected)


def test_fork_rng_restores_the_stream():
    torch.manual_seed(2)
    expected = torch.rand(3, device=U).cpu()
    torch.manual_seed(2)
    with torch.random.fork_rng(device_type=U):
        torch.rand(100, device=U)
    assert_same(torch.rand(3, device=U), expected)


def test_pinned_tensors_are_cpu_tensors_that_say_so():
    for pinned in (data(64).pin_memory(), torch.empty(64, pin_memory=True).copy_(data(64))):
        assert pinned.is_pinned()
        assert torch.from_numpy(pinned.numpy()[8:]).is_pinned()
        assert_same(pinned, data(64), device="cpu")
    assert not data(64).is_pinned()
    assert not torch.ones(64, device=U).cpu().is_pinned()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_its_batches(workers):
    loader = DataLoader(TensorDataset(data(6, 2)), 2, pin_memory=True, num_workers=workers)
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert_same(torch.cat([batch.to(U, non_blocking=True) for batch in batches]), data(6, 2))


def test_a_storage_shrinks_to_nothing_and_grows_again():
    u = torch.ones(8, device=U)
    u.untyped_storage().resize_(0)
    assert u.untyped_storage().nbytes() == 0
    u.untyped_storage().resize_(32)
    assert_same(u.fill_(3), torch.full((8,), 3.0))


def test_printing_names_the_device():
    assert repr(torch.tensor([1.5, 2.0], device=U)) == "tensor([1.5000, 2.0000], device='unimem:0')"


DRAWS = {
    "factory": lambda: torch.randn(50, device=U),
    "in place": lambda: torch.empty(50, device=U).uniform_(),
    "randperm": lambda: torch.randperm(50, device=U),
    "dropout": lambda: torch.dropout(torch.ones(50, device=U), 0.5, True),
    "no generator argument": lambda: torch.native_dropout(torch.ones(50, device=U), 0.5, True)[0],
    "feature dropout": lambda: torch.feature_dropout(torch.ones(5, 50, device=U), 0.5, True),
    "RNN": lambda: torch.rnn_tanh(
        torch.ones(9, 1, 4, device=U),
        torch.ones(2, 1, 4, device=U),
        [torch.eye(4, device=U)] * 4,
        *(False, 2, 0.5, True, False, False),
    )[0],
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_device_has_a_stream_of_its_own(draw):
    torch.manual_seed(5)
    state = torch.get_rng_state()
    first, second = draw(), draw()
    assert not torch.equal(first, second)
    torch.unimem.manual_seed(6)
    assert not torch.equal(draw(), first)
    assert torch.equal(torch.get_rng_state(), state)
    torch.unimem.manual_seed(5)
    torch.rand(7)
    assert torch.unimem.initial_seed() == 5
    assert_same(draw(), first.cpu())


def test_one_seed_gives_the_host_and_the_device_different_numbers():
    torch.manual_seed(0)
    assert not torch.equal(torch.rand(9), torch.rand(9, device=U).cpu())


def test_a_gpus_state_seeds_the_cpu_engine_and_a_broken_one_is_refused():
    def drawn(offset):
        torch.unimem.set_rng_state(torch.tensor([7, offset]).view(torch.uint8))
        return torch.rand(4, device=U).tolist()

    assert drawn(0) == drawn(0) != drawn(4)
    with pytest.raises(RuntimeError, match="manual_seed"):
        torch.unimem.set_rng_state(torch.zeros(5, dtype=torch.uint8))
