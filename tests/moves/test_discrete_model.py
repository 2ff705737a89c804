"""Random programs of moves, views, shape ops, writes and hooks, beside a discrete device's model.

The model is plain CPU code in which a move is `clone()`.
"""

import contextlib
import random

import pytest
import torch
from helpers import U, data
from torch import nn

from torch_unimem import flags

VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.unsqueeze(0),
    lambda t: t.squeeze(),
    lambda t: t[1:] if len(t) > 1 else t,
    lambda t: t[..., -1] if t.dim() > 1 else t,
    lambda t: t.narrow(-1, 0, 1),
    lambda t: t.diagonal() if t.dim() == 2 else t,
]
SHAPES = [
    lambda t: t.transpose_(0, -1),
    lambda t: t.unsqueeze_(0),
    lambda t: t.squeeze_(0) if t.dim() > 1 else t,
    lambda t: t.t_() if t.dim() < 3 else t,
]


def play(seed, move, writes):
    """Return every tensor's values, each leaf's gradient, and what the hooks saw."""
    rng = random.Random(seed)
    leaves = [data(3, 3, seed=n, dtype=torch.float64).requires_grad_() for n in range(2)]
    tensors, hooked = [leaf * 1 for leaf in leaves] + [data(3, 3, dtype=torch.float64)], {}
    actions = ["move", "move", "view", "shape", "hook", "compute"] + ["write"] * writes
    for step in range(rng.randrange(3, 9)):
        t, action = rng.choice(tensors), rng.choice(actions)
        if action == "move":
            tensors.append(move(t))
        elif action == "view" and t.dim():
            tensors.append(rng.choice(VIEWS)(t))
        elif action == "shape" and t.dim():
            rng.choice(SHAPES)(t)
        elif action == "hook" and t.requires_grad:
            _ = t.grad_fn  # torch crashes on a hook for a stale view, on any device.
            t.register_hook(lambda grad, step=step: hooked.setdefault(step, grad.tolist()) and None)
        elif action == "compute":
            tensors.append(t * 2)
        elif action == "write":
            t.mul_(3)
    values = [t.tolist() for t in tensors]
    # Whole weights, so that the order of a sum does not show.
    weighted = [
        (t * torch.arange(1.0, t.numel() + 1).view(t.shape).to(t.device)).sum().cpu()
        for t in tensors
    ]
    sum(weighted).backward()
    return values, [leaf.grad.tolist() for leaf in leaves], hooked


def across(t):
    return t.to(U if t.is_cpu else "cpu")


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("transfer", ["cow", "copy"])
def test_a_program_gives_the_models_result(transfer, writes):
    with flags(transfer=transfer):
        wrong = [n for n in range(1200) if play(n, across, writes) != play(n, torch.clone, writes)]
    assert wrong == []


@pytest.mark.parametrize("reshaped", [0, 1], ids=["source", "result"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_op_leaves_the_other_sides_hooks_and_saved_values_alone(shape, reshaped):
    def gradient(move):
        leaf = data(2, 2).requires_grad_()
        sides = [leaf * 1]
        sides.append(move(sides[0]))
        other = sides[1 - reshaped]
        other.register_hook(lambda grad: grad * 2)
        loss = (other * other[0]).sum()
        shape(sides[reshaped])
        (loss.cpu() + sides[reshaped].flatten()[1].cpu()).backward()
        return leaf.grad.tolist()

    assert gradient(across) == gradient(torch.clone)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.unfold(0, 2, 2),
        lambda t: t.view(1, 2, 2).squeeze((0,)),
        lambda t: t.view(2, 2).t().reshape(2, 2),
    ],
)
def test_a_write_through_a_reshaped_view_has_the_right_gradient(view):
    def gradient(device):
        leaf = torch.ones(4, requires_grad=True)
        moved = (leaf * 1).to(device)
        view(moved).t_().mul_(data(2, 2).to(device))
        moved.sum().backward()
        return leaf.grad.tolist()

    assert gradient(U) == gradient("cpu")


def test_a_shape_op_on_a_saved_tensor_is_still_an_error():
    source = data(2, 2).requires_grad_() * 1
    _moved, loss = source.to(U), source.sin().sum()
    source.t_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_hook_can_be_registered_after_the_source_is_written():
    leaf, seen = torch.ones(2, requires_grad=True), []
    source = leaf * 1
    moved = source.to(U)
    source.mul_(2)
    moved.register_hook(seen.append)
    moved.sum().backward()
    assert (len(seen), leaf.grad.tolist()) == (1, [1, 1])


@pytest.mark.parametrize(
    ("make", "is_a_view"),
    [
        (lambda x: x.to(U), False),
        (lambda x: x[1:].to(U).cpu(), False),
        (lambda x: x.to(U).t_(), False),
        (lambda x: nn.LSTM(2, 2).to(U)(x[None].to(U))[1][1], False),
        (lambda x: x.to(U)[0], True),
    ],
)
def test_only_what_is_a_view_on_a_discrete_device_refuses_to_detach_in_place(make, is_a_view):
    leaf = data(2, 2).requires_grad_()
    with pytest.raises(RuntimeError, match="views") if is_a_view else contextlib.nullcontext():
        assert not make(leaf).detach_().requires_grad
    assert leaf.requires_grad
