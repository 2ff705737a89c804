"""Quantities as people read them."""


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
