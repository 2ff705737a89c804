"""On a GPU with memory of its own: what is where, what crosses the link, and the values."""

import copy
import gc
import io
import threading

import numpy as np
import pytest
import simulated_gpu
import torch
from gpu_helpers import (
    HAS_WRITE_HOOK,
    asked_of_the_gpu,
    assert_close,
    fall_behind,
    has_own_memory,
    on_device,
    room_for,
)
from helpers import U, assert_same, data, run, run_script
from torch import nn

from torch_unimem import audit, lend, share

pytestmark = [
    pytest.mark.skipif(not has_own_memory(), reason="the GPU uses the host's memory"),
    pytest.mark.filterwarnings("ignore:About .* do not fit"),
]
simulated = pytest.mark.skipif(not simulated_gpu.MODE, reason="it describes another machine")


def on_gpu(kind="gpu"):
    return torch.unimem.memory_stats()[f"{kind}_bytes.all.current"]


def traffic(report):
    return report.uploaded_bytes, report.downloaded_bytes


def test_a_move_is_free_and_operands_whose_sources_live_are_uploaded_once():
    a, b = data(64, 64), data(64, 64, seed=1)
    with audit(forbid_copies=True) as report, asked_of_the_gpu() as asked:
        left, right = a.to(U), b.to(U)
        assert traffic(report) == (0, 0)
        products = [left @ right for _ in range(5)]
    assert traffic(report) == (asked["uploaded"], asked["downloaded"]) == (2 * a.nbytes, 0)
    assert (report.waits, asked["waits"]) == (0, 0)
    assert_close(products[-1], a @ b)


def test_results_are_born_in_torchs_allocator_and_the_statistics_say_so():
    x = data(1024)
    gc.collect()
    before = torch.cuda.memory_allocated(), torch.unimem.memory_allocated(), on_gpu()
    replicas = on_gpu("replica")
    u = x.to(U)
    result = u * 2
    now = torch.cuda.memory_allocated(), torch.unimem.memory_allocated(), on_gpu()
    assert [n - b for n, b in zip(now, before, strict=True)] == [8192] * 3
    assert on_gpu("replica") - replicas == 4096
    assert "On the GPU" in torch.unimem.memory_summary()
    with pytest.raises(ValueError, match="GPU's own memory"):
        torch.unimem.page_size(result)
    del u, result
    assert (torch.cuda.memory_allocated(), torch.unimem.memory_allocated(), on_gpu()) == before


READS = {
    "cpu": (lambda u: u[2].cpu().tolist(), 1200),
    "item": (lambda u: u[2, 1].item(), 4),
    "save": (lambda u: torch.save(u, io.BytesIO()), 12000),
    "numpy": (lambda u: u.cpu().numpy().tolist() if u.is_cpu else u.numpy().tolist(), 12000),
}


@pytest.mark.parametrize(("read", "nbytes"), READS.values(), ids=READS)
def test_the_host_downloads_what_it_reads_once_and_the_gpu_keeps_it(read, nbytes):
    u = on_device(10, 300)
    with audit(trace=True) as report, asked_of_the_gpu() as asked:
        assert read(u) == read(data(10, 300))
    assert (report.downloaded_bytes, asked["downloaded"], asked["waits"]) == (nbytes, nbytes, 1)
    assert "downloaded" in report.table()
    assert_same(u * 2, data(10, 300) * 2)


def test_a_write_takes_the_replica_as_the_copy_and_an_overwrite_uploads_nothing():
    x = data(300)
    with audit(forbid_copies=True, trace=True) as report:
        written, zeroed = x.to(U), x.to(U)
        written + 1, written.mul_(2), zeroed.zero_()
    assert traffic(report) == (1200, 0)
    assert [(op.op, op.uploaded_bytes) for op in report.ops if op.uploaded_bytes] == [
        ("aten::add", 1200)
    ]
    assert_same(written + zeroed, data(300) * 2)
    assert_same(x, data(300), device="cpu")


def test_the_source_of_an_upload_outlives_it():
    fall_behind()
    result = data(300).pin_memory().to(U) * 2
    _filler = [torch.zeros(300).pin_memory() for _ in range(9)]
    assert_same(result, data(300) * 2)


def test_an_overwrite_that_fails_keeps_the_values():
    x = data(300)
    u = x.to(U)
    with pytest.raises(RuntimeError, match="must match"):
        u.copy_(on_device(7))
    assert_same(u, data(300))


def on_the_cpu_engine(x, u):
    with torch.unimem.flags(engine="cpu"):
        u.add_(1)


def lent(x, u):
    with lend(u) as (alias,):
        alias.add_(1)


