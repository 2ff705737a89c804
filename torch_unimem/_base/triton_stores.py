"""Finds the pointers that a compiled Triton kernel may store through, in its own IR's text.

torch has such an analysis too, but importing that loads the whole compiler.
"""

import re
from collections import defaultdict

_VALUE = r"%[\w$.-]+"
_OP = re.compile(rf'\s*(?:({_VALUE})(?::\d+)?(?:, {_VALUE})* = )?"?([a-z_]+\.[\w.]+)(.*)')
# These store through their first operand.
_STORES = (
    "tt.store",
    "tt.atomic_",
    *(f"tt.descriptor_{x}" for x in ("store", "reduce", "scatter")),
)
# These make a pointer from their first operand.
_DERIVES = {"tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.expand_dims", "tt.splat"}
_DERIVES |= {"tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.reshape", "tt.trans"}
# A store through a pointer that one of these has made is not followed, and so counts for all.
_PASS_ON = ("scf.", "cf.", "arith.select", "tt.load", "tt.descriptor_load", "tt.descriptor_gather")


def stored_to(ir: str, pointers: int) -> set[int] | None:
    """Return their numbers among the kernel's `pointers` arguments. In doubt it is None."""
    arguments: list[str] | None = None
    sources: defaultdict[str, list[str | None]] = defaultdict(list)  # Regions use names again.
    targets: list[str | None] = []
    for line in ir.splitlines():
        starts_a_block = line.lstrip().startswith("^")
        for name in re.findall(f"({_VALUE})" + (": " if starts_a_block else " = %"), line):
            sources[name].append(None)  # A loop or a block carries it.
        if not (found := _OP.match(line)):
            continue
        result, op, rest = found.groups()
        first = next(iter(re.findall(_VALUE, rest)), None)
        if op == "tt.func":
            if arguments is not None:
                return None
            arguments = re.findall(rf"({_VALUE}): !tt\.ptr", rest)
        elif op.startswith(_STORES):
            targets.append(first)
        elif op not in _DERIVES and not op.startswith(_PASS_ON) and "!tt." in rest:
            return None
        if result:
            sources[result].append(first if op in _DERIVES else None)
    if arguments is None or len(arguments) != pointers:
        return None
    reached: set[str] = set()
    while targets:
        if (value := targets.pop()) is None or not (value in arguments or value in sources):
            return None
        if value not in reached:
            reached.add(value)
            targets += sources.get(value, ())
    return {number for number, name in enumerate(arguments) if name in reached}
