"""Work that is larger than a GPU's own memory gives the values that it gives where it fits."""

import contextlib
import copy
import io
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_gpu
import torch
from gpu_helpers import assert_close, fall_behind, has_own_memory, room_for
from helpers import U, assert_same, data, run_script
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_unimem import audit

pytestmark = [
    pytest.mark.skipif(not has_own_memory(), reason="the GPU uses the host's memory"),
    pytest.mark.filterwarnings("ignore:About .* do not fit"),
]
simulated = pytest.mark.skipif(not simulated_gpu.MODE, reason="it describes another machine")


class Block(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
        self.adapter = nn.Sequential(nn.Linear(width, rank), nn.Linear(rank, width))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) + self.adapter(x)


def network(depth=12, width=64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block(width, 2) for _ in range(depth)))


def bytes_of(*models):
    return sum(weight.nbytes for model in models for weight in model.parameters())


def fine_tune(device, is_lora, steps, saved=None, **options):
    model = network()
    for name, weight in model.named_parameters():
        weight.requires_grad_(not is_lora or "adapter" in name)
    trained = [weight for weight in model.to(device).parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, eps=1e-4, **options)
    if saved:
        for holder, state in zip((model, optimizer), torch.load(io.BytesIO(saved)), strict=True):
            holder.load_state_dict(state)
    for step in steps:
        x = data(8, 64, seed=step).to(device)
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        x.square().mean().backward()
        fall_behind()
        optimizer.step(), optimizer.zero_grad()
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    return torch.cat([weight.detach().flatten() for weight in trained]), file.getvalue()


@pytest.mark.parametrize(
    ("is_lora", "share", "options"),
    [
        (True, 0.7, {}),
        (False, 2.2, {}),
        (False, 2.2, {"fused": True}),
        (False, 0.8, {"foreach": True}),
    ],
)
def test_a_fine_tune_that_is_saved_and_resumed_gives_the_cpus_weights(is_lora, share, options):
    with room_for(share * bytes_of(network())), audit() as report:
        _, saved = fine_tune(U, is_lora, range(2), **options)
        weights, _ = fine_tune(U, is_lora, range(2, 4), saved, **options)
    assert any("making room" in reason for reason in report.traffic)
    assert_close(weights, fine_tune("cpu", is_lora, range(4), **options)[0], 1e-4)


def test_models_that_take_turns_give_the_cpus_values():
    def pictures(device):
        encoder, denoiser, decoder = (model.to(device) for model in copy.deepcopy(models))
        for seed in range(3):
            x = encoder(data(4, 64, seed=seed).to(device))
            for _ in range(4):
                x = denoiser(x).tanh()
            yield decoder(x.repeat(40, 1))

    models = [network(depth, seed=depth).requires_grad_(False) for depth in (6, 12, 2)]
    with room_for(1.2 * bytes_of(models[1])), audit() as report:
        found = list(pictures(U))
    assert bytes_of(*models) < report.uploaded_bytes < 3 * bytes_of(*models)
    for picture, expected in zip(found, pictures("cpu"), strict=True):
        assert_close(picture, expected)


@pytest.mark.parametrize("way", ["rows", "views"])
def test_only_the_chosen_experts_cross_the_link(way):
    def token(layers, x, chosen):
        for experts in layers:
            picked = (
                experts[chosen.to(x.device)]
                if way == "rows"
                else [experts[i] for i in chosen.tolist()]
            )
            x = sum(x @ weight for weight in picked).tanh()
        return x

    layers = [data(512, 128, 128, seed=seed) / 11 for seed in range(2)]
    moved, active = [experts.clone().to(U) for experts in layers], 2 * 4 * layers[0][0].nbytes
    with room_for(layers[0].nbytes * 1.3):
        for seed in range(3):
            x, chosen = data(1, 128, seed=seed), torch.arange(4) * 100 + seed
            with audit() as report:
                found = token(moved, x.clone().to(U), chosen.clone())
            assert active <= sum(report.traffic.values()) < 1.1 * active
            assert_close(found, token(layers, x, chosen))


def test_weights_that_were_cast_on_the_gpu_stream_with_no_download():
    reference = network(30).requires_grad_(False).double()
    with room_for(0.7 * bytes_of(reference)):
        model, x = network(30).requires_grad_(False).to(U).double(), data(4, 64).double().to(U)
        for _ in range(5):
            with audit() as report:
                found = model(x)
    assert report.uploaded_bytes < 0.4 * bytes_of(reference)
    assert (report.downloaded_bytes, report.waits) == (0, 0)
    assert_close(found, reference(data(4, 64).double()))


