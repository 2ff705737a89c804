"""Checks a GPU engine, real or simulated, and writes one JSON report. `make test-gpu` runs it."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests"
JOBS = str(min(8, os.cpu_count() or 1))
DTYPES = ["--dtype", "float32,int64,bfloat16", "--most-samples", "4", "--jobs", JOBS]
# These hold on any engine: they use no op whose result depends on the order of a sum.
CONTRACT = [TESTS / "storage" / "test_lifetime.py", TESTS / "move" / "test_autograd.py"]
COUNTS = TESTS / "gpu" / "test_counts.py"
Report = dict[str, Any]


class Machine:
    """Runs Python on the real GPU, or on one kind of simulated GPU."""

    def __init__(self, *simulated: str, engine: str = "cuda") -> None:
        self.name = " ".join(("simulated", *simulated)) if simulated else "hardware"
        self._python = [sys.executable, *(("-m", "simulated_gpu", *simulated) if simulated else ())]
        path = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._variables = {"TORCH_UNIMEM_ENGINE": engine, "PYTHONPATH": os.pathsep.join(path)}

    def _run(self, *arguments: Any) -> "subprocess.CompletedProcess[str]":
        command = [*self._python, "-m", *map(str, arguments)]
        environment = os.environ | self._variables
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def command(self, *arguments: str) -> Report:
        """Return the report of one torch-unimem command, or why there is none."""
        done = self._run("torch_unimem", *arguments, "--json")
        return json.loads(done.stdout) if done.stdout else {"ok": False, "output": done.stderr}

    def tests(self, *arguments: Any) -> Report:
        """Return whether these tests pass, and what pytest said."""
        done = self._run("pytest", "-qrP", "--tb=short", "-p", "no:cacheprovider", *arguments)
        return {"ok": done.returncode == 0, "output": done.stdout + done.stderr}

    def values(self, *arguments: Any) -> Report:
        """Run the tests that need kernels to compute."""
        return self.tests(TESTS / "gpu", *CONTRACT, "--ignore", COUNTS, "-n", JOBS, *arguments)

    def conformance(self, sample: int) -> Report:
        """Run a sample, which must have reached the GPU."""
        report = self.command("conformance", "--sample", str(sample), "--timeout", "120", *DTYPES)
        return report | {"ok": report["ok"] and report["engine_ops"]["launches"] > sample}

    def bench_without_values(self) -> Report:
        """Run the gpu suite where kernels compute nothing, so that no value is there to compare."""
        report = self.command("bench", "gpu", "--quick")
        suite = report.get("suites", {}).get("gpu")
        return report | {"ok": bool(suite and suite["steps"] and not suite["notes"])}


def on_hardware(engine: str) -> dict[str, Any]:
    """Return the steps for a real GPU. Only CUDA has the tests of its routes and counts."""
    gpu = Machine(engine=engine)
    steps = {
        "contract": lambda: gpu.tests(TESTS / "gpu" / "test_ordering.py", *CONTRACT),
        "conformance": lambda: gpu.conformance(1500),
        "bench": lambda: gpu.command("bench", "transfer", "gpu", "--quick"),
    }
    cuda = {"contract": lambda: gpu.values("-n", "0"), "counts": lambda: gpu.tests(COUNTS)}
    return steps | (cuda if engine == "cuda" else {})


def simulated(quick: bool) -> dict[str, Any]:
    """Return the steps for the simulated GPU."""
    coherent, registered = Machine("computing", "coherent"), Machine("computing", "registered")
    counting = Machine("counting", "registered")
    steps = {
        "counts": lambda: counting.tests(COUNTS),
        "contract, registered": lambda: registered.values(),
        "ordering, coherent": lambda: coherent.tests(TESTS / "gpu" / "test_ordering.py"),
        "conformance, registered": lambda: registered.conformance(300 if quick else 1500),
    }
    return steps | (
        {}
        if quick
        else {
            "contract, coherent": lambda: coherent.values(),
            "counts, coherent": lambda: Machine("counting", "coherent").tests(COUNTS),
            "conformance, coherent": lambda: coherent.conformance(1500),
            "bench transfer": lambda: registered.command("bench", "transfer", "--quick"),
            "bench gpu": counting.bench_without_values,
        }
    )


def main() -> int:
    """Run the self-check and, on the first GPU engine that passes, all the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--quick", action="store_true", help="the simulated GPU's part of CI")
    options = parser.parse_args()
    first = Machine("computing", "registered") if options.simulated else Machine(engine="cpu")
    print(f"Checking the engines: {first.name}", flush=True)
    parts = {"info": first.command("info")}
    engines = parts["info"].get("engines", {})
    usable = [name for name, facts in engines.items() if name != "cpu" and facts["usable"]]
    if not usable:
        reasons = [f"{name}: {facts['why']}" for name, facts in engines.items()]
        print("No GPU engine is usable:", *reasons, parts["info"].get("output", ""), sep="\n  ")
    steps = usable and (simulated(options.quick) if options.simulated else on_hardware(usable[0]))
    for name, step in (steps or {}).items():
        start = time.monotonic()
        part = parts[name] = step()
        verdict = "passed" if part["ok"] else "FAILED"
        print(f"{name}: {verdict} in {time.monotonic() - start:.0f} s", flush=True)
        if not part["ok"]:
            print(part.get("output") or json.dumps(part.get("failures"), indent=1), flush=True)
    ok = bool(usable) and all(part["ok"] for part in parts.values())
    head = {"kind": "test-gpu", "version": 1, "ok": ok, "simulated": options.simulated}
    options.report.write_text(json.dumps(head | parts, indent=1))
    where = "the simulated GPU" if options.simulated else "hardware"
    print(f"{'Passed' if ok else 'FAILED'} on {where}. The report is in {options.report}.")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
