"""Run torch's own test databases on the device, against the CPU."""

import argparse
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch_unimem.cli.conformance.results import CaseResult
from torch_unimem.cli.conformance.selection import select
from torch_unimem.cli.conformance.trial import Verdict
from torch_unimem.cli.conformance.workers import Setup, run_cases
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import describe_machine, new_report, progress_bar
from torch_unimem.cli.tables import Block, Table
from torch_unimem.device.settings import get_flags, set_flags
from torch_unimem.engines import choice

COLUMNS = ("cases", *(verdict.value for verdict in Verdict))
# An op that a GPU engine leaves to the CPU passes too. Too many of these say nothing of the GPU.
UNEXPECTED_FALLBACKS = ("the engine has no kernel", "the engine's kernel refused")
LEAST_LAUNCHED = 0.9


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add(
        "-k",
        dest="patterns",
        action="append",
        default=[],
        metavar="TEXT",
        help='run the cases whose name, like "ops/add/forward/float32", contains TEXT; '
        "* is a wildcard; may be repeated",
    )
    add(
        "--dtype",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        help="run only these dtypes, such as float32,int64",
    )
    add("--jobs", "-j", type=_positive, default=os.cpu_count() or 1, help="worker processes")
    add("--sample", type=_positive, metavar="N", help="run a seeded choice of N cases")
    add("--most-samples", type=_positive, metavar="N", help="run at most N samples of each case")
    add("--timeout", type=_positive, default=600, metavar="SECONDS", help="for one case")
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import MODULE in every worker first, to check the kernels that it registers",
    )


def summarize(results: list[CaseResult]) -> dict[str, Any]:
    """Return the counts by check, and every failure and skip with its reason."""
    checks: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        suite, _, check, _ = result.name.split("/")
        checks[f"{suite}/{check}"].update(result.samples, cases=1)
    total = sum(checks.values(), Counter[str]())
    results = sorted(results, key=lambda result: result.name)
    launches = sum(result.launches for result in results)
    fallbacks = sum((result.fallbacks for result in results), Counter[str]())
    unexpected = sum(fallbacks[reason] for reason in UNEXPECTED_FALLBACKS)
    enough = launches >= LEAST_LAUNCHED * (launches + unexpected)
    return {
        "ok": total["failed"] == 0 and enough,
        "engine_ops": {"launches": launches, "fallbacks": dict(fallbacks), "enough": enough},
        "total": {column: total[column] for column in COLUMNS},
        "checks": {name: {c: row[c] for c in COLUMNS} for name, row in sorted(checks.items())},
        "failures": {r.name: r.failures for r in results if r.failures},
        "skips": {r.name: dict(r.skips) for r in results if r.skips},
        "same_errors": {r.name: dict(r.same_errors) for r in results if r.same_errors},
    }


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Run the chosen cases and return the report."""
    try:
        set_flags(engine=choice.resolve())
    except RuntimeError as error:
        raise CommandError(str(error)) from None
    names = select(options.patterns, options.dtype, options.sample)
    threads = max(1, (os.cpu_count() or 1) // options.jobs)
    setup = Setup(get_flags(), options.imports, options.most_samples, threads, options.timeout)
    results = []
    with progress_bar() as progress:
        task = progress.add_task("starting", total=len(names))
        for result in run_cases(names, options.jobs, setup):
            results.append(result)
            if result.failures:
                progress.console.print(f"FAILED {result.name}", markup=False, highlight=False)
            progress.update(task, advance=1, description=f"{result.name.split('/')[1][:30]:<30}")
    return new_report("conformance") | summarize(results)


def blocks(report: dict[str, Any]) -> Iterator[Block]:
    """Yield the table of samples by check, then every skip and failure."""
    yield describe_machine(report)
    yield 'A sample that is compared with the CPU runs with random="cpu", so that both draw alike.'
    yield Table(
        'The last four columns count samples. "same error": both sides refuse it alike.',
        ("check", *(column.replace("_", " ") for column in COLUMNS)),
        [
            (name, *(f"{row[column]:,}" for column in COLUMNS))
            for name, row in [*report["checks"].items(), ("total", report["total"])]
        ],
    )
    if (ops := report["engine_ops"])["launches"] or ops["fallbacks"]:
        rows = [("on the GPU", ops["launches"]), *sorted(ops["fallbacks"].items())]
        yield Table(
            "Where the ops ran, or why on the CPU", ("", "ops"), [(w, f"{n:,}") for w, n in rows]
        )
    if not ops["enough"]:
        yield f"FAILED: the GPU ran under {LEAST_LAUNCHED:.0%} of the ops that it was offered."
    for name, reasons in report["skips"].items():
        for reason, count in reasons.items():
            yield f"SKIPPED {name}: {reason} ({count} samples)"
    for name, messages in report["failures"].items():
        yield f"FAILED {name}: {messages[0]}"
