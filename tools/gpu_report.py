"""Checks a GPU engine, real or simulated, and writes one JSON report. `make test-gpu` runs it.

The steps come in the order of their worth, and the report is rewritten after each, so a run that is
cut short still leaves one. Each step's output goes to a log beside the report as it comes.
"""

import argparse
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests"
JOBS = str(min(8, os.cpu_count() or 1))
IN_PARALLEL = ["-n", JOBS, "--dist", "loadgroup"]
DTYPES = ["--dtype", "float32,int64,bfloat16", "--most-samples", "4", "--jobs", JOBS]
# These hold on any engine: they use no op whose result depends on the order of a sum.
CONTRACT = [TESTS / "moves" / "test_lifetime.py", TESTS / "moves" / "test_autograd.py"]
COUNTS = TESTS / "gpu" / "test_counts.py"
ORDERING = TESTS / "gpu" / "test_ordering.py"
TRAFFIC = TESTS / "gpu" / "test_traffic.py"
RESIDENCY = TESTS / "gpu" / "test_residency.py"
DIFFERENTIAL = TESTS / "moves" / "test_differential.py"
GRAPHS, NCCL = TESTS / "gpu" / "test_graphs.py", TESTS / "gpu" / "test_nccl.py"
PRETRAINED = TESTS / "gpu" / "test_pretrained.py"
CROWDED_MEBIBYTES = 26  # cuBLAS's workspace takes a segment of 20.
Report = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """Where one step writes its output, and when it has to be done."""

    log: Path
    deadline: float

    def run(self, command: list[str], variables: dict[str, str], output: Path) -> int:
        """Return a command's exit status. At the deadline it is killed, with all its children."""
        with self.log.open("a") as log, output.open("a") as results:
            process = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdout=results,
                stderr=log,
                start_new_session=True,
            )
        try:
            left = self.deadline - time.monotonic()
            return process.wait(None if math.isinf(left) else left)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def output(self) -> str:
        """Return what the step has said so far."""
        return self.log.read_text(errors="replace")


Step = Callable[[Turn], Report]