WRITES = {
    "the cpu engine": on_the_cpu_engine,
    "an array": lambda x, u: np.add(array := u.numpy(), 1, out=array),
    "a shared tensor": lambda x, u: share(u, "cpu").add_(1),
    "DLPack": lambda x, u: torch.from_dlpack(u).add_(1),
    "a copy from the host": lambda x, u: u.copy_(data(300) + 1),
    "lend": lent,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("start", ["replicated", "on the GPU", "migrated"])
def test_no_kernel_reads_a_stale_replica(write, start):
    x = data(300)
    u = x.to(U) if start == "replicated" else on_device(300)
    if start == "migrated":
        u.to_sparse()
    u * 2
    write(x, u)
    assert_same(u * 2, (data(300) + 1) * 2)


@pytest.mark.parametrize("held_by", ["a tensor", "an array"])
def test_shared_bytes_are_uploaded_once_if_we_would_hear_of_a_write(held_by):
    x = data(300)
    writer = x.numpy() if held_by == "an array" else x
    u = share(x)
    with audit() as report:
        u * 2, u * 2, u * 2
    assert report.uploaded_bytes == (1200 if writer is x and HAS_WRITE_HOOK else 3600)
    writer += 1
    assert_same(u * 2, (data(300) + 1) * 2)
    u.mul_(3)
    assert torch.equal(x, (data(300) + 1) * 3)


def test_set_may_grow_a_storage_that_is_on_the_gpu():
    u = on_device(300)
    grown = torch.empty(0, device=U).set_(u.untyped_storage(), 0, (3000,))
    assert_same(grown[:300] * 1, data(300))


def test_a_large_table_is_read_in_place_until_an_upload_would_have_been_cheaper():
    table, rows = data(100, 2**17).to(U), torch.arange(10, device=U)
    with audit() as early:
        found = [nn.functional.embedding(rows, table)[:, :9] for _ in range(9)]
    with audit() as later:
        found += [table[rows][:, :9] for _ in range(9)]
    assert (early.uploaded_bytes, later.uploaded_bytes) == (0, table.nbytes)
    assert_same(torch.stack(found), data(100, 2**17)[:10, :9].expand(18, -1, -1))


LOOKUPS = {
    "small": lambda dataset: dataset[:64].clone().to(U),
    "a small part": lambda dataset: dataset[:64].to(U),
    "a small array": lambda dataset: share(torch.from_numpy(dataset[:64].numpy())),
}


@pytest.mark.parametrize("table", LOOKUPS.values(), ids=LOOKUPS)
def test_a_lookup_pins_no_small_table_and_no_dataset_for_a_small_part(table):
    dataset, rows = torch.arange(2**24).view(-1, 8), torch.tensor([5, 3], device=U)
    with audit() as report:
        found = table(dataset)[rows]
    assert report.registrations == 0
    assert found.tolist() == [list(range(40, 48)), list(range(24, 32))]


PARTS = {
    "rows": lambda t: t[40:50] * 2,
    "two rows": lambda t: t[41] + t[43],
    "a strided corner": lambda t: t[97:, 3::7].neg(),
    "another dtype": lambda t: t.view(torch.int16)[50, 1:] + 1,
    "no row": lambda t: t[100:] + 1,
    "a list": lambda t: torch.cat([t[9], t[8]]),
}


@pytest.mark.parametrize("op", PARTS.values(), ids=PARTS)
def test_an_op_on_an_array_uploads_the_part_that_it_uses_and_pins_nothing(op):
    shared = share(torch.from_numpy(data(100, 1024).numpy()))
    with audit() as report:
        found = op(shared)
    assert (report.registrations, report.fallbacks) == (0, {})
    assert report.uploaded_bytes <= 10 * 4096
    assert_same(found, op(data(100, 1024)))


def test_the_host_cannot_take_bytes_that_are_lent():
    u = on_device(300)
    with lend(u) as (alias,):
        with pytest.raises(RuntimeError, match="after the lend"):
            u.numpy()
        alias += 1
    assert u.numpy().tolist() == (data(300) + 1).tolist()


ROWS = {
    "copy_": lambda rows, n: on_device(1).new_empty(1024).copy_(rows[n], non_blocking=True),
    "operand": lambda rows, n: torch.zeros(1024, device=U) + rows[n],
    "move": lambda rows, n: rows[n].to(U, non_blocking=True) + 0,
    "share": lambda rows, n: share(rows)[n] + 0,
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("kind", ["pinned", "an array's"])
def test_a_row_does_not_upload_its_dataset(row, kind):
    array = data(100, 1024).numpy()
    rows = torch.from_numpy(array).pin_memory() if kind == "pinned" else torch.from_numpy(array)
    with audit() as report:
        found = row(rows, 7)
    assert report.uploaded_bytes <= 4100 or (row is ROWS["share"] and kind == "pinned")
    assert_same(found, data(100, 1024)[7])


def test_a_storage_is_freed_and_grown_with_no_traffic():
    u = on_device(1024)
    with audit() as report:
        u.untyped_storage().resize_(0), u.untyped_storage().resize_(4096)
        u.fill_(1).add_(1)
    assert (*traffic(report), report.waits) == (0, 0, 0)
    assert_same(u, torch.full((1024,), 2.0))


def layers(count, width=128):
    torch.manual_seed(0)
    parts = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))
    return nn.Sequential(*parts)


