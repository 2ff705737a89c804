"""What it costs on Linux to keep moved tensors from a writer of their file."""

import os
import subprocess
import sys
import textwrap
import time

import pytest
import torch
from helpers import U, assert_same, data, needs_files_in_place, run_script
from native import other_machine

from torch_unimem import audit

pytestmark = [
    needs_files_in_place,
    pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's"),
]

HELPERS = """
    import resource, subprocess
    torch.set_num_threads(1)

    def values(count):
        return torch.arange(count, dtype=torch.int32)

    def moved(count, name="file"):
        torch.save(values(count), name)
        return torch.load(name, mmap=True).to("unimem")

    def is_right(tensor):
        steps = range(0, len(tensor), 1000)
        return tensor[::1000].tolist() == list(steps) and tensor[-1].item() == len(tensor) - 1

    def status(field):
        return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0]) * 1024

    def empty(name="file"):
        os.close(os.open(name, os.O_WRONLY | os.O_TRUNC))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result_of(body, env=None):
    return run_script(textwrap.dedent(HELPERS) + textwrap.dedent(body), env)


def is_mapped(path, tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.endswith(f"{path}\n")]
    return any(int(first, 16) <= tensor.data_ptr() < int(end, 16) for first, end in spans)


def comes_true(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def opens_at_once(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except BlockingIOError:
        return False
    return True


def test_values_outlive_their_file_with_few_spare_addresses_or_none():
    found = result_of("""
        found = []
        for limit, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            for spare in (6 * 2**20, 2**18):
                weight = moved(2**22)
                resource.setrlimit(limit, (status(field) + spare, resource.RLIM_INFINITY))
                empty()
                resource.setrlimit(limit, (resource.RLIM_INFINITY,) * 2)
                found.append(is_right(weight))
        print(json.dumps(found))
    """)
    assert found == [True] * 4


def test_a_tensor_that_nothing_has_room_for_raises_at_its_next_use():
    message, other = result_of("""
        weight, other = moved(2**22), moved(9000, "other")
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2**18, resource.RLIM_INFINITY))
        empty()
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        for use in (torch.sum, torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.zero_):
            try:
                sys.exit(f"{use} gave {use(weight)}")
            except torch.OutOfMemoryError as error:
                message = str(error)
        del weight
        print(json.dumps([message, is_right(other)]))
    """)
    assert "/file, which was opened for writing" in message
    assert other


def test_the_bytes_go_to_a_disk_when_the_machine_has_no_memory_for_them(tmp_path):
    short = {"proc/meminfo": "MemTotal: 320000 kB\nMemAvailable: 20000 kB\n"}
    body = """
        weight = moved(2**22)
        before = status("RssAnon") + status("RssShmem")
        empty()
        right = is_right(weight.cpu())
        print(json.dumps([right, status("RssAnon") - before]))
    """
    right, added = result_of(body, other_machine(tmp_path, short))
    assert right
    assert added < 2**23


@pytest.mark.parametrize("command", ["touch file", ": >> file"])
def test_the_bytes_return_to_a_file_that_was_not_written(command, tmp_path):
    torch.save(data(9000), "file")
    moved = torch.load("file", mmap=True).to(U)
    with audit() as report:
        subprocess.run(command, shell=True, check=True)
        assert comes_true(lambda: moved.sum() is not None and report.copies == 1)
    assert comes_true(lambda: is_mapped(tmp_path / "file", moved))
    torch.save(data(9000, seed=1), "file")
    assert_same(moved, data(9000))


def test_the_bytes_stay_away_from_a_file_that_was_written_and_given_its_old_time():
    torch.save(data(9000), "file")
    moved, before = torch.load("file", mmap=True).to(U), os.stat("file")
    with open("file", "r+b", buffering=0) as file:
        file.write(bytes(before.st_size))
        os.utime("file", ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.1)
    assert_same(moved, data(9000))


def test_a_writer_that_does_not_wait_gets_in_at_its_second_try():
    torch.save(data(9000), "file")
    moved = [torch.load("file", mmap=True).to(U) for _ in range(2)]
    assert not opens_at_once("file")
    assert comes_true(lambda: not any(is_mapped("/file", tensor) for tensor in moved))
    time.sleep(0.1)
    assert opens_at_once("file")


def test_the_lease_ends_with_the_last_moved_tensor():
    torch.save(data(9000), "file")
    source = torch.load("file", mmap=True)
    source.to(U)
    assert opens_at_once("file")


def test_moves_of_rows_look_for_their_file_once_and_follow_its_changes():
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    torch.save(data(100, 1024), "file")
    rows = torch.load("file", mmap=True)
    rows[0].to(U)
    before = bytes_read()
    with audit(forbid_copies=True):
        for index in range(100):
            rows[index].to(U)
    assert bytes_read() - before < 100 * 100
    os.rename("file", "renamed")
    kept = rows[1].to(U)
    with open("renamed", "r+b") as file:
        file.write(bytes(os.path.getsize("renamed")))
    assert_same(kept, data(100, 1024)[1])
    with audit(forbid_copies=True):
        after = rows[1].to(U)
    assert_same(after, torch.zeros(1024))


def test_files_take_none_of_the_programs_descriptors_and_their_limit_is_named():
    added, retags, report, right = result_of("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        before = len(os.listdir("/proc/self/fd"))
        with torch_unimem.audit() as report:
            shards = [moved(2048, str(shard)) for shard in range(70)]
        added = len(os.listdir("/proc/self/fd")) - before
        for shard in range(70):
            empty(str(shard))
        print(json.dumps([added, report.retags, str(report), all(map(is_right, shards))]))
    """)
    assert (added, retags, right) == (0, 16, True)
    assert "a quarter of ulimit -n" in " ".join(report.split())


