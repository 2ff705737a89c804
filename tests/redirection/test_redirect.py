"""`torch-unimem run`, and redirect()."""

import json
import re
import shutil
import signal
import sys
import textwrap

import pytest
from helpers import run, run_script

from torch_unimem.cli import main
from torch_unimem.cli.run import _command

SUMMARY = r"torch-unimem[^:]*: (.+) not copied, (.+) copied, (\d+) ops on the cpu engine"

EVERYDAY = """
    import io
    torch_unimem.redirect()
    from torch.cuda import Event, is_available
    from torch import nn

    def reloaded(**options):
        file = io.BytesIO()
        torch.save(torch.ones(2), file)
        file.seek(0)
        return torch.load(file, **options)

    def with_a_default():
        with torch.device("cuda"):
            return nn.Linear(2, 2).weight

    def on_a_stream():
        start, end = Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0):
            start.record()
            x = torch.ones(2).pin_memory().cuda(non_blocking=True)
            end.record()
        torch.cuda.synchronize("cuda:0")
        assert start.elapsed_time(end) >= 0
        return x

    def mixed(context, scaler):
        model = nn.Linear(2, 2).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with context:
            out = model(torch.ones(1, 2, device="cuda"))
        assert out.dtype == torch.float16 and scaler.is_enabled()
        scaler.scale(out.float().sum() / 1024).backward()
        scaler.step(optimizer)
        return optimizer.state[model.bias]["exp_avg"]

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            return x * x

    with torch.autocast("cuda"):
        assert Square.apply(torch.tensor(300.0).half().cuda()) == 90000

    def sync_and_scale(x):
        with torch.autocast("cuda", torch.bfloat16):
            return (x.cuda() @ x.to("cuda")) * (2 if torch.cuda.is_available() else 3)

    unit = torch.jit.CompilationUnit("def f(x):\\n  return x + torch.ones(2, device='cuda')\\n")
    compiled = torch.compile(sync_and_scale, backend="aot_eager")(torch.ones(2, 2))
    made = [
        *(torch.ones(2, device=name) for name in ("cuda", "cuda:0", "mps", "xpu", 0)),
        torch.tensor([1.0]).to(torch.device("cuda", 0)),
        torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
        torch.cuda.FloatTensor([1, 2]),
        nn.Linear(2, 2).to("mps").weight,
        nn.Linear(2, 2).xpu().weight,
        reloaded(map_location="cuda"),
        reloaded(map_location={"cpu": "cuda:0"}),
        reloaded(map_location=torch.device("mps")),
        with_a_default(),
        on_a_stream(),
        mixed(torch.autocast("cuda", torch.float16), torch.amp.GradScaler()),
        mixed(torch.cuda.amp.autocast(), torch.cuda.amp.GradScaler()),
        mixed(torch.unimem.amp.autocast(), torch.unimem.amp.GradScaler()),
        unit.f(torch.ones(2).cuda()),
        compiled,
    ]
    source = torch.zeros(2)
    source.cuda().add_(1)
    try:
        torch.cuda.CUDAGraph()
    except RuntimeError as error:
        refusal = str(error)
    print(json.dumps({
        "devices": sorted({str(t.device) for t in made}),
        "true": [
            is_available(), torch.cuda.is_available(), torch.backends.cuda.is_built(),
            torch.cuda.device_count() == torch.unimem.device_count(), made[0].is_cuda,
            made[0].device == torch.device("cuda:0"), torch.cuda.max_memory_allocated() > 0,
            torch.cuda.get_device_properties(0).total_memory > 0, source.sum().item() == 0,
            compiled.dtype == torch.bfloat16, compiled.sum().item() == 16,
            "needs the real GPU" in refusal,
        ],
        "flags": [torch.unimem.get_flags()[name] for name in ("transfer", "random")],
    }))
"""


def test_everyday_cuda_code_runs_on_unimem():
    found = run_script(EVERYDAY)
    assert found == {"devices": ["unimem:0"], "true": [True] * 12, "flags": ["cow", "engine"]}


def test_named_flags_stay_and_discrete_finds_a_device_bug():
    body = """
        torch_unimem.redirect(discrete=True)
        try:
            torch.ones(2).cuda() + torch.ones(2)
        except RuntimeError as error:
            print(json.dumps([str(error), torch.unimem.get_flags()["transfer"]]))
    """
    message, transfer = run_script(body, {"TORCH_UNIMEM_TRANSFER": "share"})
    assert ("on the same device" in message, transfer) == (True, "share")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / "job.py").write_text(textwrap.dedent(text))


@pytest.mark.parametrize("how", [["job.py"], ["-m", "job"]])
def test_arguments_status_and_traceback_are_the_scripts_own(how, script):
    script("""
        import sys
        print(__name__, sys.argv[1:], sys.path[0])
        raise KeyError("mine")
    """)
    arguments = [*how, "--discrete", "-h", "--", "two words"]
    ours, plain = run("-m", "torch_unimem", "run", *arguments), run(*arguments)
    *errors, last = ours.stderr.splitlines()
    assert (ours.returncode, ours.stdout, errors) == (1, plain.stdout, plain.stderr.splitlines())
    assert re.fullmatch(SUMMARY, last)


