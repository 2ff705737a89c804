"""Checks a GPU engine, real or simulated, and writes one JSON report. `make test-gpu` runs it.

The steps come in the order of their worth, and each prints its headline figures when it ends.
"""

import argparse
import json
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from timed_steps import Report, Run, Step, Turn

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests"
CORES = os.cpu_count() or 1
JOBS = str(min(8, CORES))
IN_PARALLEL = ["-n", JOBS, "--dist", "loadgroup"]
DTYPES = ["--dtype", "float32,int64,bfloat16", "--most-samples", "4", "--jobs", JOBS]
# These hold on any engine: they use no op whose result depends on the order of a sum.
CONTRACT = [TESTS / "moves" / "test_lifetime.py", TESTS / "moves" / "test_autograd.py"]
CONTRACT += [TESTS / "moves" / "test_overwrites.py"]
COUNTS = TESTS / "gpu" / "test_counts.py"
ORDERING = TESTS / "gpu" / "test_ordering.py"
TRAFFIC = TESTS / "gpu" / "test_traffic.py"
RESIDENCY = TESTS / "gpu" / "test_residency.py"
DOES_NOT_FIT = TESTS / "gpu" / "test_does_not_fit.py"
PREFETCH = TESTS / "gpu" / "test_prefetch.py"
DIFFERENTIAL = TESTS / "moves" / "test_differential.py"
GRAPHS, NCCL = TESTS / "gpu" / "test_graphs.py", TESTS / "gpu" / "test_nccl.py"
FENCES = TESTS / "gpu" / "test_fences.py"
AGAINST_STOCK = TESTS / "gpu" / "test_against_stock.py"
NATIVE, NATIVE_COUNTS = TESTS / "native_moves", TESTS / "gpu" / "test_native_counts.py"
COMPILED, AS_CUDA = TESTS / "gpu" / "test_compiled.py", TESTS / "as_cuda"
EXTENSIONS = TESTS / "ecosystem" / "test_extensions.py"
PRETRAINED = TESTS / "gpu" / "test_pretrained.py"
ON_HOPPER = [
    TESTS / "gpu" / f"test_{name}.py" for name in ("simulator", "budget", "cudnn", "registrations")
]
QUICK_NATIVE = "not (every_writing_op or test_run or info_says or benchmark)"
QUICK_COMPILED = "channels or padded or recurs or keeps"
CROWDED_MEBIBYTES = 26  # cuBLAS's workspace takes a segment of 20.
# The steps' own limits suit a visit of this length. They grow with a longer one.
VISIT_SECONDS, MOST_STRETCH = 600, 10
Work = Callable[[Turn], Report]


