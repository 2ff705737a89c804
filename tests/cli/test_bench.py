import contextlib
import copy
import functools
import itertools
import json
import operator
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch
from helpers import ROOT, run

from torch_unimem._base.units import parse_bytes
from torch_unimem.cli import main
from torch_unimem.cli import report as report_command
from torch_unimem.cli.bench import contest, gpu, models, ops
from torch_unimem.cli.bench.probes import loading
from torch_unimem.cli.bench.probes.networks import Gpt, resnet
from torch_unimem.cli.bench.probes.timing import summarize
from torch_unimem.cli.bench.processes import RowFailed
from torch_unimem.cli.bench.transfer import SIZES, sizes_that_fit, verdicts
from torch_unimem.cli.errors import CommandError

GIB = 2**30
SAVED = ROOT / "tests" / "formats" / "bench-1.json"


@pytest.mark.slow
def test_the_transfer_suite_tells_a_retag_from_a_copy(tmp_path):
    arguments = ["--sizes", "4k,64 MiB", "--json", tmp_path / "r.json"]
    done = run("-m", "torch_unimem", "bench", *arguments, env={"TORCH_UNIMEM_DEVICES": "2"})
    assert done.returncode == 0, done.stderr
    assert "does not copy" in "".join(done.stdout.splitlines()[:6])
    assert max(map(len, done.stdout.splitlines())) <= 80
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["kind"], report["version"]) == ("bench", 1)
    result = report["suites"]["transfer"]
    assert (
        verdicts(result).items()
        >= {
            "unimem": "does not copy, until a write",
            "unimem share": "does not copy",
            "unimem copy": "copies",
            "host copy": "copies",
        }.items()
    )
    ours = [move for move in result["moves"] if move["path"] == "unimem"]
    assert len(ours) == 4
    assert [move["bytes"] for move in ours if "first_seconds" in move] == [4096, 4096]
    assert "A tensor's first move takes" in done.stdout
    assert all(move["same_pointer"] and move["added_resident_bytes"] < 2**20 for move in ours)
    assert {"from": "unimem:1", "to": "unimem:0"} in [
        {k: c[k] for k in ("from", "to")} for c in result["matrix"]
    ]


@pytest.mark.slow
def test_the_other_suites_run_and_are_drawn(tmp_path):
    arguments = ["--quick", "--markdown", "--plot", tmp_path / "plot.svg"]
    done = run("-m", "torch_unimem", "bench", "ops", "memory", "models", "collectives", *arguments)
    assert done.returncode == 0, done.stderr
    for row in (
        "| cat, 16 elements | cpu |",
        "| unimem, normal_only |",
        "| tiny distilgpt2 training |",
    ):
        assert row in done.stdout
    assert "models: speed over the stock CPU" in (tmp_path / "plot.svg").read_text()


def test_a_path_with_other_values_gets_no_time():
    contest._check("cpu", [1.0, 2.0], [1.0, 2.0])
    for wrong in (2.01, float("nan")):
        with pytest.raises(RowFailed, match="gave other values"):
            contest._check("cpu", [1.0, wrong], [1.0, 2.0])


BREAKING = """
import sys
if "-c" in sys.orig_argv:  # A measuring process.
    import os, torch
    stock = torch.Tensor.{name}
    def broken(self, *args, **kwargs):
        if {condition}:
            {failure}
        return stock(self, *args, **kwargs)
    torch.Tensor.{name} = broken
"""


