"""Random allocations, frees and changes of policy, checked against a dictionary after each step."""

import itertools
import random

import torch

import torch_unimem


def check(live, peaks):
    segments = torch.unimem.memory_snapshot()
    held = {}
    for segment in segments:
        blocks = segment["blocks"]
        held |= {b["address"]: b["requested_size"] for b in blocks if b["requested_size"]}
        for pair in itertools.pairwise(blocks):  # Only the smallest free blocks wait unmerged.
            assert any(b["requested_size"] or b["size"] <= 16384 for b in pair)
    assert held == {t.data_ptr(): t.numel() for t, _ in live}
    spans = sorted((t.data_ptr(), t.data_ptr() + t.numel()) for t, _ in live)
    assert all(a[1] <= b[0] and b[0] % 256 == 0 for a, b in itertools.pairwise(spans))
    for index in range(2):
        stats = torch.unimem.memory_stats(index)
        sizes = [t.numel() for t, _ in live if t.device.index == index]
        rounded = sum(-(-size // 256) * 256 for size in sizes)
        peaks[index] = max(peaks[index], rounded)
        ours = [s["total_size"] for s in segments if s["device"] == index]
        expected = {
            "allocation.all.current": len(sizes),
            "requested_bytes.all.current": sum(sizes),
            "allocated_bytes.all.current": rounded,
            "allocated_bytes.all.peak": peaks[index],
            "segment.all.current": len(ours),
            "reserved_bytes.all.current": sum(ours),
        }
        assert {key: stats[key] for key in expected} == expected


def free(tensor, mark):
    """Its bytes must have survived whatever happened to its neighbours."""
    assert (tensor.cpu().numpy()[::61] == mark).all()


def play(seed):
    rng, live, peaks = random.Random(seed), [], [0, 0]
    usual = [int(2 ** rng.uniform(16, 25)) for _ in range(3)]
    for index in range(2):
        torch.unimem.reset_peak_memory_stats(index)
    for step in range(400):
        roll = rng.random()
        if roll < 0.5:
            shape, device = int(2 ** rng.uniform(0, 25)), f"unimem:{rng.randrange(2)}"
            if seed >= 8 and rng.random() < 0.8:
                shape = rng.choice(usual)
            live.append((torch.empty(shape, dtype=torch.uint8, device=device), step % 255 + 1))
            live[-1][0].fill_(live[-1][1])
        elif roll < 0.93 and live:
            free(*live.pop(rng.randrange(len(live))))
        elif roll < 0.96:
            torch_unimem.set_flags(pages=rng.choice(["huge_first", "normal_only"]))
        elif roll < 0.98:
            torch.unimem.reserve(rng.randrange(2**24), rng.randrange(2))
        else:
            torch.unimem.empty_cache()
        check(live, peaks)
    while live:
        free(*live.pop())
    torch.unimem.empty_cache()
    assert torch.unimem.memory_snapshot() == []


for seed in range(14):
    play(seed)
