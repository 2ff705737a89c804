"""Checks a GPU engine on hardware and writes one JSON report. `make test-gpu` runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

SAMPLE = ["--sample", "1500", "--most-samples", "4", "--dtype", "float32,int64,bfloat16"]


def command(*arguments: str, engine: str, seconds: int) -> dict[str, Any]:
    """Return the report of one torch-unimem command, or why there is none."""
    print(f"Running {arguments[0]}", flush=True)
    try:
        done = subprocess.run(
            [sys.executable, "-m", "torch_unimem", *arguments, "--json"],
            env=os.environ | {"TORCH_UNIMEM_ENGINE": engine},
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return {"ok": False, "error": f"it did not end in {seconds} s"}
    return json.loads(done.stdout) if done.stdout else {"ok": False, "error": done.stderr[-2000:]}


def main(path: Path) -> int:
    """Run the self-check and, on the first GPU engine that passes, conformance and bench."""
    parts = {"info": command("info", engine="cpu", seconds=60)}
    engines = parts["info"].get("engines", {})
    usable = [name for name, facts in engines.items() if name != "cpu" and facts["usable"]]
    if usable:
        jobs = ["--jobs", str(min(8, os.cpu_count() or 1)), "--timeout", "30"]
        parts["conformance"] = command("conformance", *SAMPLE, *jobs, engine=usable[0], seconds=180)
        parts["bench"] = command("bench", "transfer", engine=usable[0], seconds=120)
    else:
        print(
            "No GPU engine is usable:",
            *(f"{n}: {e['why']}" for n, e in engines.items()),
            sep="\n  ",
        )
    ok = bool(usable) and all(part["ok"] for part in parts.values())
    path.write_text(json.dumps({"kind": "test-gpu", "version": 1, "ok": ok, **parts}, indent=1))
    print(f"{'Passed' if ok else 'FAILED'}. The report is in {path}.")
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
