"""The transfer suite, which answers: is the move a copy?"""

import argparse
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from torch_unimem._base.units import format_bytes, format_rate, format_seconds, format_spread
from torch_unimem.cli.bench import no_copy
from torch_unimem.cli.bench.processes import measuring_process, row
from torch_unimem.cli.bench.selection import check_names
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.info.links import gpu_links
from torch_unimem.cli.reports import progress_bar
from torch_unimem.cli.tables import Block, Table
from torch_unimem.engines.gpus import GPUS
from torch_unimem.redirection import NATIVE_FLAG

SIZES = [2**power for power in (12, 16, 20, 24, 28, 30, 32)]
QUICK_SIZES = SIZES[:4]
STOCK = "the stock paths"
ADD_BYTES = 2**28
# A source and its copy are alive at once; the third share is left to the rest of the machine.
SHARES_OF_MEMORY = 3
# To keep the default run short, larger sizes go only to the device, along the main paths.
LARGEST_FOR_ALL = 2**30
MAIN_PATHS = ("unimem", "host copy", *GPUS)
MOST_SPREAD = 0.25  # Of a time whose ratio is worth quoting.


def sizes_that_fit(wanted: list[int], available: int) -> tuple[list[int], list[str]]:
    """Return the sizes that `available` bytes have room for, and a note on any others."""
    sizes = [size for size in wanted if size * SHARES_OF_MEMORY <= available]
    if not sizes:
        raise CommandError(
            f"only {format_bytes(available)} of RAM is available. Use smaller --sizes."
        )
    if sizes == wanted:
        return sizes, []
    left_out = ", ".join(map(format_bytes, wanted[len(sizes) :]))
    return sizes, [f"Left out {left_out}: only {format_bytes(available)} of RAM is available."]


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Measure unimem in one process and the stock paths in another."""
    available = psutil.virtual_memory().available
    sizes, notes = sizes_that_fit(
        options.sizes or (QUICK_SIZES if options.quick else SIZES), available
    )
    gpus = [dataclasses.asdict(gpu) for gpu in gpu_links()]
    result: dict[str, Any] = {"moves": [], "matrix": [], "gpus": gpus, "notes": notes}
    with (
        progress_bar() as progress,
        measuring_process(False) as stock,
        measuring_process(True, {NATIVE_FLAG: "0"}) as ours,
        contextlib.ExitStack() as more,
    ):
        sides = {"unimem": ours, STOCK: stock}
        if no_copy.gpus(result):
            sides["native moves"] = more.enter_context(measuring_process(True, no_copy.ENVIRONMENT))
        if not options.paths:
            with row(result, "the large add", ours=True):
                nbytes = min(ADD_BYTES, sizes[-1], available // 32 * 4)
                result["add"] = ours.ask("measure_add", nbytes)
        paths: dict[tuple[str, bool], list[str]] = {}
        for side, outward in itertools.product(sides, (True, False)):
            with row(result, side, ours=side != STOCK):
                paths[side, outward] = sides[side].ask("route_names", side != STOCK, outward)
        if len(paths) == 2 * len(sides):  # Otherwise a process has failed, and a note says why.
            check_names("path", options.paths, [*paths["unimem", True], *paths[STOCK, True]])
        plan = [
            (side, outward, path, size)
            for outward, size, side in itertools.product((True, False), sizes, sides)
            for path in paths.get((side, outward), ())
            if not options.paths or path.removesuffix(no_copy.SUFFIX) in options.paths
            if options.sizes
            or size <= LARGEST_FOR_ALL
            or (outward and path.removesuffix(no_copy.SUFFIX) in MAIN_PATHS)
        ]
        for side, outward, path, size in progress.track(plan, description="transfer"):
            way = "to the device" if outward else "to the host"
            with row(result, f"{format_bytes(size)} {way} on {path}", ours=side != STOCK):
                move = sides[side].ask("measure_move", side != STOCK, outward, path, size)
                result["moves"].append(move)
        for backend, process in () if options.paths else ((True, ours), (False, stock)):
            with row(result, "copies between devices", backend):
                result["matrix"] += process.ask("measure_matrix", backend, min(2**26, sizes[-1]))
    return result


def verdicts(result: dict[str, Any]) -> dict[str, str]:
    """Return whether each path copies, judged at its largest size in each direction."""
    found: dict[str, dict[str, str]] = {}
    for move in sorted(result["moves"], key=lambda move: move["bytes"]):
        alone, with_use = move["seconds"]["median"], move["with_use_seconds"]["median"]
        weightless = move["added_resident_bytes"] + move["added_device_bytes"] < move["bytes"] / 4
        late = "does not copy, until a write" if weightless and alone < with_use / 20 else "copies"
        verdict = "does not copy" if move["shared"] else late
        found.setdefault(move["path"], {})[move["direction"]] = verdict
    return {
        path: ways.popitem()[1]
        if len(set(ways.values())) == 1
        else "; ".join(f"{v} {w}" for w, v in ways.items())
        for path, ways in found.items()
    }


def _row(move: dict[str, Any], links: dict[str, float]) -> Sequence[str]:
    with_use = move["with_use_seconds"]["median"]
    added = format_bytes(move["added_resident_bytes"])
    if move["added_device_bytes"]:
        added += f" + {format_bytes(move['added_device_bytes'])} GPU"
    # A path that copies nothing in the move carries its bytes during the use.
    gpu = move["path"].split()[0]
    rate = move["bytes"] / (move["seconds"]["median"] if gpu in GPUS else with_use)
    return (
        format_bytes(move["bytes"]),
        move["path"],
        format_seconds(move["seconds"]["median"]),
        format_spread(move["seconds"]),
        format_seconds(with_use),
        format_seconds(move["cold_seconds"]),
        format_seconds(move["cold_with_use_seconds"]),
        added,
        format_rate(rate) + (f", {rate / links[gpu]:.0%} of the link" if links.get(gpu) else ""),
        "yes" if move["shared"] else "no",
    )


def _matrix(copies: list[dict[str, Any]]) -> Table:
    rates = {(c["from"], c["to"]): c["bytes"] / c["seconds"]["median"] for c in copies}
    devices = list(dict.fromkeys(origin for origin, _ in rates))
    rows: list[Sequence[str]] = [
        (a, *(format_rate(rates.get((a, b))) for b in devices)) for a in devices
    ]
    return Table(
        f"copy_ of {format_bytes(copies[0]['bytes'])} between devices", ("from, to", *devices), rows
    )


def blocks(result: dict[str, Any]) -> Iterator[Block]:
    """Yield the detail."""
    links = {gpu["engine"]: gpu["bytes_per_second"] for gpu in reversed(result["gpus"])}
    columns = (
        "size",
        "path",
        "move",
        "spread",
        "+ use",
        "cold",
        "cold + use",
        "added memory",
        "bandwidth",
        "shared",
    )
    for direction in ("to device", "to host"):
        rows = [_row(move, links) for move in result["moves"] if move["direction"] == direction]
        yield Table(
            f"Moves {direction}. A use reads and writes every element.", columns, rows, labels=2
        )
    if result["matrix"]:
        yield _matrix(result["matrix"])
    if "add" in result:
        add = {name: seconds["median"] for name, seconds in result["add"]["seconds"].items()}
        yield (
            f"u + u on {format_bytes(result['add']['bytes'])}: {format_seconds(add['unimem'])}, "
            f"which is {add['unimem'] / add['cpu_out']:.2f}x the CPU's torch.add(x, x, out=o) and "
            f"{add['unimem'] / add['cpu']:.2f}x the CPU's x + x."
        )


def _fresh(move: dict[str, Any]) -> float:
    return float(move["fresh_with_read_seconds"]["median"])


def stock_beside(move: dict[str, Any], moves: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the fastest stock GPU's move of that size or, without a GPU, the host's copy."""
    has_gpu = any(other["path"] in GPUS for other in moves)
    stocks = [
        other
        for other in moves
        if (other["bytes"], other["direction"]) == (move["bytes"], move["direction"])
        and (other["path"].split()[0] in GPUS if has_gpu else other["path"] == "host copy")
    ]
    return min(stocks, key=_fresh, default=None)