class Machine:
    """Runs Python on the real GPU, or on one kind of simulated GPU.

    `as_visitor` takes the package from this checkout, built in place, and downloads no model.
    """

    def __init__(
        self, *simulated: str, engine: str = "cuda", mebibytes: int = 0, as_visitor: bool = False
    ) -> None:
        self.engine, self._computes = engine, "counting" not in simulated
        self._python = [sys.executable, *(("-m", "simulated_gpu", *simulated) if simulated else ())]
        path = [*[ROOT] * as_visitor, TESTS / "support", os.environ.get("PYTHONPATH")]
        self._variables = {
            "TORCH_UNIMEM_ENGINE": engine,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "PYTHONUNBUFFERED": "1",
        }
        if as_visitor:
            self._variables["HF_HUB_OFFLINE"] = "1"
        if mebibytes:
            self._variables["SIMULATED_GPU_MEMORY_MIB"] = str(mebibytes)
        self._has_own_memory = True

    def run(self, turn: Turn, *arguments: Any) -> int:
        """Return the exit status of Python with these arguments."""
        return turn.run([*self._python, *map(str, arguments)], self._variables)

    def command(self, turn: Turn, *arguments: str) -> Report:
        """Return the report of one torch-unimem command, if it gives one."""
        (result := turn.log.with_suffix(".json")).write_text("")
        self.run(turn, "-m", "torch_unimem", *arguments, "--markdown", "--json", result)
        return {"ok": False, **json.loads(result.read_text() or "{}")}

    def tests(self, turn: Turn, *arguments: Any) -> Report:
        """Return whether these tests pass, and pytest's count of them."""
        options = ["-qrPsfE", "--tb=short", "--show-capture=stdout", "-p", "no:cacheprovider"]
        status = self.run(turn, "-m", "pytest", *options, *arguments)
        tally = "".join(re.findall(r"^\d+ \w+.* in [\d.]+s", turn.output(), re.M)[-1:])
        skipped = status == 0 and "passed" not in tally
        return {"ok": status == 0, "skipped": skipped, "headline": tally}

    def info(self, turn: Turn) -> Report:
        """Run the self-check. Unless it passes, the later steps use the engine without it."""
        self._variables["TORCH_UNIMEM_ENGINE"] = "auto"
        try:
            report = self.command(turn, "info")
        finally:
            self._variables["TORCH_UNIMEM_ENGINE"] = self.engine
        facts = report.get("engines", {}).get(self.engine, {})
        check = facts.get("self_check") or {}
        self._has_own_memory = not check.get("integrated")
        if facts.get("usable"):
            return report | {"headline": f"The {self.engine} engine passed its self-check."}
        self._variables["TORCH_UNIMEM_SELF_CHECK"] = "0"
        why = f"{check['step']}: {check['failure']}" if check else facts.get("why", "no verdict")
        words = f"The {self.engine} engine did not pass its self-check ({why})."
        return report | {"ok": False, "headline": f"{words}\nThe later steps run without it."}

    def questions(self, turn: Turn, group: str) -> Report:
        """Collect the answers of gpu_questions.py. No answer is a failure, whatever it says."""
        status = self.run(turn, ROOT / "tools" / "gpu_questions.py", group)
        said = map(json.loads, re.findall(r'^\{"question".*\}$', turn.output(), re.M))
        answers = {line["question"]: line["answer"] for line in said}
        lines = [f"{question}: {json.dumps(answer)}" for question, answer in answers.items()]
        skipped = status == 0 and all("no answer" in answer for answer in answers.values())
        found = {"answers": answers, "headline": "\n".join(lines)}
        return {"ok": status == 0, "skipped": skipped} | found

    def counts(self, turn: Turn) -> Report:
        """Compare what each model's step asks of the GPU with what it does on the stock device."""
        return self.tests(turn, COUNTS)

    def ordering(self, turn: Turn) -> Report:
        """Run the tests of waits."""
        return self.tests(turn, ORDERING)

    def pretrained(self, turn: Turn) -> Report:
        """Generate with a pretrained model, and fine-tune it."""
        return self.tests(turn, PRETRAINED)

    def contract(self, turn: Turn) -> Report:
        """Run all other tests that need kernels to compute."""
        apart = COUNTS, ORDERING, PRETRAINED, TRAFFIC, NATIVE_COUNTS, COMPILED
        others = [f"--ignore={path}" for path in apart]
        return self.tests(turn, TESTS / "gpu", *CONTRACT, *others, *IN_PARALLEL)

    def libraries(self, turn: Turn, *more: Any) -> Report:
        """Run the tests of other libraries' kernels, in a program that is redirected from CUDA."""
        return self.tests(turn, AS_CUDA, *more, *IN_PARALLEL)

    def compiled(self, turn: Turn, *options: str) -> Report:
        """Compare the graphs that Inductor gets with the stock device's, and check its kernels."""
        return self.tests(turn, COMPILED, *IN_PARALLEL, *options)

    def native(self, turn: Turn, *options: str) -> Report:
        """Run the tests of native moves' values."""
        return self.tests(turn, NATIVE, *IN_PARALLEL, *options)

    def native_counts(self, turn: Turn) -> Report:
        """Compare what steps ask of the GPU after native moves with what they do after copies."""
        return self.tests(turn, NATIVE_COUNTS)

    def traffic(self, turn: Turn, quick: bool) -> Report:
        """Count what crosses the link for models that fit, and for large ones that do not."""
        chosen = "(level_with_stock or test_traffic)" + " and not pipelines" * quick
        return self.tests(turn, COUNTS, TRAFFIC, "-k", chosen)

    def residency(self, turn: Turn) -> Report:
        """Run the tests of a GPU with memory of its own."""
        files = RESIDENCY, DOES_NOT_FIT, PREFETCH, ORDERING, FENCES, GRAPHS, NCCL, AGAINST_STOCK
        return self.tests(turn, *files, *IN_PARALLEL)

    def values(self, turn: Turn) -> Report:
        """Run the tests that hold on any engine, however little of its memory is ours."""
        return self.tests(turn, *CONTRACT, DIFFERENTIAL, "-k", "not higher_peak", "-n", JOBS)

    def conformance(self, turn: Turn, sample: int = 1500) -> Report:
        """Run a sample, which must have reached the GPU."""
        options = ["--sample", str(sample), "--timeout", "120", *DTYPES]
        report = self.command(turn, "conformance", *options)
        return report | {"ok": report["ok"] and report["engine_ops"]["launches"] > sample}

    def bench(self, turn: Turn, *arguments: str) -> Report:
        """Run benchmarks. Their tables and notes are the headline."""
        report = self.command(turn, "bench", *arguments)
        rows = re.findall(r"^\| (?!:?-).*", turn.output(), re.M)
        notes = [note for suite in report.get("suites", {}).values() for note in suite["notes"]]
        return report | {"headline": "\n".join(rows + notes)}

    def bench_gpu(self, turn: Turn, *arguments: str) -> Report:
        """Run the gpu suite. Where kernels compute nothing, no value is there to compare."""
        report = self.bench(turn, "gpu", *arguments)
        suite = report.get("suites", {}).get("gpu")
        is_whole = bool(suite and suite["steps"] and not suite["notes"])
        return report | {"ok": is_whole and (report["ok"] or not self._computes)}

    def offload(self, turn: Turn, *arguments: str) -> Report:
        """Run the offload suite, on a GPU that has memory of its own."""
        if not self._has_own_memory:
            return {"ok": True, "skipped": True, "headline": "The GPU has no memory of its own."}
        return self.bench(turn, "offload", *arguments)