def test_a_spawned_worker_is_redirected_and_one_line_sums_up(script):
    script("""
        import sys, torch

        def work(_):
            print(torch.ones(2**18).cuda().device, torch.unimem.get_flags()["strict_devices"])

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
            kept = torch.ones(2**18)
            kept.to("cuda").neg_()
            torch.ones(2**18).to("cuda")
            sys.exit(7)
    """)
    done = run("-m", "torch_unimem", "run", "--discrete", "job.py")
    assert (done.returncode, done.stdout) == (7, "unimem:0 True\n"), done.stderr
    assert re.fullmatch(SUMMARY, done.stderr.strip()).groups() == ("3 MiB", "1 MiB", "1")


def test_the_line_counts_forked_children_and_what_they_inherit_only_once(script):
    script("""
        import multiprocessing, os, sys, torch

        def work():
            torch.empty(2**18).cuda()  # OpenMP, which a fill would use, does not survive a fork.

        work()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        if os.fork() == 0:
            sys.exit(work())
        os.wait()
    """)
    done = run("-m", "torch_unimem", "run", "job.py")
    assert re.fullmatch(SUMMARY, done.stderr.strip()).groups() == ("3 MiB", "0 B", "0")


def test_the_line_counts_the_children_of_a_launcher_that_never_imports_torch(script, tmp_path):
    script("""
        import subprocess, sys
        for _ in range(2):
            subprocess.run([sys.executable, "-c", "import torch; torch.ones(2**18).cuda().neg()"])
    """)
    (temporary := tmp_path / "temporary").mkdir()
    done = run("-m", "torch_unimem", "run", "job.py", env={"TMPDIR": str(temporary)})
    assert re.fullmatch(SUMMARY, done.stderr.strip()).groups() == ("2 MiB", "0 B", "2")
    assert list(temporary.iterdir()) == []


def test_a_shell_script_is_started_and_its_pythons_are_redirected(script, tmp_path):
    script("import torch; print(torch.ones(2**18).cuda().device)")
    lines = 'python -c pass; python job.py; yes | head -1; echo "$1"; exit 7'
    (tmp_path / "train.sh").write_text(f"#!/bin/sh\n{lines}\n")
    done = run("-m", "torch_unimem", "run", "train.sh", "two words", env={"PATH": "/usr/bin:/bin"})
    assert (done.returncode, done.stdout) == (7, "unimem:0\ny\ntwo words\n"), done.stderr
    assert re.fullmatch(SUMMARY, done.stderr.strip()).groups() == ("1 MiB", "0 B", "0")


@pytest.mark.parametrize(
    ("name", "text", "interpreter"),
    [
        ("train.sh", "#!/usr/bin/env bash\n", "/usr/bin/env"),
        ("./train.sh", "echo\n", "sh"),
        ("train", "#! /bin/sh -e\n", "/bin/sh"),
        ("train", "#!/usr/bin/env python3.9\n", sys.executable),
        ("train", "print()\n", sys.executable),
        ("train.py", "#!/bin/sh\n", sys.executable),
    ],
)
def test_a_script_gets_its_interpreter(name, text, interpreter, script, tmp_path):
    (tmp_path / name).write_text(text)
    command = _command([name, "-x"])
    assert command[0].endswith(interpreter)
    assert command[-2:] == [name, "-x"]


def test_a_command_of_another_environment_keeps_its_python(tmp_path, monkeypatch):
    (python := tmp_path / "python").touch()
    (tool := tmp_path / "tool").write_text(f"#!{python}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert _command(["tool"]) == [str(python), str(tool)]


def test_a_program_is_started_itself_even_beside_a_folder_of_its_name(script, tmp_path):
    (tmp_path / "env").mkdir()
    assert _command(["env", "A=1", "python"]) == [shutil.which("env"), "A=1", "python"]
    (tmp_path / "env" / "__main__.py").touch()
    assert _command(["env"]) == [sys.executable, "env"]


@pytest.mark.skipif(sys.platform != "linux", reason="the file has a name where there is no /proc")
def test_a_run_that_is_killed_leaves_no_file(script, tmp_path):
    script("""
        import os, signal, torch
        if os.fork() == 0:
            torch.empty(2**18).cuda()
        else:
            os.wait()
            os.kill(os.getpid(), signal.SIGTERM)
    """)
    (temporary := tmp_path / "temporary").mkdir()
    done = run("-m", "torch_unimem", "run", "job.py", env={"TMPDIR": str(temporary)})
    assert (done.returncode, list(temporary.iterdir())) == (-signal.SIGTERM, [])


@pytest.mark.slow
def test_torchrun_trains_with_nccl(script):
    script("""
        import json, os, torch
        import torch.distributed as dist

        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        model = torch.nn.Linear(1, 1, bias=False).to(f"cuda:{rank}")
        model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
        model(torch.full((1, 1), 1.0 + rank).cuda()).sum().backward()
        mean = torch.tensor(float(rank), device="cuda")
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        dist.barrier(device_ids=[rank])
        with open(f"{rank}.json", "w") as file:
            json.dump([str(mean.device), mean.item(), model.module.weight.grad.item()], file)
        dist.destroy_process_group()
    """)
    local = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    local += ["--local-addr=127.0.0.1"]
    done = run("-m", "torch_unimem", "run", "torchrun", *local, "job.py")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        with open(f"{rank}.json") as file:
            assert json.load(file) == [f"unimem:{rank}", 0.5, 1.5]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "name a script"), (["-m"], "name a script"), (["none.py"], "none.py"), (["/"], "folder")],
)
def test_a_missing_script_is_a_one_line_error(arguments, words, capsys):
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
