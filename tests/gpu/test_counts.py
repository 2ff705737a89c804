"""A warm step asks no more of the GPU than on the stock device. It needs no values."""

import functools
import json
from pathlib import Path

import pytest
from helpers import run

from torch_unimem.bench.probes.steps import STEPS


@functools.cache
def counts(device):
    done = run(Path(__file__).with_name("counted_steps.py"), device)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", [*STEPS, "hugging_face_decode", "hugging_face_training"])
def test_a_step_is_level_with_stock(name):
    stock, ours = counts("cuda")[name], counts("unimem")[name]
    print(f"{name}\n  stock:  {stock}\n  unimem: {ours}")
    assert 0 < 0.9 * stock["kernels"] <= ours["kernels"] <= 1.05 * stock["kernels"]
    assert ours["waits"] <= stock["waits"] + 2
    assert ours["copied bytes"] <= stock["copied bytes"]
    assert ours["on the CPU"] == []
