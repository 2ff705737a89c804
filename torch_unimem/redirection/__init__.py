"""Runs a program that was written for "cuda", "mps" or "xpu" on unimem."""

import atexit
import contextlib
import os
import sys
from pathlib import Path

from torch_unimem import adapters, settings
from torch_unimem.auditing import AuditReport, audit
from torch_unimem.engines.gpus import GPUS
from torch_unimem.units import format_bytes

# startup/sitecustomize.py reads the first and the last as well.
VARIABLE = "TORCH_UNIMEM_REDIRECT"
KIND = "TORCH_UNIMEM_REDIRECT_AS"
REPORTER = "TORCH_UNIMEM_REDIRECT_REPORTER"  # The process that `torch-unimem run` became.
STARTUP = str(Path(__file__).with_name("startup"))
_auditing = contextlib.ExitStack()


def redirect_child_processes(discrete: bool, kind: str) -> None:
    """Have each Python that starts from here on call redirect() when it imports torch."""
    os.environ[VARIABLE] = "discrete" if discrete else "1"
    os.environ[KIND] = kind
    path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([STARTUP, *path]))


def _summarize(report: AuditReport, process: int) -> None:
    if os.getpid() == process:
        rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
        up, down = format_bytes(report.uploaded_bytes), format_bytes(report.downloaded_bytes)
        traffic = f", {up} uploaded, {down} downloaded" if report.traffic else ""
        print(
            f"torch-unimem{rank}: {format_bytes(report.retagged_bytes)} not copied, "
            f"{format_bytes(report.copied_bytes)} copied, {report.cpu_ops} ops on the CPU{traffic}",
            file=sys.stderr,
        )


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
        from torch_unimem.redirection import modules, names, refusals, saving, tensor_types

        for part in (names, modules, saving):
            part.apply(kind)
        refusals.apply()
        tensor_types.apply()
        adapters.always = True
        # Under `run`, the process that the user started reports, and so does each of torchrun's.
        is_a_rank = os.environ.get(REPORTER) == str(os.getppid()) and "RANK" in os.environ
        if is_a_rank or os.environ.get(REPORTER) == str(os.getpid()):
            atexit.register(_summarize, _auditing.enter_context(audit()), os.getpid())
    if discrete:
        settings.set_flags(strict_devices=True)
    for name in ("transfer", "random"):
        os.environ[f"TORCH_UNIMEM_{name.upper()}"] = settings.get_flags()[name]
    redirect_child_processes(discrete or os.environ.get(VARIABLE) == "discrete", kind)


def resume_redirect() -> None:
    """Call redirect() if the process that started this one did."""
    if mode := os.environ.get(VARIABLE):
        redirect(discrete=mode == "discrete", kind=os.environ.get(KIND))
