"""The path of native moves: a stock GPU, in a process that has the flag on."""

from typing import Any

from torch_unimem.engines.gpus import GPUS
from torch_unimem.engines.native import why_not_native
from torch_unimem.redirection import NATIVE_FLAG

SUFFIX = ", no copy"
ENVIRONMENT = {NATIVE_FLAG: "1"}


def gpus(result: dict[str, Any]) -> list[str]:
    """Return the GPUs that have the path. A suite's `result` gets a note on each that has not."""
    reasons = {kind: why_not_native(kind) for kind, gpu in GPUS.items() if not gpu.missing()}
    result["notes"] += [f"Left out {kind}{SUFFIX}: {why}." for kind, why in reasons.items() if why]
    return [kind for kind, why in reasons.items() if not why]
