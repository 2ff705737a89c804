"""The `random` flag."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from gpu_helpers import assert_close, on_device
from helpers import U, assert_same, data
from torch.utils.checkpoint import checkpoint

from torch_unimem import audit, set_flags

DRAWS = {
    "randn": lambda x: torch.randn_like(x),
    "randint": lambda x: torch.randint(100, (9,), device=x.device),
    "dropout": lambda x: F.dropout(x, 0.5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "rnn": lambda x: torch.nn.GRU(8, 8, 2, dropout=0.5).to(x.device)(x[0])[0].detach(),
}


def draw(count=64, **options):
    return torch.rand(count, device=U, **options).tolist()


@pytest.mark.parametrize("op", DRAWS.values(), ids=DRAWS)
@pytest.mark.usefixtures("cpu_stream")
def test_with_random_cpu_a_seed_gives_the_cpus_numbers(op):
    torch.manual_seed(1)
    result = op(on_device(2, 2, 8, 8))
    torch.manual_seed(1)
    assert_close(result, op(data(2, 2, 8, 8)))


@pytest.mark.parametrize("op", DRAWS.values(), ids=DRAWS)
def test_on_the_engine_a_seed_gives_the_gpus_numbers(op):
    u = on_device(2, 2, 8, 8)
    torch.manual_seed(1)
    with audit() as report:
        result = op(u)
    assert report.fallbacks == {}
    torch.manual_seed(1)
    assert_close(result, op(data(2, 2, 8, 8).cuda()).cpu())


def test_seeding_and_drawing_leave_the_cpus_stream_alone():
    before = torch.get_rng_state()
    torch.unimem.manual_seed(5)
    first, second = draw(), draw()
    torch.unimem.manual_seed(5)
    assert draw() == first != second
    assert torch.unimem.initial_seed() == 5
    assert torch.equal(torch.get_rng_state(), before)


def test_states_and_fork_rng():
    state = torch.unimem.get_rng_state()
    with torch.random.fork_rng(device_type=U):
        first = draw()
    assert draw() == first != draw()
    torch.unimem.set_rng_state(state)
    assert draw() == first


def test_a_state_from_either_engine_can_be_restored_on_the_other():
    of_gpu = torch.unimem.get_rng_state()
    with torch.unimem.flags(engine="cpu"):
        torch.unimem.set_rng_state(of_gpu)
        of_cpu_engine, first = torch.unimem.get_rng_state(), draw()
    torch.unimem.set_rng_state(of_cpu_engine)
    with torch.unimem.flags(engine="cpu"):
        assert draw() == first


def test_a_generator_has_a_stream_of_its_own():
    generator, default = torch.Generator(U).manual_seed(3), torch.unimem.get_rng_state()
    with audit() as report:
        first = draw(generator=generator)
    assert report.fallbacks == {}
    assert (
        first
        == torch.rand(64, device="cuda", generator=torch.Generator("cuda").manual_seed(3)).tolist()
    )
    twins = [
        generator.clone_state(),
        pickle.loads(pickle.dumps(generator)),
        copy.deepcopy(generator),
    ]
    second = draw(generator=generator)
    assert [draw(generator=twin) for twin in twins] == [second] * 3 != [first] * 3
    assert draw(generator=generator.manual_seed(3)) == first
    assert torch.equal(torch.unimem.get_rng_state(), default)


def test_a_cpu_generator_still_gives_its_numbers():
    result = torch.randn(300, device=U, generator=torch.Generator().manual_seed(0))
    assert_same(result, data(300))


def test_an_op_that_stays_on_the_cpu_follows_the_engines_state():
    def sparse_draw():
        return torch.ones(2, 4).to_sparse_csr().to(U).normal_().to_dense().tolist()

    state = torch.unimem.get_rng_state()
    first, second = sparse_draw(), sparse_draw()
    torch.unimem.set_rng_state(state)
    assert sparse_draw() == first != second


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("flag", ["cpu", "engine"])
def test_checkpointing_replays_the_draws(reentrant, flag):
    set_flags(random=flag)
    u = torch.ones(256, device=U, requires_grad=True)
    result = checkpoint(lambda x: F.dropout(x, 0.5) * x, u, use_reentrant=reentrant)
    draw()
    result.sum().backward()
    assert set(result.tolist()) == {0, 2}
    assert u.grad.tolist() == (2 * result).tolist()
