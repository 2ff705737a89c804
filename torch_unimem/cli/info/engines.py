"""Tries every engine afresh, and says how far each got."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch_unimem._base.units import format_bytes, format_rate
from torch_unimem.cli.tables import Block, Table
from torch_unimem.engines import choice
from torch_unimem.engines.admission import gpu_index
from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.native import why_not_native
from torch_unimem.engines.verdicts import survey, verdict_on


def _examine(name: str) -> dict[str, Any]:
    """This also mends what is stale on disk."""
    found: dict[str, Any] = {"usable": False, "self_check": None}
    if not GPUS[name].is_built():
        return found
    try:
        if not (gpus := survey(name, fresh=True)):
            GPUS[name].survey(0)  # torch finds no GPU, and the driver may say why.
            return found
    except RuntimeError as error:
        return found | {"driver_says": str(error).strip().partition("\n")[0]}
    index = gpu_index(name, gpus)
    verdict = verdict_on(name, index, gpus[index].driver_version, fresh=True)
    checked = dataclasses.asdict(verdict) | dataclasses.asdict(gpus[index])
    found = {"usable": verdict.failure is None, "gpu": index, "self_check": checked}
    return found | {"why_no_native_moves": why_not_native(name, index)}


def _why(name: str, active: str, flag: str) -> dict[str, Any]:
    if name not in ("cpu", active) and (obstacle := choice.why_not_automatic(name)):
        return {"why": obstacle.words, "step": obstacle.step, "next": obstacle.remedy}
    if flag != "auto":
        return {"why": f'the engine flag is "{flag}"'}
    if name == "cpu":
        others = f"it runs only the ops that the {active} engine leaves"
        return {"why": "no GPU engine qualifies" if name == active else others}
    passed = "its self-check passed"
    return {"why": passed if name == active else f"{active} came first"}


def describe() -> dict[str, dict[str, Any]]:
    """Return each engine's part of the report."""
    found: dict[str, dict[str, Any]]
    found = {"cpu": {"usable": True, "self_check": None}} | {name: _examine(name) for name in GPUS}
    active, flag = choice.resolve(), choice.selected()
    if engine := choice.open_engine(active):
        found[active]["holds_results"] = engine.holds_results
    return {
        name: {"used": name == active} | _why(name, active, flag) | facts
        for name, facts in found.items()
    }


def _details(engine: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "step" in engine:
        yield "stopped at", engine["step"]
    if engine.get("driver_says", engine["why"]) != engine["why"]:
        yield "the driver says", engine["driver_says"]
    if check := engine["self_check"]:
        yield "GPU", f"number {engine['gpu']}, driver {check['driver_version'] or 'of the system'}"
        if check["working_set_bytes"]:
            yield "working set", format_bytes(check["working_set_bytes"])
        failure = check["failure"]
        yield "self-check", f"failed at {check['step']}: {failure}" if failure else "passed"
    if "next" in engine:
        yield "next", engine["next"]


def blocks(engines: dict[str, dict[str, Any]]) -> Iterator[Block]:
    """Yield what to show."""
    for name, engine in engines.items():
        if why := engine.get("why_no_native_moves"):
            yield f"Native moves to {name}: no, since {why}."
        elif "why_no_native_moves" in engine:
            yield f"Native moves to {name}: yes. `torch-unimem run --as {name}` uses them."
    rows: list[Any] = [(n, "yes" if e["used"] else "no", e["why"]) for n, e in engines.items()]
    yield Table("Engines", ("engine", "used", "why"), rows, labels=3)
    rows = [(name, *detail) for name, engine in engines.items() for detail in _details(engine)]
    yield Table("How far each got", ("engine", "what", "found"), rows, labels=3)
    for name, engine in engines.items():
        if speeds := (engine["self_check"] or {}).get("speeds"):
            rows = [
                (
                    kernel,
                    *(format_rate(of[place]) for place in ("unimem", "stock")),
                    f"{of['unimem'] / of['stock']:.2f}x",
                )
                for kernel, of in speeds.items()
            ]
            columns = ("kernel", "on host memory", f"on {name}'s own", "ratio")
            yield Table(f"The speed of memory on the {name} engine", columns, rows)
            where = "the GPU's own" if engine.get("holds_results") else "the host's"
            yield from [f"Kernels run on {where} memory."] * engine["used"]
