"""Programs that count on a move being a copy: right under cow, and warned of by default."""

import warnings

import numpy as np
import pytest
import torch
from helpers import U, assert_same, data, run, run_script
from torch import nn

from torch_unimem import SharedWriteWarning, flags, lend


def fit(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    model(data(3, 2).to(U)).square().sum().backward()
    optimizer.step()


def layer():
    torch.manual_seed(0)
    return nn.Linear(2, 2)


def snapshot_of_the_weights():
    model = layer().to(U)
    kept = model.weight.detach().cpu()
    fit(model)
    return kept


def state_from_before_the_move():
    model = layer()
    kept = model.state_dict()
    fit(model.to(U))
    return kept["bias"]


def two_moves_of_a_source_that_is_gone():
    source = data(3)
    first, second = source.to(U), source.to(U)
    del source
    torch._foreach_add_([first], 1)
    return second


def round_trip():
    u = torch.zeros(3, device=U)
    u.cpu().to(U).add_(1)
    return u


def refilled_buffer():
    buffer = torch.zeros(2)
    earlier = buffer.to(U)
    buffer[0] = 5
    return earlier * 2


def refilled_buffer_read_on_the_host():
    buffer = torch.zeros(2)
    earlier = buffer.to(U)
    buffer.copy_(data(2))
    return earlier.cpu()


def host_write_after_a_device_write():
    u = torch.zeros(2, 2, device=U)
    row = u[0].cpu()
    u[1] += 1
    row += 5
    return u.sum(0)


def host_write_through_data():
    model = layer().to(U)
    model.weight.data.cpu().zero_()
    return model(data(1, 2).to(U))


def host_write_read_by_an_rnn():
    torch.manual_seed(0)
    steps = data(2, 2)
    moved = steps.to(U)
    steps.zero_()
    return nn.GRU(2, 2).to(U)(moved)[0]


def slice_of_a_dataset():
    dataset = data(4, 2)
    torch.neg(dataset[:1].to(U), out=dataset[2:3].to(U))
    return dataset


def array_from_numpy():
    array = np.ones(3)
    torch.from_numpy(array).to(U).mul_(2)
    return torch.tensor(array)


def expanded_row():
    rows = data(2).expand(3, 2).to(U)
    rows[0] = 0
    return rows


def overlapping_windows():
    windows = data(4).unfold(0, 2, 1).to(U)
    windows[0] = 0
    return windows


def lent_to_a_kernel():
    source = data(2)
    with lend(source.to(U)) as (native,):
        native.zero_()
    return source


def running_statistics():
    norm = nn.BatchNorm1d(2)
    mean = norm.running_mean
    norm.to(U)(data(3, 2).to(U))
    return mean


def host_write_by_a_source_that_is_gone():
    x = torch.zeros(2)
    x.to(U)  # An earlier move, whose result is gone too.
    u = x.to(U)
    x += 1
    del x
    return u * 2


def host_write_between_two_moves():
    x = torch.zeros(2)
    first = x.to(U)
    x += 1
    return x.to(U) + first


def host_write_before_the_first_use():
    x = torch.zeros(2)
    u = x.to(U)
    x += 1
    del x
    return u * 2


def host_write_read_as_a_number():
    x = torch.zeros(())
    u = x.to(U)
    x += 1
    return torch.tensor(u.item())


def expanded_row_written_after_a_read():
    rows = data(2).expand(3, 2).to(U)
    rows[0] = rows.sum()
    return rows


def host_write_of_sparse_values():
    x = torch.eye(2).to_sparse()
    u = x.to(U)
    x.values().mul_(2)
    return u.neg().to_dense()


IDIOMS = [
    host_write_of_sparse_values,
    host_write_before_the_first_use,
    host_write_read_as_a_number,
    expanded_row_written_after_a_read,
    host_write_by_a_source_that_is_gone,
    host_write_between_two_moves,
    snapshot_of_the_weights,
    state_from_before_the_move,
    two_moves_of_a_source_that_is_gone,
    round_trip,
    refilled_buffer,
    refilled_buffer_read_on_the_host,
    host_write_after_a_device_write,
    host_write_through_data,
    host_write_read_by_an_rnn,
    slice_of_a_dataset,
    array_from_numpy,
    expanded_row,
    overlapping_windows,
    lent_to_a_kernel,
    running_statistics,
]


def outcome(program, **values):
    with warnings.catch_warnings(record=True) as seen, flags(**values):
        warnings.simplefilter("always")
        result = program().tolist()
    return result, [w for w in seen if w.category is SharedWriteWarning]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_warns_by_default_and_is_right_under_cow(idiom):
    discrete, _ = outcome(idiom, transfer="copy")
    shared, seen = outcome(idiom)
    assert shared != discrete
    assert {warning.filename for warning in seen} == {__file__}
    assert 'transfer="cow"' in str(seen[0].message)
    assert outcome(idiom, transfer="cow") == (discrete, [])
    assert bool(outcome(idiom, transfer="share")[1]) == (idiom is snapshot_of_the_weights)


def training():
    model = nn.Sequential(layer(), nn.BatchNorm1d(2), nn.ReLU(inplace=True)).to(U)
    optimizer, log = torch.optim.Adam(model.parameters(), foreach=True), []
    for batch in data(12, 2).split(4):
        loss = model(batch.to(U)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        log += [loss.detach().cpu(), model[0].bias.detach().cpu().norm()]
    return torch.stack(log)


def buffer_refilled_after_its_use():
    buffer, total = torch.empty(2), torch.zeros(2, device=U)
    for step in range(3):
        total += buffer.fill_(step).to(U)
    return total


def disjoint_halves():
    source = data(4)
    first, second = source[:2].to(U), source[2:].to(U)
    del source
    first.add_(1).mul_(2)
    return first + second


def source_that_only_autograd_holds():
    return layer()(data(3, 2)).to(U).add_(1).relu_()


def result_reshaped_after_its_source_is_gone():
    return data(2, 3).to(U).unsqueeze_(0) + 1


def source_deleted_after_asking_for_the_accelerator():
    source = data(2)
    moved = source.to(U)
    torch.accelerator.is_available()
    del source
    return moved.add_(1)


def source_reshaped_in_place():
    source = data(2, 3)
    moved = source.to(U)
    source.t_().unsqueeze_(0)
    return moved * 2


@pytest.mark.parametrize(
    "program",
    [
        training,
        buffer_refilled_after_its_use,
        disjoint_halves,
        source_that_only_autograd_holds,
        result_reshaped_after_its_source_is_gone,
        source_deleted_after_asking_for_the_accelerator,
        source_reshaped_in_place,
    ],
)
def test_a_write_that_nobody_can_see_is_silent(program):
    assert outcome(program) == outcome(program, transfer="copy")


def test_one_line_warns_once_however_many_ops_it_calls():
    script = (
        "import torch, torch_unimem\n"
        "for _ in range(3):\n"
        "    model = torch.nn.Linear(2, 2); kept = model.state_dict(); model.to('unimem')\n"
        "    model.weight.data.mul_(2); model.bias.data.add_(1)\n"
    )
    said = run("-c", script).stderr
    assert (said.count("SharedWriteWarning"), said.count("<string>:4: ")) == (1, 1)


def test_many_views_on_either_side_stay_cheap():
    """Each of these loops would take many minutes if a step cost as much as all before it."""
    leaf = torch.ones(30_001, requires_grad=True)
    rest = leaf.to(U)
    for _ in range(15_000):
        rest = rest[1:].split([1, len(rest) - 2])[1]
    rest.sum().backward()
    assert leaf.grad.nonzero().tolist() == [[30_000]]
    table = torch.zeros(60_000, 1, device=U)
    rows = [row.add_(1).cpu() for row in table]
    assert_same(torch.stack(rows), torch.ones(60_000, 1), device="cpu")


def test_autocast_widens_to_a_cpu_operand():
    with torch.autocast(U, torch.bfloat16):
        joined = torch.stack([torch.ones(2, dtype=torch.bfloat16, device=U), data(2)])
    assert_same(joined, torch.stack([torch.ones(2), data(2)]))


@pytest.mark.parametrize("transfer", ["share", "cow", "copy"])
def test_a_cast_in_inference_mode_keeps_weights_tied(transfer):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    with flags(transfer=transfer), torch.inference_mode():
        nn.Sequential(first, second).to(U).bfloat16()
    assert second.weight is first.weight
    assert first.weight.dtype == torch.bfloat16


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="macOS does not enforce RLIMIT_AS")
@pytest.mark.parametrize("make", ["torch.empty(99).to(U)", "torch.empty(99, device=U).cpu()"])
def test_many_small_moves_under_rlimit_as_end_in_an_exception(make):
    body = f"""
        import psutil, resource
        torch.set_num_threads(1)
        U, kept = "unimem", []
        room = psutil.Process().memory_info().vms + 48 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        try:
            while True:
                kept.append({make})
        except (MemoryError, RuntimeError):
            kept.clear()
        print(torch.ones(3).to(U).sum().item())
    """
    assert run_script(body) == 3
