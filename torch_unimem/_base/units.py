"""Quantities and text as people read them."""

import re


def parse_bytes(size: int | str) -> int:
    """Return the bytes in a size such as 4096, "4G", "4 GiB" or "512mb". Every unit is binary."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])i?)?b?", str(size).strip().lower())
    nbytes = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else -1
    if not 0 <= nbytes < 2**60:
        raise ValueError(f"{size!r} is not a size. Give bytes, or a size such as 4G or 512 MiB.")
    return nbytes


def format_bytes(count: float) -> str:
    """Return a size in binary units, such as "4 KiB" or "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{round(count, 0 if unit == 'B' else 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"


def format_seconds(seconds: float) -> str:
    """Return a duration to three digits, such as "1.25 us"."""
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_rate(bytes_per_second: float | None) -> str:
    """Return a bandwidth in decimal gigabytes, as links are rated."""
    return "-" if bytes_per_second is None else f"{bytes_per_second / 1e9:,.1f} GB/s"


def format_spread(seconds: dict[str, float]) -> str:
    """Return the distance between the quartiles as a share of the median, if there is one."""
    spread = (seconds["q3"] - seconds["q1"]) / seconds["median"]
    return f"{spread:.0%}" if seconds["rounds"] > 1 else "-"


def printable(text: str) -> str:
    """Return one line in which control characters, which may come from a file, are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
