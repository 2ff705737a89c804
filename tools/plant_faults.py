"""Shows that the simulated GPU catches faults: it removes a line at a time, and a test must fail.

One copy of the package is built, in which the variable UNIMEM_FAULT skips the line that it names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "faults"


class Fault(NamedTuple):
    """A statement to skip, and the test of tests/gpu that has to notice."""

    file: str
    statement: str
    test: str
    followed_by: str = ""  # Tells it from others like it.
    machine: str = "registered"


FAULTS = {
    "the wait after a write that the host can see": Fault(
        "tensor/reach.cpp", "pending::wait();", "is_done_when_the_op_returns", "\n}"
    ),
    "the wait at a host write": Fault(
        "storage/doors.cpp",
        "pending::wait_for(position);",
        "does_not_reach_an_earlier_kernel",
        "\n}",
    ),
    "the wait before the host fills a reused block": Fault(
        "pool/allocators.cpp",
        "pending::wait_for(heap == pool::kPinned ? pool::last_pinned_free.load() : UINT64_MAX);",
        "rehomed_to_a_freed_block",
    ),
    "the keep-alive of freed operands": Fault(
        "storage/buffer.cpp",
        "pending::keep(std::move(dying), nbytes, is_pinned);",
        "operands_outlive",
    ),
    "the keep-alive of released segments": Fault(
        "pool/state.cpp", "pending::keep(std::move(segment), nbytes);", "the_cache_gives_up"
    ),
    "the wait before the copy at a first write": Fault(
        "storage/relocation.cpp", "pending::wait();", "first_write_copies_what", "  // For writes"
    ),
    "the wait at the host's door": Fault(
        "storage/doors.cpp", "pending::wait();", "never_reads_a_result_early", "\n}"
    ),
    "the wait at a move to the host": Fault(
        "move/retag.cpp",
        "if (device.is_cpu() && !non_blocking) queue::synchronize();",
        "never_reads_a_result_early",
        "\n  if (device.is_cpu() && non_blocking",
    ),
    "the drop of replicas at a host write": Fault(
        "storage/doors.cpp",
        "drop_replicas(lock, *holder);",
        "shared_bytes_are_uploaded_once",
        machine="discrete",
    ),
    "the drop of replicas at a door": Fault(
        "storage/doors.cpp", "drop_replicas(lock, *written);", "stale_replica", machine="discrete"
    ),
    "the upload stream's wait for earlier kernels": Fault(
        "residency/link.cpp",
        "left ? left->block(second) : engine.record(/*timed=*/false)->block(second);",
        "streams_the_rest",
        machine="discrete",
    ),
    "the kernels' wait for the upload stream": Fault(
        "residency/link.cpp",
        "done.block(*engine.stream());",
        "streams_the_rest",
        machine="discrete",
    ),
    "the overwriter's hold on its new bytes": Fault(
        "storage/relocation.cpp",
        "how.use->group->make_exclusive(lock, *how.use);",
        "readers_never_see_an_overwrites_new_bytes",
    ),
    "a graph's hold on its operands": Fault(
        "residency/capture.cpp",
        "hold(lock, *block);",
        "later_writes_reach_a_graph",
    ),
    "the wait for a collective": Fault(
        "ordering/side_work.cpp",
        "engine_.on_its_stream(block_stream);",
        "one_processs_gradients",
        "\n    } catch (...)",
    ),
    "a kernel's wait for an unawaited collective": Fault(
        "storage/doors.cpp",
        "join_collectives_on(*use.storage);",
        "keeps_its_operands_and_their_order",
    ),
}


def build() -> None:
    """Build the copy."""
    shutil.rmtree(WORK, ignore_errors=True)
    for folder in ("csrc", "third_party", "torch_unimem"):
        shutil.copytree(ROOT / folder, WORK / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, WORK)
    for name, (file, statement, _, rest, _) in FAULTS.items():
        path = WORK / "csrc" / file
        before, after = path.read_text().split(statement + rest)  # It stands there once.
        kept = f'std::string_view(std::getenv("UNIMEM_FAULT")) != "{name}"'
        path.write_text(f"{before}{{ if ({kept}) {{ {statement} }} }}{rest}{after}")
    path_first = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=WORK, env=os.environ | {"PATH": path_first}, check=True)


def passes(fault: str, tests: str, machine: str) -> bool:
    """Return whether the tests pass on the simulated GPU, without the named statement."""
    python = [sys.executable, "-m", "simulated_gpu", "computing", machine]
    pytest = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", tests]
    variables = {
        "UNIMEM_FAULT": fault,
        "PYTHONPATH": os.pathsep.join([str(WORK), str(ROOT / "tests/support")]),
        "TORCH_UNIMEM_SELF_CHECK": "0",
    }
    done = subprocess.run(
        [*python, *pytest, ROOT / "tests/gpu", ROOT / "tests/moves/test_overwrites.py"],
        cwd=WORK,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, 1):  # Anything else is no verdict of a test.
        sys.exit(done.stdout + done.stderr)
    return done.returncode == 0


def main() -> None:
    """Exit with an error unless every fault is caught."""
    build()
    for machine in {fault.machine for fault in FAULTS.values()}:
        tests = " or ".join(fault.test for fault in FAULTS.values() if fault.machine == machine)
        if not passes("none", tests, machine):
            sys.exit("The tests fail with nothing removed.")
    missed = False
    for name, fault in FAULTS.items():
        missed |= (passed := passes(name, fault.test, fault.machine))
        print(f"Without {name}: {'MISSED' if passed else 'a test fails'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
