"""Importing this fails unless the extension was built for the installed torch.

Loading it beside another torch would end in an undefined symbol, or worse, in none.
"""

import importlib.util
import re
import sys
from pathlib import Path

import torch


def _source() -> str | None:
    """Return what pip should build from, if the installation records that."""
    import json
    from importlib import metadata

    for found in metadata.distributions(name="torch_unimem"):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
        if origin and not origin["url"].endswith(".whl"):
            editable = origin.get("dir_info", {}).get("editable")
            return f"{'--editable ' if editable else ''}{origin['url']}"
    return None


def _check() -> None:
    spec = importlib.util.find_spec("torch_unimem._C")
    if spec is None or spec.origin is None:
        raise ImportError(
            f"The extension in {Path(__file__).parent} is not built. Run `make build` in the "
            "checkout or, to use an installed torch_unimem, start Python in another folder."
        )
    mark = re.search(rb"Built for torch==([^;]+);", Path(spec.origin).read_bytes())
    built, installed = mark[1].decode() if mark else "", torch.__version__.partition("+")[0]
    if built == installed:
        return
    pip = f"{sys.executable} -m pip install"
    remedies = [f"To go back to that torch, run:\n  {pip} torch=={built}"]
    if source := _source():
        rebuild = f"{pip} --no-build-isolation --no-deps --force-reinstall --no-cache-dir {source}"
        remedies.insert(0, f"To rebuild it, run:\n  {pip} 'setuptools>=77' ninja && {rebuild}")
    problem = f"torch_unimem was built for torch {built}, but torch {installed} is installed."
    raise ImportError("\n".join([problem, *remedies]))


_check()
