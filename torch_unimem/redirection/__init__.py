"""Runs a program that was written for "cuda", "mps" or "xpu" on unimem."""

import contextlib
import os
from pathlib import Path

import torch

from torch_unimem import adapters
from torch_unimem._audit.auditing import AuditReport, audit
from torch_unimem.device import settings
from torch_unimem.engines.gpus import GPUS

# startup/sitecustomize.py reads VARIABLE and REPORTER as well.
VARIABLE = "TORCH_UNIMEM_REDIRECT"
NATIVE = "native"  # Its value where nothing is redirected.
KIND = "TORCH_UNIMEM_REDIRECT_AS"
# The Python that prints the totals. Empty below a command, where each topmost Python does.
REPORTER = "TORCH_UNIMEM_REDIRECT_REPORTER"
NATIVE_FLAG = "TORCH_UNIMEM_NATIVE_MOVES"
STARTUP = str(Path(__file__).with_name("startup"))
_auditing = contextlib.ExitStack()
_report: AuditReport | None = None


def _import_in_child_processes(mode: str) -> None:
    os.environ[VARIABLE] = mode
    path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([STARTUP, *path]))


def redirect_child_processes(discrete: bool, kind: str) -> None:
    """Have each Python that starts from here on call redirect() when it imports torch."""
    os.environ[KIND] = kind
    _import_in_child_processes("discrete" if discrete else "1")


def move_natively_in_child_processes() -> None:
    """Have each Python that starts from here on turn native moves on when it imports torch."""
    os.environ[NATIVE_FLAG] = "1"
    _import_in_child_processes(NATIVE)


def _start_the_totals() -> None:
    global _report
    if REPORTER in os.environ and not _report:
        _report = _auditing.enter_context(audit())


def totals() -> dict[str, int]:
    """Return what this process has done, for the line that startup/sitecustomize.py prints."""
    if not _report:
        return {}
    names = (
        "retagged_bytes",
        "copied_bytes",
        "launches",
        "uploaded_bytes",
        "downloaded_bytes",
        "in_place_bytes",
    )
    on_the_cpu = "fallbacks" if _report.launches or _report.fallbacks else "cpu_ops"
    return {name: getattr(_report, name) for name in names} | {on_the_cpu: _report.cpu_ops}


def redirect(discrete: bool = False, kind: str | None = None) -> None:
    """From here on "cuda", "mps" and "xpu" mean unimem, in child processes too.

    With `discrete`, mixing devices is an error as it is on CUDA. `kind` is the one of the three
    that the program finds available, by default "cuda".
    """
    if not isinstance(discrete, bool):
        raise TypeError(f"redirect() takes discrete=True or False, not {discrete!r}.")
    if kind is not None and kind not in tuple(GPUS):
        raise ValueError(f"Invalid kind {kind!r}. The choices are: {', '.join(map(repr, GPUS))}.")
    if adapters.always and kind not in (None, os.environ[KIND]):
        raise RuntimeError(
            f"This process is already redirected as {os.environ[KIND]!r}, which cannot be undone. "
            f"Start it with `torch-unimem run --as {kind}`."
        )
    kind = kind or (os.environ[KIND] if adapters.always else "cuda")
    if not adapters.always:
        from torch_unimem.redirection import (
            addresses,
            features,
            modules,
            names,
            refusals,
            saving,
            tensor_types,
        )

        for part in (names, modules, saving):
            part.apply(kind)
        if kind == "cuda" and torch.backends.cuda.is_built():
            addresses.apply()
        features.apply()
        refusals.apply()
        tensor_types.apply()
        adapters.always = True
        _start_the_totals()
    if discrete:
        settings.set_flags(strict_devices=True)
    for name in ("transfer", "random"):
        os.environ[f"TORCH_UNIMEM_{name.upper()}"] = settings.get_flags()[name]
    redirect_child_processes(discrete or os.environ.get(VARIABLE) == "discrete", kind)


def resume_redirect() -> None:
    """Call redirect() if the process that started this one did."""
    if (mode := os.environ.get(VARIABLE)) == NATIVE:
        _start_the_totals()
    elif mode:
        redirect(discrete=mode == "discrete", kind=os.environ.get(KIND))