def build(turn: Turn) -> Report:
    """Compile the extension in place, with the ninja that is installed beside this Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    return {"ok": turn.run(command, {"PATH": path}) == 0}


def visit(engine: str, builds: bool = False, rehearsed_on: str = "") -> dict[str, Step]:
    """Return the steps for a real GPU. Only CUDA has the questions, the routes and the counts.

    A rehearsal takes the same steps on a simulated machine, with the differences named here.
    """
    gpu = counting = Machine(engine=engine, as_visitor=True)
    moved, sample, small = "4GiB", 1500, []
    if rehearsed_on:
        gpu = Machine("computing", rehearsed_on, as_visitor=True)
        counting = Machine("counting", rehearsed_on, as_visitor=True)
        moved, sample, small = "256MiB", 300, ["--quick"]
    move = ["transfer", "--sizes", moved, "--paths", f"unimem,{engine}"]

    def bench(turn: Turn) -> Report:
        moves, models = gpu.bench(turn, "transfer", "--quick"), counting.bench_gpu(turn, "--quick")
        suites = moves.get("suites", {}) | models.get("suites", {})
        return models | {"ok": moves["ok"] and models["ok"], "suites": suites}

    steps = {
        "info": Step(gpu.info, 90),
        "speed": Step(lambda t: counting.bench_gpu(t, "--steps", "decode,resnet_training"), 90),
        "move": Step(lambda turn: gpu.bench(turn, *move), 150),
        "driver-questions": Step(lambda turn: gpu.questions(turn, "driver"), 120),
        "engine-questions": Step(lambda turn: gpu.questions(turn, "engine"), 75),
        # The counts mostly compile, and no other process changes them.
        "counts": Step(counting.counts, 420, in_background=CORES > 8),
        "ordering": Step(gpu.ordering, 120, beside_others=True),
        "contract": Step(gpu.contract, 270, beside_others=True),
        "libraries": Step(lambda turn: gpu.libraries(turn, EXTENSIONS), 90, beside_others=True),
        "native": Step(gpu.native, 150, beside_others=True),
        "pretrained": Step(gpu.pretrained, 90, beside_others=True),
        "conformance": Step(lambda turn: gpu.conformance(turn, sample), 300, beside_others=True),
        "compiled": Step(gpu.compiled, 240),
        "native-counts": Step(counting.native_counts, 240),
        "offload": Step(lambda turn: gpu.offload(turn, *small), 240),
        "bench": Step(bench, 600),
    }
    if engine == "mps":
        del steps["offload"]
    if engine != "cuda":
        for name in (
            "driver-questions",
            "engine-questions",
            "counts",
            "libraries",
            "compiled",
            "native-counts",
            "pretrained",
        ):
            del steps[name]
        steps["contract"] = replace(steps["contract"], work=lambda turn: gpu.tests(turn, *CONTRACT))
    if not builds:
        return steps
    first = {"build": Step(build, in_background=True, required=True)}
    if questions := steps.pop("driver-questions", None):  # They need no extension.
        first["driver-questions"] = replace(questions, beside_others=True)
    return first | steps


def simulated(quick: bool) -> dict[str, Work]:
    """Return the steps for the simulated GPU."""
    coherent, registered = Machine("computing", "coherent"), Machine("computing", "registered")
    counting = Machine("counting", "registered")
    discrete = Machine("computing", "discrete")
    hopper = Machine("computing", "hopper")
    crowded = Machine("computing", "discrete", mebibytes=CROWDED_MEBIBYTES)
    steps: dict[str, Work] = {
        "counts": counting.counts,
        "ordering": registered.ordering,
        "contract": registered.contract,
        "ordering-coherent": coherent.ordering,
        "native": lambda turn: coherent.native(turn, *["-k", QUICK_NATIVE] * quick),
        "conformance": lambda turn: registered.conformance(turn, 300 if quick else 1500),
        "traffic": lambda turn: Machine("counting", "discrete").traffic(turn, quick),
        "residency": discrete.residency,
        "libraries": lambda turn: discrete.libraries(turn, *[EXTENSIONS] * (not quick)),
        "compiled": lambda turn: discrete.compiled(turn, *["-k", QUICK_COMPILED] * quick),
        "hopper": lambda turn: hopper.tests(turn, *ON_HOPPER, *IN_PARALLEL),
        "conformance-discrete": lambda turn: discrete.conformance(turn, 300 if quick else 1500),
    }
    more: dict[str, Work] = {
        "pretrained": registered.pretrained,
        "pretrained-discrete": discrete.pretrained,
        "pretrained-coherent": coherent.pretrained,
        "libraries-coherent": lambda turn: coherent.libraries(turn, EXTENSIONS),
        "libraries-registered": lambda turn: registered.libraries(turn, EXTENSIONS),
        "compiled-coherent": coherent.compiled,
        "native-registered": registered.native,
        "native-discrete": discrete.native,
        "native-counts": Machine("counting", "coherent").native_counts,
        "native-counts-registered": counting.native_counts,
        "residency-coherent": Machine("computing", "coherent_discrete").residency,
        "residency-hopper": hopper.residency,
        "counts-hopper": Machine("counting", "hopper").counts,
        "contract-discrete": discrete.contract,
        "values-discrete": discrete.values,
        "values-crowded": crowded.values,
        "conformance-crowded": lambda turn: crowded.conformance(turn, 600),
        "offload": lambda turn: discrete.command(turn, "bench", "offload", "--quick"),
        "contract-coherent": coherent.contract,
        "counts-coherent": Machine("counting", "coherent").counts,
        "conformance-coherent": coherent.conformance,
        "bench-transfer": lambda turn: registered.command(turn, "bench", "transfer", "--quick"),
        "bench-gpu": lambda turn: counting.bench_gpu(turn, "--quick"),
    }
    return steps if quick else steps | more


def parse_options() -> tuple[argparse.Namespace, dict[str, Step]]:
    """Return the options, and the steps that they pick."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("report", type=Path)
    add("--logs", type=Path, default=ROOT / "build" / "gpu-report-logs", metavar="FOLDER")
    add("--engine", choices=("cuda", "mps", "xpu"), default="cuda")
    add("--build", action="store_true", help="compile in place first; start in the checkout")
    add("--rehearse", default="", metavar="MACHINE", help="take the hardware's steps on this one")
    add("--simulated", action="store_true", help="take the simulated GPU's own steps")
    add("--quick", action="store_true", help="the simulated GPU's part of CI")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS")
    add("--since", type=float, default=time.time(), help="the Unix time that it counts from")
    add("--only", default="", metavar="STEPS", help='such as "counts,contract"')
    options = parser.parse_args()
    only = re.findall(r"[^,\s]+", options.only)
    if options.simulated:
        steps = {"info": Step(Machine("computing", "registered").info, required=True)}
        steps |= {name: Step(work) for name, work in simulated(options.quick and not only).items()}
    else:
        steps = visit(options.engine, options.build, options.rehearse)
    if unknown := sorted(set(only) - set(steps)):
        parser.error(f"there is no step {unknown[0]!r}. The steps are: {', '.join(steps)}")
    picked = {"build", "info", *(only or steps)}
    return options, {name: step for name, step in steps.items() if name in picked}


def main() -> int:
    """Take the steps, and succeed if the self-check passed and no step failed."""
    options, steps = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # So that the steps end too.
    # A shell's background job ignores SIGINT, and the steps would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_simulated = bool(options.simulated or options.rehearse)
    where = "the simulated GPU" if is_simulated else "hardware"
    seconds = options.deadline - (time.time() - options.since)
    stretch = min(max(options.deadline / VISIT_SECONDS, 1), MOST_STRETCH)
    run = Run(options.report, options.logs, seconds, stretch)
    run.head = {"kind": "test-gpu", "version": 2, "simulated": is_simulated}
    print(f"Checking the {options.engine} engine on {where}: {', '.join(steps)}", flush=True)
    run.take_all(steps)

    print("\nIn summary:", *map(run.summary, run.parts), sep="\n")
    if run.not_run:
        print("Not run, or not to their end:", ", ".join(run.not_run))
    verdict = f"FAILED ({', '.join(run.failed)})" if run.failed else "Passed"
    if run.not_run and not run.failed:
        verdict = "No step failed"
    print(f"{verdict} on {where}. The report is in {options.report}.")
    return int(bool(run.failed) or "info" in run.not_run)


if __name__ == "__main__":
    sys.exit(main())