class Machine:
    """Runs Python on the real GPU, or on one kind of simulated GPU."""

    def __init__(self, *simulated: str, engine: str = "cuda", mebibytes: int = 0) -> None:
        self.name = " ".join(("simulated", *simulated)) if simulated else "hardware"
        self._python = [sys.executable, *(("-m", "simulated_gpu", *simulated) if simulated else ())]
        path = [str(TESTS / "support"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._variables = {"TORCH_UNIMEM_ENGINE": engine, "PYTHONPATH": os.pathsep.join(path)}
        if mebibytes:
            self._variables["SIMULATED_GPU_MEMORY_MIB"] = str(mebibytes)

    def _run(self, turn: Turn, output: Path, *arguments: Any) -> int:
        command = [*self._python, "-m", *map(str, arguments)]
        return turn.run(command, self._variables | {"PYTHONUNBUFFERED": "1"}, output)

    def command(self, turn: Turn, *arguments: str) -> Report:
        """Return the report of one torch-unimem command, or why there is none."""
        result = turn.log.with_suffix(".json")
        result.write_text("")
        self._run(turn, result, "torch_unimem", *arguments, "--json")
        text = result.read_text()
        return json.loads(text) if text else {"ok": False, "output": turn.output()}

    def tests(self, turn: Turn, *arguments: Any) -> Report:
        """Return whether these tests pass, and what pytest said."""
        options = ["-qrPs", "--tb=short", "-p", "no:cacheprovider"]
        status = self._run(turn, turn.log, "pytest", *options, *arguments)
        return {"ok": status == 0, "output": turn.output()}

    def counts(self, turn: Turn) -> Report:
        """Compare what each model's step asks of the GPU with what it does on the stock device."""
        return self.tests(turn, COUNTS)

    def ordering(self, turn: Turn) -> Report:
        """Run the tests of waits. On hardware they need the GPU to themselves."""
        return self.tests(turn, ORDERING)

    def pretrained(self, turn: Turn) -> Report:
        """Generate with a pretrained model, and fine-tune it."""
        return self.tests(turn, PRETRAINED)

    def contract(self, turn: Turn) -> Report:
        """Run all other tests that need kernels to compute."""
        others = [f"--ignore={path}" for path in (COUNTS, ORDERING, PRETRAINED, TRAFFIC)]
        return self.tests(turn, TESTS / "gpu", *CONTRACT, *others, *IN_PARALLEL)

    def traffic(self, turn: Turn) -> Report:
        """Count what crosses the link for models that fit, and for large ones that do not."""
        return self.tests(turn, COUNTS, TRAFFIC, "-k", "level_with_stock or test_traffic")

    def residency(self, turn: Turn) -> Report:
        """Run the tests of a GPU with memory of its own."""
        return self.tests(turn, RESIDENCY, ORDERING, GRAPHS, NCCL, *IN_PARALLEL)

    def values(self, turn: Turn) -> Report:
        """Run the tests that hold on any engine, however little of its memory is ours."""
        return self.tests(turn, *CONTRACT, DIFFERENTIAL, "-k", "not higher_peak", "-n", JOBS)

    def conformance(self, turn: Turn, sample: int = 1500) -> Report:
        """Run a sample, which must have reached the GPU."""
        options = ["--sample", str(sample), "--timeout", "120", *DTYPES]
        report = self.command(turn, "conformance", *options)
        return report | {"ok": report["ok"] and report["engine_ops"]["launches"] > sample}

    def bench_without_values(self, turn: Turn) -> Report:
        """Run the gpu suite where kernels compute nothing, so that no value is there to compare."""
        report = self.command(turn, "bench", "gpu", "--quick")
        suite = report.get("suites", {}).get("gpu")
        return report | {"ok": bool(suite and suite["steps"] and not suite["notes"])}


def on_hardware(engine: str, has_own_memory: bool = True) -> dict[str, Step]:
    """Return the steps for a real GPU. Only CUDA has the tests of its routes and counts."""
    gpu = Machine(engine=engine)
    steps: dict[str, Step] = {
        "counts": gpu.counts,
        "ordering": gpu.ordering,
        "contract": gpu.contract,
        "pretrained": gpu.pretrained,
        "bench": lambda turn: gpu.command(turn, "bench", "transfer", "gpu", "--quick"),
        "offload": lambda turn: gpu.command(turn, "bench", "offload"),
        "conformance": gpu.conformance,
    }
    if not has_own_memory or engine == "mps":
        del steps["offload"]
    if engine != "cuda":
        del steps["counts"], steps["pretrained"]
        steps["contract"] = lambda turn: gpu.tests(turn, *CONTRACT)
    return steps


def simulated(quick: bool) -> dict[str, Step]:
    """Return the steps for the simulated GPU."""
    coherent, registered = Machine("computing", "coherent"), Machine("computing", "registered")
    counting = Machine("counting", "registered")
    discrete = Machine("computing", "discrete")
    crowded = Machine("computing", "discrete", mebibytes=CROWDED_MEBIBYTES)
    steps: dict[str, Step] = {
        "counts": counting.counts,
        "ordering": registered.ordering,
        "contract": registered.contract,
        "ordering-coherent": coherent.ordering,
        "conformance": lambda turn: registered.conformance(turn, 300 if quick else 1500),
        "traffic": Machine("counting", "discrete").traffic,
        "residency": discrete.residency,
        "residency-coherent": Machine("computing", "coherent_discrete").residency,
        "conformance-discrete": lambda turn: discrete.conformance(turn, 300 if quick else 1500),
    }
    more: dict[str, Step] = {
        "pretrained": registered.pretrained,
        "pretrained-discrete": discrete.pretrained,
        "contract-discrete": discrete.contract,
        "values-discrete": discrete.values,
        "values-crowded": crowded.values,
        "conformance-crowded": lambda turn: crowded.conformance(turn, 600),
        "offload": lambda turn: discrete.command(turn, "bench", "offload", "--quick"),
        "contract-coherent": coherent.contract,
        "counts-coherent": Machine("counting", "coherent").counts,
        "conformance-coherent": coherent.conformance,
        "bench-transfer": lambda turn: registered.command(turn, "bench", "transfer", "--quick"),
        "bench-gpu": counting.bench_without_values,
    }
    return steps if quick else steps | more


class Run:
    """Takes steps, and keeps the report's file up to date."""

    def __init__(self, report: Path, seconds: float, is_simulated: bool) -> None:
        self._file, self._deadline = report, time.monotonic() + seconds
        self._logs = report.with_name(f"{report.stem}-logs")
        self._logs.mkdir(parents=True, exist_ok=True)
        self._head = {"kind": "test-gpu", "version": 2, "simulated": is_simulated}
        self._parts: dict[str, Report] = {}
        self._not_run: list[str] = []

    @property
    def ok(self) -> bool:
        """Whether every step has run and passed."""
        return not self._not_run and all(part["ok"] for part in self._parts.values())

    def _write(self) -> None:
        whole = self._head | {"ok": self.ok, "not_run": self._not_run, "steps": self._parts}
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(whole, indent=1))
        draft.replace(self._file)

    def take(self, name: str, step: Step, then: list[str]) -> Report:
        """Take one step. `then` names those that are still to come."""
        self._not_run = [name, *then]
        self._write()
        if (start := time.monotonic()) >= self._deadline:
            return {"ok": False}
        turn = Turn(self._logs / f"{name}.log", self._deadline)
        turn.log.write_text("")
        try:
            part = step(turn)
            verdict = "passed" if part["ok"] else "FAILED"
        except subprocess.TimeoutExpired:
            part, verdict = {"ok": False, "timed_out": True, "output": turn.output()}, "CUT SHORT"
        self._parts[name], self._not_run = part, then
        self._write()
        print(f"{name}: {verdict} after {time.monotonic() - start:.0f} s", flush=True)
        if not part["ok"]:
            print(part.get("output") or json.dumps(part.get("failures"), indent=1), flush=True)
        return part

    def take_all(self, steps: dict[str, Step]) -> None:
        """Take the steps in order, until the deadline."""
        names = list(steps)
        for position, name in enumerate(names):
            self.take(name, steps[name], names[position + 1 :])
            if name in self._not_run:
                print("The deadline came before:", ", ".join(self._not_run))
                return


def main() -> int:
    """Run the self-check and, on the first GPU engine that passes, all the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--quick", action="store_true", help="the simulated GPU's part of CI")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS")
    parser.add_argument("--only", default="", metavar="STEPS", help='such as "counts,contract"')
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # So that the step ends too.
    only = re.findall(r"[^,\s]+", options.only)
    known = simulated(quick=False) if options.simulated else on_hardware("cuda")
    if unknown := sorted(set(only) - set(known)):
        parser.error(f"there is no step {unknown[0]!r}. The steps are: {', '.join(known)}")

    run = Run(options.report, options.deadline, options.simulated)
    first = Machine("computing", "registered") if options.simulated else Machine(engine="cpu")
    print(f"Checking the engines: {first.name}", flush=True)
    info = run.take("info", lambda turn: first.command(turn, "info"), only or list(known))
    engines = info.get("engines", {})
    usable = [name for name, facts in engines.items() if name != "cpu" and facts["usable"]]
    if usable:
        quick = options.quick and not only
        has_own_memory = not engines[usable[0]]["self_check"]["integrated"]
        steps = simulated(quick) if options.simulated else on_hardware(usable[0], has_own_memory)
        run.take_all({name: step for name, step in steps.items() if not only or name in only})
    else:
        reasons = [f"{name}: {facts['why']}" for name, facts in engines.items()]
        print("No GPU engine is usable:", *reasons, sep="\n  ")
    where = "the simulated GPU" if options.simulated else "hardware"
    print(f"{'Passed' if run.ok else 'FAILED'} on {where}. The report is in {options.report}.")
    return 0 if run.ok else 1


if __name__ == "__main__":
    sys.exit(main())
