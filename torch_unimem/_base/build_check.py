"""Importing this loads the extension that was built for the installed torch, or fails.

Loading it beside another torch would end in an undefined symbol, or worse, in none.
"""

import importlib.machinery
import re
import shlex
import sys
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]
_BINARIES = _PACKAGE / "_binaries"  # A wheel has a folder here for each release, and its source.
_PIP = f"{shlex.quote(sys.executable)} -m pip install"


def _release(version: str) -> str:
    """These builds of a release have one ABI. XPU's differs, and other suffixes name a commit."""
    return re.sub(r"\+(cpu|cu\d+|rocm[\d.]+)$", "", version)


def _source() -> list[str] | None:
    """Return pip's arguments for what this copy was built from, if that is known."""
    import json
    from importlib import metadata

    if (_PACKAGE.parent / "csrc").is_dir() and (_PACKAGE.parent / "setup.py").exists():
        return ["--editable", str(_PACKAGE.parent)]
    if archive := next(_BINARIES.glob("*.tar.gz"), None):
        return [str(archive)]
    for found in metadata.distributions(name="torch_unimem", path=[str(_PACKAGE.parent)]):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
        if origin and not origin["url"].endswith(".whl"):
            return [origin["url"]]
    return None


def _how_to_rebuild() -> str:
    source = _source()
    options = "--no-build-isolation --no-deps --force-reinstall --no-cache-dir"
    return (
        f"To rebuild it, run{'' if source else ' in a clone of its source'}:\n"
        f"  {_PIP} 'setuptools>=77' ninja && {_PIP} {options} {shlex.join(source or ['.'])}"
    )


def _check() -> None:
    installed, folders = _release(torch.__version__), sys.modules["torch_unimem"].__path__
    if any(_BINARIES.glob("*.tar.gz")):
        if not (_BINARIES / installed).is_dir():
            releases = ", ".join(sorted(path.name for path in _BINARIES.iterdir() if path.is_dir()))
            problem = f"This torch_unimem is built for torch {releases}, and not for {installed}."
            raise ImportError(f"{problem}\n{_how_to_rebuild()}")
        folders.append(str(_BINARIES / installed))
    spec = importlib.machinery.PathFinder.find_spec("torch_unimem._C", folders)
    if spec is None or spec.origin is None:
        raise ImportError(
            f"The extension in {_PACKAGE} is not built for this Python. Run `make build` in the "
            "checkout or, to use an installed torch_unimem, start Python in another folder."
        )
    mark = re.search(rb"Built for torch==([^;]+);", Path(spec.origin).read_bytes())
    if mark is None:
        raise ImportError(f"{spec.origin} is damaged.\n{_how_to_rebuild()}")
    built = _release(mark[1].decode())
    if built != installed:
        problem = f"torch_unimem was built for torch {built}, but torch {installed} is installed."
        back = f"\nTo go back to that torch, run:\n  {_PIP} torch=={built}"
        on_pypi = re.fullmatch(r"[\d.]+", built)
        raise ImportError(f"{problem}\n{_how_to_rebuild()}{back if on_pypi else ''}")
    try:
        importlib.import_module(spec.name)
    except ImportError as error:
        problem = f"torch_unimem does not load beside this build of torch {installed}."
        raise ImportError(f"{problem}\n{_how_to_rebuild()}") from error


_check()