def test_an_op_over_lists_that_do_not_fit_runs_on_the_gpu_in_chunks():
    moved = [data(1024, seed=seed).to(U) for seed in range(200)]
    with room_for(64 * 4096), audit() as report:
        doubled = torch._foreach_mul(moved, list(range(200)))
        torch._foreach_add_(doubled, 1)
    assert report.in_place_bytes == 0
    assert_same(torch.stack(doubled), torch.stack([data(1024, seed=n) * n + 1 for n in range(200)]))


WAKER = """
import threading, time
def wake():
    while True: time.sleep(3e-4)
for _ in range(8): threading.Thread(target=wake).start()
"""


def test_threads_that_are_interrupted_anywhere_lose_no_write_to_each_others_evictions():
    def work(seed):
        choose = random.Random(seed)
        rows = [torch.zeros(choose.randrange(1, 40_000)).to(U) for _ in range(40)]
        counts = [0] * len(rows)
        for _ in range(400):
            chosen = choose.sample(range(len(rows)), choose.choice([1, 10]))
            torch._foreach_add_([rows[n] for n in chosen], 1)
            counts = [count + (n in chosen) for n, count in enumerate(counts)]
        return [row.cpu().unique().tolist() for row in rows], [[count] for count in counts]

    with subprocess.Popen([sys.executable, "-c", WAKER]) as waker:  # Each waking takes a core.
        try:
            with room_for(2**21), ThreadPoolExecutor(4) as threads:
                found, expected = zip(*threads.map(work, range(4)), strict=True)
        finally:
            waker.kill()
    assert found == expected


def test_lists_that_the_op_refuses_are_left_alone_in_chunks_too():
    with room_for(64 * 4096):
        lists = [[torch.ones(1024, device=U) for _ in range(40)] for _ in range(3)]
        with pytest.raises(RuntimeError, match="length"):
            torch._foreach_addcmul_(*lists, torch.ones(30))
    assert_same(torch.stack(lists[0]), torch.ones(40, 1024))


def test_a_fused_op_gets_lists_whole_if_it_would_refuse_their_layouts():
    def square():
        return torch.ones(32, 32, device=U)

    def launches(*last):
        weights, gradients = ([*(square() for _ in range(79)), one] for one in last)
        options = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0) | {"lr": 1.0}
        options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
        with audit() as report, contextlib.suppress(RuntimeError):  # Only a real GPU refuses.
            torch._fused_sgd_(weights, gradients, [], **options)
        return report.launches

    with room_for(64 * 4096):
        assert launches(square(), square()) > 1
        assert launches(square(), square().T) <= 1
        assert launches(square()[:, ::2], square()[:, ::2]) <= 1


def test_empty_cache_gives_back_the_slabs_that_small_tensors_are_left_in():
    torch.unimem.empty_cache()
    before = torch.cuda.memory_allocated()
    with room_for(2**25):
        pairs = [
            (torch.ones(2**18, device=U), torch.full((2**12,), n, device=U)) for n in range(48)
        ]
        kept = [small for _, small in pairs]
        del pairs
        torch.unimem.empty_cache()
        assert torch.cuda.memory_allocated() - before < 2**22
    assert [small[-1].item() for small in kept] == list(range(48))


def test_free_memory_counts_weights_that_have_only_been_moved():
    torch.ones(1, device=U).item(), torch.unimem.empty_cache()
    before = torch.unimem.mem_get_info()[0]
    moved = torch.empty(2**24).to(U)
    assert before - torch.unimem.mem_get_info()[0] >= moved.nbytes * 0.9


def test_the_stock_device_gets_memory_back_from_a_model_that_streams():
    found = run_script(
        """
        weights = [torch.full((2**20,), float(n)).to("unimem") for n in range(80)]
        kept = [weight[:256] + 1 for weight in weights]
        total = lambda: sum(weight.max().item() for weight in weights)
        first = total(), total()
        native = torch.empty(2**27, dtype=torch.uint8, device="cuda")
        print(json.dumps([*first, total(), sum(row[0].item() for row in kept)]))
        """,
        {"SIMULATED_GPU_MEMORY_MIB": "256"},
    )
    assert found == [3160, 3160, 3160, 3240]
