"""Draws a report, with matplotlib."""

from pathlib import Path
from typing import Any

from torch_unimem._base.units import format_bytes, format_seconds
from torch_unimem.cli.bench import contest
from torch_unimem.cli.errors import CommandError
from torch_unimem.cli.reports import describe_machine


def check_possible(path: Path) -> None:
    """Fail before the run if the plot could not be made after it."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CommandError("--plot needs matplotlib. Run: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(
            f"cannot tell an image format from {path}. End it in .png, .svg or .pdf."
        )


def _transfer(panel: Any, result: dict[str, Any]) -> None:
    moves = [move for move in result["moves"] if move["direction"] == "to device"]
    titles = {
        "seconds": "The move alone",
        "with_use_seconds": "The move, then a pass that reads and writes",
    }
    pair = panel.subplots(1, 2, sharey=True)
    for axes, (key, title) in zip(pair, titles.items(), strict=True):
        for number, path in enumerate(dict.fromkeys(move["path"] for move in moves)):
            points = [
                (move["bytes"], move[key]["median"]) for move in moves if move["path"] == path
            ]
            style = {
                "linestyle": "-" if path.startswith("unimem") else "--",
                "marker": "os^Dv<>"[number % 7],
            }
            axes.loglog(*zip(*points, strict=True), label=path, markersize=4, **style)
        sizes = sorted({move["bytes"] for move in moves})
        axes.set_xticks(sizes, map(format_bytes, sizes), fontsize=8, rotation=30)
        axes.yaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(title)
    pair[0].set_ylabel("time to the device")
    pair[0].legend()


def _bars(panel: Any, suite: str, result: dict[str, Any]) -> None:
    axes, names = panel.subplots(), list(result["seconds"])
    stock = result.get("gpu", contest.STOCK)
    paths = [path for path in contest.paths_in(result) if path != stock]
    for number, path in enumerate(paths):
        rows = [row for row, name in enumerate(names) if path in result["seconds"][name]]
        speeds = [ratio - 1 for ratio in contest.ratios(result, stock, path, names)]
        places = [row + 0.8 * ((number + 0.5) / len(paths) - 0.5) for row in rows]
        bars = axes.barh(places, speeds, 0.8 / len(paths), left=1, label=path)
        axes.bar_label(bars, [f"{speed + 1:.2f}x" for speed in speeds], fontsize=6, padding=2)
    axes.set(
        xscale="log",
        title=f"{suite}: speed over the stock {stock.upper()}",
        xticks=[1],
        xticklabels=["1x"],
    )
    axes.set_yticks(range(len(names)), names)
    axes.use_sticky_edges = False
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def draw(report: dict[str, Any], path: Path) -> None:
    """Write an image with a panel for each suite."""
    from matplotlib.figure import Figure

    suites = report["suites"]
    figure = Figure(figsize=(10, 4 * len(suites)), layout="constrained")
    figure.suptitle(describe_machine(report), fontsize=9)
    for panel, suite in zip(
        figure.subfigures(len(suites), squeeze=False).flat, suites, strict=True
    ):
        if suite == "transfer":
            _transfer(panel, suites[suite])
        else:
            _bars(panel, suite, suites[suite])
    figure.savefig(path, dpi=110)
