"""What a command shows, for the terminal or as Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from torch_unimem._base.units import printable


@dataclass
class Table:
    """Rows of text. The first `labels` columns are words, and the others figures."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1


Block = Table | str


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _escaped(text: str) -> str:
    """An underscore inside a word means nothing to Markdown."""
    return re.sub(r"[\\`*|<\[\]~&]|(?<!\w)_|_(?!\w)|^[#>]", r"\\\g<0>", text, flags=re.M)


def print_blocks(blocks: Iterable[Block], console: Console) -> None:
    """Print tables and lines of text."""
    for block in blocks:
        if isinstance(block, str):
            console.print(_lines(block), soft_wrap=console.width > 80)
            continue
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for position, column in enumerate(block.columns):
            justify = "left" if position < block.labels else "right"
            table.add_column(printable(column), justify=justify, overflow="fold")  # type: ignore[arg-type]
        for row in block.rows:
            table.add_row(*map(printable, row))
        console.print(f"\n{printable(block.title)}", soft_wrap=True)
        console.print(table)


def _markdown(block: Block) -> str:
    if isinstance(block, str):
        return _escaped(_lines(block.strip()))
    rule = ["---" if i < block.labels else "--:" for i in range(len(block.columns))]
    cells = [[_escaped(printable(cell)) for cell in row] for row in (block.columns, *block.rows)]
    rows = (f"| {' | '.join(row)} |" for row in (cells[0], rule, *cells[1:]))
    return f"**{_escaped(printable(block.title))}**\n\n" + "\n".join(rows)


def as_markdown(blocks: Iterable[Block]) -> str:
    """Return text to paste into a forum."""
    return "\n\n".join(map(_markdown, blocks))
