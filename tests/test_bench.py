import json

import pytest
from helpers import run

from torch_unimem.bench.transfer import QUICK_SIZES, SIZES, sizes_that_fit
from torch_unimem.errors import CommandError

GIB = 2**30


def test_the_transfer_suite_tells_a_retag_from_a_copy(tmp_path):
    done = run("-m", "torch_unimem", "bench", "transfer", "--quick", "--json", tmp_path / "r.json")
    assert done.returncode == 0, done.stderr
    assert "unimem: no, it shares the bytes" in done.stdout
    assert "host copy: yes, it copies" in done.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["kind"], report["version"]) == ("bench", 1)
    moves = {(m["path"], m["bytes"]): m for m in report["suites"]["transfer"]["moves"]}
    for size in QUICK_SIZES:
        assert moves["unimem", size]["same_pointer"]
        assert moves["unimem", size]["added_resident_bytes"] < 2**20
        assert not moves["host copy", size]["shared"]
    assert moves["host copy", size]["added_resident_bytes"] > size / 2


def test_the_verdict_is_measured():
    done = run("-m", "torch_unimem", "bench", "--quick", env={"TORCH_UNIMEM_TRANSFER": "copy"})
    assert "unimem: yes, it copies" in done.stdout


def test_short_memory_drops_the_largest_sizes_and_says_so():
    assert sizes_that_fit(SIZES, 16 * GIB) == (SIZES, [])
    assert sizes_that_fit(SIZES, 2 * GIB) == (
        SIZES[:-2],
        ["Left out 1 GiB, 4 GiB: only 2 GiB of RAM is available."],
    )
    with pytest.raises(CommandError, match="RAM"):
        sizes_that_fit(SIZES, 100)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["bench", "nothing"], "transfer"), (["bench", "--json", "no/such/r.json"], "cannot write")],
)
def test_a_bad_option_is_a_one_line_error(arguments, cause):
    done = run("-m", "torch_unimem", *arguments)
    assert done.returncode == 2
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