def test_a_model_that_does_not_fit_streams_the_rest_beside_its_kernels():
    reference, x = layers(100).requires_grad_(False), data(4, 128)
    model, nbytes = copy.deepcopy(reference).to(U), 100 * 128 * 129 * 4
    with room_for(nbytes * 3 // 4) as limit:
        for _ in range(3):
            model(x.to(U))
        torch.unimem.reset_peak_memory_stats()
        with audit() as report, asked_of_the_gpu() as asked:
            result = model(x.to(U))
        assert torch.unimem.memory_stats()["gpu_bytes.all.peak"] <= limit
    assert nbytes / 4 <= report.uploaded_bytes < nbytes * 0.3
    assert (report.downloaded_bytes, report.waits, asked["waits"]) == (0, 0, 0)
    if simulated_gpu.MACHINE == "discrete":
        assert asked["uploaded from pageable memory"] == x.nbytes
        assert asked["uploaded beside kernels"] > 0.9 * report.uploaded_bytes
    assert_close(result, reference(x))


@pytest.mark.parametrize("share_that_fits", [0, 0.05, 0.6, 2.5])
def test_training_gives_the_cpus_weights_whatever_fits(share_that_fits):
    def trained(device):
        model = layers(12).to(device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for step in range(3):
            model(data(8, 128, seed=step).to(device)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return torch.cat([weight.detach().flatten() for weight in model.parameters()])

    with room_for(share_that_fits * 12 * 2**16):
        assert_close(trained(U), trained("cpu"))


def test_an_op_that_is_larger_than_the_gpu_is_right():
    with room_for(2**16), audit() as report:
        result = (data(256, 256).to(U) @ data(256, 256, seed=1).to(U)).relu_()
    assert any("no room" in reason for reason in report.traffic)
    assert_close(result, (data(256, 256) @ data(256, 256, seed=1)).relu())


def test_threads_evict_each_others_tensors_and_lose_no_write():
    def work(rows):
        for _ in range(15):
            for row in rows:
                row.add_(1)

    with room_for(5 * 4096):
        tensors = [[torch.zeros(1024).to(U) for _ in range(4)] for _ in range(3)]
        threads = [threading.Thread(target=work, args=(rows,)) for rows in tensors]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert {n for rows in tensors for row in rows for n in row.tolist()} == {15}


@simulated
def test_memory_that_another_program_takes_costs_evictions_and_no_error():
    sums, uploaded_afterwards, warnings = run_script(
        """
        import warnings
        weights = [torch.ones(2**22).to("unimem") for _ in range(6)]
        sums = lambda: [(weight[:9] * 2).sum().item() for weight in weights]
        kept = weights[0] * 3
        taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**25, dtype=torch.uint8, device="cuda")
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            found = sums() + sums() + sums() + [kept[-6:].sum().item()]
        del taken
        sums(), sums(), sums()
        with torch.unimem.audit() as report:
            sums()
        print(json.dumps([found, report.uploaded_bytes, [str(one.message) for one in heard]]))
        """,
        {"SIMULATED_GPU_MEMORY_MIB": "256"},
    )
    assert (sums, uploaded_afterwards) == ([18] * 19, 0)
    assert len(warnings) == 1
    assert "MiB of this program's tensors do not fit" in warnings[0]


GONE = """
    moved, born = torch.ones(9).to("unimem"), torch.ones(9, device="unimem")
    moved * 2
    {}
    try:
        born.tolist()
    except RuntimeError as error:
        print(json.dumps([str(error), (moved * 2).tolist()]), flush=True)
    os._exit(0)
"""
FAIL = """import contextlib
    with contextlib.suppress(RuntimeError):
        born[torch.tensor([1000], device="unimem")].cpu()"""


@pytest.mark.parametrize(
    ("event", "words"),
    [(FAIL, "were lost"), ("os.fork() and (os.wait(), os._exit(0))", "forked child")],
    ids=["lost", "fork"],
)
def test_bytes_that_were_only_on_the_gpu_give_an_error_once_it_is_gone(event, words):
    error, moved = run_script(GONE.format(event))
    assert words in error
    assert moved == [2] * 9


@simulated
@pytest.mark.parametrize(("placement", "used"), [("auto", True), ("host", False)])
def test_auto_takes_the_gpu_unless_placement_is_host(placement, used):
    variables = {"TORCH_UNIMEM_ENGINE": "", "TORCH_UNIMEM_PLACEMENT": placement}
    body = """
        with torch.unimem.audit() as report:
            torch.ones(3).to("unimem") + 1
        print(json.dumps([report.launches > 0, report.uploaded_bytes]))
    """
    is_coherent = simulated_gpu.MACHINE == "coherent_discrete"
    assert run_script(body, variables) == [used or is_coherent, 12 * used]


def test_the_exit_line_of_run_has_the_traffic(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch; (torch.ones(256).cuda() * 2).cpu()"
    )
    done = run("-m", "torch_unimem", "run", "--no-native", script)
    assert done.stderr.strip().endswith("1 KiB uploaded, 1 KiB downloaded")
