"""Picks the cases that a run is about."""

import fnmatch
import random
from collections.abc import Sequence

import torch

from torch_unimem.cli.conformance.catalog import all_cases, dtype_name
from torch_unimem.cli.conformance.trial import SEED
from torch_unimem.cli.errors import CommandError


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatch(name.lower(), f"*{pattern.lower()}*")


def select(
    patterns: Sequence[str] = (), dtypes: Sequence[str] = (), sample: int | None = None
) -> list[str]:
    """Return the names that match any pattern and any dtype; with `sample`, a seeded few."""
    try:
        cases = all_cases()
    except ModuleNotFoundError as error:
        raise CommandError(
            f"torch's test databases need {error.name}. Run: pip install hypothesis scipy"
        ) from None
    known = {case.dtype for case in cases.values()} - {None}
    wanted = [getattr(torch, name.strip().removeprefix("torch."), None) for name in dtypes]
    for name, dtype in zip(dtypes, wanted, strict=True):
        if dtype not in known:
            choices = ", ".join(sorted(map(dtype_name, known)))
            raise CommandError(f"no case has the dtype {name!r}. The dtypes are: {choices}.")
    names = [
        name
        for name, case in cases.items()
        if (not patterns or any(_matches(name, pattern) for pattern in patterns))
        and (not wanted or case.dtype in wanted)
    ]
    if not names:
        raise CommandError('no case matches. Names look like "ops/add/forward/float32".')
    if sample is not None and sample < len(names):
        chosen = set(random.Random(SEED).sample(names, sample))
        names = [name for name in names if name in chosen]
    return names