def is_noisy(seconds: dict[str, float]) -> bool:
    """Return whether the rounds differ too much for their median to be quoted."""
    return seconds["q3"] - seconds["q1"] > MOST_SPREAD * seconds["median"]


def _headline(moves: list[dict[str, Any]]) -> Iterator[Block]:
    rows, noisy = [], []
    for move in moves:
        cells, stock = _row(move, {}), stock_beside(move, moves)
        times = move["fresh_with_read_seconds"]
        ratio = f"{_fresh(move) / _fresh(stock):.2f}" if stock else "-"
        timed = format_seconds(times["median"]), format_spread(times), ratio
        rows.append((*cells[:2], *timed, cells[2], cells[7]))
        noisy += [f"{cells[0]} on {cells[1]}"] * is_noisy(times)
    columns = ("size", "path", "move + read", "spread", "x stock", "move alone", "added memory")
    yield Table("A new source's move to the device, and its first read", columns, rows, labels=2)
    yield from (f"The machine was too noisy for the ratio of {row}." for row in noisy)


def summary(result: dict[str, Any]) -> Iterator[Block]:
    """Yield the verdicts, and the smallest and the largest move that every path made."""
    found = list(verdicts(result).items())
    yield Table("Is the move a copy?", ("path", "verdict"), found, labels=2)
    moves = [move for move in result["moves"] if move["direction"] == "to device"]
    sizes = sorted({move["bytes"] for move in moves})
    shown = [*sizes[:1], *[size for size in sizes if size <= LARGEST_FOR_ALL][-1:]]
    if all("fresh_with_read_seconds" in move for move in moves):
        yield from _headline([move for move in moves if move["bytes"] in shown])
    else:  # A report without them.
        rows = [_row(move, {}) for move in moves if move["bytes"] in shown]
        yield Table(
            "Moves to the device, of one source. A use reads and writes every element.",
            ("size", "path", "move", "+ use", "added memory"),
            [(*cells[:3], cells[4], cells[7]) for cells in rows],
            labels=2,
        )
    for what, prefix in (("A unimem move", ""), ("A tensor's first move", "first_")):
        if ratios := [
            move[f"{prefix}seconds"]["median"] / move[f"{prefix}detach_seconds"]["median"]
            for move in result["moves"]
            if move["path"] == "unimem" and f"{prefix}detach_seconds" in move
        ]:
            yield f"{what} takes {min(ratios):.2f}x to {max(ratios):.2f}x the time of detach()."