@pytest.mark.parametrize(
    ("failure", "reason"),
    [("raise TypeError('no such thing')", "TypeError: no such thing"), ("os.abort()", "status -6")],
)
@pytest.mark.slow
def test_a_failing_row_prints_its_reason_and_the_others_go_on(failure, reason, tmp_path):
    condition = "self.numel() == 1024 and 'torch_unimem' not in sys.modules"
    program = BREAKING.format(name="clone", condition=condition, failure=failure)
    (tmp_path / "sitecustomize.py").write_text(program)
    arguments = ["bench", "--sizes", "4k,8k", "--markdown"]
    done = run("-m", "torch_unimem", *arguments, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    (note,) = [line for line in done.stdout.splitlines() if line.startswith("Left out")]
    assert "4 KiB to the device on host copy" in note
    assert reason in note
    assert "| 8 KiB | host copy |" in done.stdout


@pytest.mark.slow
def test_a_failing_row_of_ours_fails_the_run_and_not_the_other_rows(tmp_path):
    program = BREAKING.format(name="relu", condition="not self.is_cpu", failure="os.abort()")
    (tmp_path / "sitecustomize.py").write_text(program)
    arguments = ["bench", "ops", "--quick", "--markdown"]
    done = run("-m", "torch_unimem", *arguments, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1, done.stderr
    assert "Left out relu, 16 elements on unimem: its process ended" in done.stdout
    assert done.stdout.count("| unimem |") == 7 + 5 + 1  # Small ops, large work, the summary.


def test_the_models_have_their_namesakes_sizes():
    sizes = [sum(p.numel() for p in model.parameters()) for model in (resnet(), Gpt())]
    assert sizes == [25_557_032, 81_912_576]


def test_each_trial_has_new_processes_and_another_leader(monkeypatch):
    started, prepared = [], []

    def process(backend, environment):
        started.append(backend)
        number = len(started)

        def ask(name, *arguments):
            if name == "prepare":
                prepared.append(arguments[1])
            return {"prepare": [1.0], "round": float(number)}.get(name, [])

        return contextlib.nullcontext(SimpleNamespace(ask=ask, import_seconds=None))

    monkeypatch.setattr(contest, "measuring_process", process)
    paths = {name: contest.Path(name) for name in "ab"}
    result = contest.run("", paths, {"work": contest.Workload("", {}, 2)}, gpus=False, trials=3)
    assert prepared == ["cpu", "a", "b", "cpu", "b", "a", "cpu", "a", "b"]
    assert [trial["seconds"]["work"]["a"]["median"] for trial in result["trials"]] == [2, 6, 8]
    assert result["seconds"]["work"]["a"].items() >= {"median": 6, "rounds": 6}.items()


def test_a_change_of_the_machines_speed_within_a_row_does_not_enter_its_ratio():
    name = "relu, 16 elements"
    rounds = {"cpu": [1, 1, 1, 2, 2], "unimem": [1.1, 1.1, 2.2, 2.2, 2.2]}
    result = {"seconds": contest._pooled([{name: rounds}])}
    overall, each = ops.blocks(result)
    assert overall.rows == [["unimem", "1", "1.10", "1.10", "relu"]]
    assert each.rows[1][-1] == "1.10"
    del result["seconds"][name]["unimem"]["over_stock"]
    assert next(ops.blocks(result)).rows[0][2] == "2.20"


def test_speeds_are_taken_within_trials_and_a_cut_trial_gives_no_error_estimate():
    def trial(**work):
        def times(*pair):
            return {p: summarize([s]) for p, s in zip(("cpu", "unimem"), pair, strict=True)}

        return {"seconds": {name: times(*pair) for name, pair in work.items()}}

    trials = [trial(a=(1, 1), b=(1, 1)), trial(a=(40, 10), b=(10, 10)), trial(a=(2, 1))]
    assert list(models.blocks(trials[0] | {"trials": trials}))[1:] == [
        "Speed over cpu: 1.41x (geometric mean), 1.00x at worst.",
        "Its standard error is 0.500, from 2 trials.",
    ]


def test_a_saved_report_opens_and_compares(tmp_path, capsys):
    slower = copy.deepcopy(json.loads(SAVED.read_text()))
    times = slower["suites"]["ops"]["seconds"].pop("add, 16 elements")
    slower["suites"]["ops"]["seconds"] = {
        "add, 16 elements": {"cpu": {k: 9 * v for k, v in times["cpu"].items()}}
    }
    (tmp_path / "b.json").write_text(json.dumps(slower))
    assert main(["bench", "compare", str(SAVED), str(tmp_path / "b.json"), "--markdown"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("| 9.00 | slower |") == 1
    assert "| 1.00 | within the spread |" in shown
    assert "in only one report" in shown


def test_short_memory_drops_the_largest_sizes_and_says_so():
    assert sizes_that_fit(SIZES, 16 * GIB) == (SIZES, [])
    assert sizes_that_fit(SIZES, 2 * GIB) == (
        SIZES[:-2],
        ["Left out 1 GiB, 4 GiB: only 2 GiB of RAM is available."],
    )
    with pytest.raises(CommandError, match="RAM"):
        sizes_that_fit(SIZES, 100)


def test_sizes_read_as_people_type_them():
    sizes = ["4G", "4 GiB", "512mb", "1.5k", " 4096 ", "12B", 7]
    assert list(map(parse_bytes, sizes)) == [4 * GIB, 4 * GIB, GIB // 2, 1536, 4096, 12, 7]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nothing"], "transfer, ops"),
        (["--json", "no/such/r.json"], "cannot write"),
        (["--plot", "plot.doc"], "image format"),
        (["--sizes", "4 parsecs"], "not a size"),
        (["--sizes", "0"], "at least 4"),
        (["--sizes", "900T"], "RAM"),
        (["models", "--trials", "0"], "at least 1"),
        (["models", "--trials", "many"], "whole number"),
        (["ops", "--trials", "2"], "for the models suite"),
        (["compare", SAVED], "two files"),
        (["compare", SAVED, "none.json"], "cannot read none.json"),
        (["compare", SAVED, __file__], "not a report"),
        (["compare", SAVED, "newer.json"], "Upgrade"),
        (["show"], "one file"),
        (["show", "short.json"], "line 1 column 17"),
        (["show", "other.json"], "lacks the key 'kind'"),
        (["show", "hollow.json"], "lacks the key 'suites'"),
        (["show", "deep.json"], "nested too deeply"),
        (["show", "/dev/zero"], "larger than 16 MiB"),
        (["show", SAVED, "--json", "/dev/full"], "cannot write /dev/full"),
        (["load", "./none.pt"], "no file or folder"),
    ],
)
def test_a_bad_option_or_file_is_a_one_line_error(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "newer.json").write_text('{"kind": "bench", "version": 99}')
    files = {"short": '{"kind": "bench"', "other": '{"name": 1}', "deep": "[" * 100_000}
    for name, text in (files | {"hollow": '{"kind": "bench", "version": 1}'}).items():
        (tmp_path / f"{name}.json").write_text(text)
    try:
        status = main(["bench", *map(str, arguments)])
    except SystemExit as end:
        status = end.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2
    assert cause in line


def test_load_refuses_an_empty_file_before_it_measures(tmp_path, capsys):
    (tmp_path / "empty.pt").touch()
    assert main(["bench", "load", str(tmp_path / "empty.pt")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "empty.pt is no checkpoint: it is empty" in line


def test_load_tells_checkpoints_from_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {"w": torch.ones(900)}
    torch.save(state, "good.pt")
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, "good.safetensors")
    torch.save({"epoch": 3}, "numbers.pt")
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    for kind in ("pt", "safetensors"):
        Path(f"text.{kind}").write_text("version 1 of a pointer to a large file")
        Path(f"cut.{kind}").write_bytes(Path(f"good.{kind}").read_bytes()[:-99])
    for folder, weights in {"bare": "good", "whole": "good", "broken": "cut"}.items():
        Path(folder).mkdir()
        Path(folder, "model.safetensors").hardlink_to(f"{weights}.safetensors")
        Path(folder, "README" if folder == "bare" else "config.json").write_text("{}")
    faults = {path.name: loading.fault_of(path.name) for path in Path().iterdir()}
    good = {name for name, fault in faults.items() if not fault}
    assert good == {"good.pt", "legacy.pt", "good.safetensors", "whole"}
    assert faults["numbers.pt"] == "it holds no tensor"
    assert faults["broken"].startswith("safetensors cannot read model.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_is_shown_again_and_its_text_stays_text(encoding, tmp_path, capsys):
    report = json.loads(SAVED.read_text())
    times = report["suites"]["ops"]["seconds"]
    times["a|b [x](y) \x1b[2J é"] = times["add, 16 elements"]
    (tmp_path / "a.json").write_bytes(json.dumps(report, ensure_ascii=False).encode(encoding))
    assert main(["bench", "show", str(tmp_path / "a.json"), "--markdown", "--detail"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("**Is the move a copy?**")
    assert r"| a\|b \[x\](y) \\x1b\[2J é | cpu |" in shown
    assert "Moves to host" in shown


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_one_line():
    command = f"{shlex.quote(sys.executable)} -m torch_unimem bench show {shlex.quote(str(SAVED))}"
    done = subprocess.run(
        f"{command} | true; {command} > /dev/full", shell=True, capture_output=True
    )
    assert done.stderr.decode().splitlines() == [
        "torch-unimem bench: error: cannot write the output: No space left on device"
    ]


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_rows_and_leaves_no_child(tmp_path):
    condition = "self.numel() == 2048 and 'torch_unimem' not in sys.modules"
    failure = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); "
    failure += "os.kill(os.getppid(), 2); __import__('time').sleep(600)"
    program = BREAKING.format(name="clone", condition=condition, failure=failure)
    (tmp_path / "sitecustomize.py").write_text(program)
    arguments = ["bench", "transfer", "ops", "--sizes", "4k,8k", "--markdown"]
    done = run("-m", "torch_unimem", *arguments, env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr) == (130, "")
    assert "| 4 KiB | host copy |" in done.stdout
    assert "Interrupted" in done.stdout
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def pretend_a_gpu(monkeypatch, ours=1.0):
    counts = ["peak_host_bytes", "peak_device_bytes", "waits", "copied_bytes", "ops_on_the_cpu"]

    def process(backend, environment=None):
        answers = {
            "start_stepping": [ours if backend else 1.0],
            "time_step": [1e-3, 2e-3],
            "summarize_step": dict.fromkeys(counts, 1),
        }
        return contextlib.nullcontext(SimpleNamespace(ask=lambda name, *_: answers[name]))

    monkeypatch.setattr(gpu, "measuring_process", process)
    monkeypatch.setattr(gpu, "choice", SimpleNamespace(resolve=lambda: "cuda"))


def test_steps_picks_those_of_the_gpu_suite(monkeypatch, capsys):
    pretend_a_gpu(monkeypatch)
    assert main(["bench", "gpu", "--steps", "resnet_training, decode", "--json"]) == 0
    steps = json.loads(capsys.readouterr().out)["suites"]["gpu"]["steps"]
    assert list(steps) == ["resnet_training", "decode"]
    assert main(["bench", "gpu", "--steps", "decode,encode"]) == 2
    assert "no step 'encode'. The steps are: decode, " in capsys.readouterr().err
    assert main(["bench", "ops", "--steps", "decode"]) == 2
    assert "--steps is for the gpu suite" in capsys.readouterr().err


@pytest.mark.slow
def test_paths_picks_the_moves_of_the_transfer_suite(capsys):
    assert main(["bench", "--sizes", "64k", "--paths", "unimem,host copy", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)["suites"]["transfer"]
    assert [move["path"] for move in result["moves"]] == ["unimem", "host copy", "unimem"]
    assert ("add" in result, result["matrix"]) == (False, [])
    assert main(["bench", "--sizes", "64k", "--paths", "unimem,tape"]) == 2
    assert "no path 'tape'. The paths are: unimem, " in capsys.readouterr().err


@pytest.mark.parametrize(("ours", "status"), [(1.001, 0), (1.5, 1), (float("nan"), 1)])
def test_a_step_with_other_values_fails_the_gpu_suite(ours, status, monkeypatch, capsys):
    pretend_a_gpu(monkeypatch, ours)
    assert main(["bench", "gpu", "--quick"]) == status
    shown = capsys.readouterr().out
    assert "One warm step on unimem" in shown
    assert ("gave other values than the stock device" in shown) == bool(status)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (
            ("suites", "transfer", "moves", 1, "bytes"),
            "4k",
            "suites.transfer.moves[1].bytes must be a number",
        ),
        (("suites", "transfer", "moves", 0, "seconds"), 3, "moves[0].seconds must be an object"),
        (("suites", "transfer", "notes"), [None], "suites.transfer.notes[0] must be text"),
        (("suites", "\x1b[2J"), [], "suites.\\x1b[2J must be an object"),
        (("machine", "cores"), None, "machine.cores must be a number"),
        (("version",), "1", "field version must be a number"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(field, value, words, tmp_path, capsys):
    report = json.loads((ROOT / "tests/formats/bench-1.json").read_text())
    functools.reduce(operator.getitem, field[:-1], report)[field[-1]] = value
    (file := tmp_path / "theirs.json").write_text(json.dumps(report))
    for command in (["show", str(file)], ["compare", str(file), str(file)]):
        assert main(["bench", *command]) == 2
        assert words in capsys.readouterr().err


@pytest.mark.slow
def test_one_command_gives_a_report_to_post_which_opens_again(tmp_path):
    done = run("-m", "torch_unimem", "report", "--quick", "--json", file := tmp_path / "mine.json")
    assert done.returncode == 0, done.stderr
    for title in ("**Engines**", "**A new source's move", "**From process start to first token"):
        assert title in done.stdout
    result, *lines = done.stdout.partition("\n\n**")[0].split("\n\n")
    assert re.match(r"Moving 16 MiB .* [\d.]+x as long .*spread \d+% in 15 rounds", result)
    assert "too small to show anything" in lines[-2]
    assert re.match(r'From "torch-unimem report --quick", with torch_unimem \d', lines[-1])
    assert run("-m", "torch_unimem", "bench", "show", file).returncode == 0


@pytest.mark.parametrize(("q3", "is_noisy"), [(1.1, False), (1.5, True)])
def test_a_report_opens_with_native_moves_and_says_when_it_is_noisy(q3, is_noisy):
    def move(path, seconds):
        times = {"median": seconds, "q1": seconds, "q3": q3 * seconds, "rounds": 3}
        return {
            "path": path,
            "direction": "to device",
            "bytes": GIB,
            "fresh_with_read_seconds": times,
        }

    def load(path, peak):
        sizes = {"checkpoint_bytes": GIB, "peak_host_bytes": GIB, "peak_device_bytes": peak * GIB}
        return {"work": "safetensors", "path": path, **sizes}

    moves = [move("unimem", 2), move("mps", 4), move("mps pinned", 5), move("mps, no copy", 1)]
    loads = [load("unimem", 0.5), load("mps", 1), load("mps, no copy", 0)]
    made = {"suites": {"transfer": {"moves": moves}, "load": {"loads": loads}}}
    lines = list(itertools.islice(report_command.blocks(made), 2 + is_noisy))
    assert '0.25x as long on "mps, no copy" as on "mps"' in lines[0]
    assert ("too noisy" in lines[1]) == is_noisy
    assert lines[-1].endswith('peaks at 1.00x on "mps, no copy", 2.00x on "mps".')