def test_the_limit_on_mappings_is_named(tmp_path):
    body = """
        torch.save(torch.ones(30, 1024), "file")
        with torch_unimem.audit() as report:
            rows = [row.to("unimem") for row in torch.load("file", mmap=True)]
        print(json.dumps([report.retags, str(report)]))
    """
    retags, report = result_of(body, other_machine(tmp_path, {"proc/sys/vm/max_map_count": "80"}))
    assert retags == 20
    assert "vm.max_map_count" in report


def test_a_daemon_may_close_every_descriptor():
    assert result_of("""
        reading, writing = os.pipe()
        weight = moved(9000)
        os.close(writing)
        ends = os.read(reading, 1) == b""
        os.closerange(3, 1024)
        own = [os.open("log", os.O_WRONLY | os.O_CREAT) for _ in range(8)]
        empty()
        right = is_right(weight)
        del weight
        print(json.dumps([ends, right, [os.write(descriptor, b"x") for descriptor in own]]))
    """) == [True, True, [1] * 8]


@pytest.mark.parametrize("transfer", ["cow", "share"])
def test_forked_workers_share_one_copy_and_keep_their_values(transfer):
    body = """
        weight = moved(2**22)
        on_host = weight.cpu()
        reading, writing = os.pipe()

        def check(before):
            is_shared = status("RssAnon") - before < 2**23
            return is_shared and is_right(weight) and is_right(on_host)

        workers = []
        for _ in range(3):
            before = status("RssAnon")
            if (worker := os.fork()) == 0:
                os.closerange(writing, 1024)
                os.read(reading, 1)
                is_fine = check(before)
                weight.zero_()
                os._exit(0 if is_fine else 1)
            workers.append(worker)
        empty()
        os.close(writing)
        print(json.dumps([[os.waitpid(worker, 0)[1] for worker in workers], check(before)]))
    """
    assert result_of(body, {"TORCH_UNIMEM_TRANSFER": transfer}) == [[0] * 3, True]


def test_a_child_keeps_its_values_when_its_parent_has_let_go_or_had_no_descriptor():
    assert result_of("""
        found = []
        for has_spare in (True, False):
            weight, (reading, writing) = moved(9000), os.pipe()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits if has_spare else (3, limits[1]))
            child = os.fork()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            if child == 0:
                os.read(reading, 1)
                os._exit(0 if is_right(weight) else 1)
            del weight
            empty()
            os.write(writing, b"x")
            found.append(os.waitpid(child, 0)[1])
        print(json.dumps(found))
    """) == [0, 0]
