"""The layout that docs/architecture.md describes, and the types that the package ships."""

import ast
import re

from helpers import ROOT

from torch_unimem import _C

CSRC = ROOT / "csrc"
LAYERS = ["base", "pool", "storage", "engines", "tensor", "move", "bridge", "ops"]
LAYERS += ["runtime", "bindings"]


def includes(folder):
    for path in sorted([*folder.rglob("*.cpp"), *folder.rglob("*.h")]):
        for name in re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.M):
            yield path, name


def test_includes_point_one_way():
    upward = [
        (path.name, name)
        for level, layer in enumerate(LAYERS)
        for path, name in includes(CSRC / layer)
        if name.partition("/")[0] in LAYERS[level + 1 :]
    ]
    assert {path.name for path in CSRC.iterdir() if path.is_dir()} == set(LAYERS)
    assert upward == []


def test_only_engines_know_the_drivers_and_only_bindings_know_python():
    def folders_that_include(wanted):
        return {path.relative_to(CSRC).parts[0] for path, name in includes(CSRC) if wanted(name)}

    assert folders_that_include(lambda name: (ROOT / "third_party" / name).exists()) == {"engines"}
    assert folders_that_include(lambda name: "pybind" in name) == {"bindings"}


def test_the_drivers_know_neither_torch_nor_the_backend():
    names = {name for _, name in includes(ROOT / "third_party")}
    assert "dlfcn.h" in names
    assert [name for name in names if "/" in name] == []


def test_the_stub_names_what_the_extension_has():
    stub = ast.parse((ROOT / "torch_unimem" / "_C.pyi").read_text())
    declared = {n.name for n in stub.body if isinstance(n, ast.ClassDef | ast.FunctionDef)}
    assert declared == {name for name in vars(_C) if not name.startswith("_")}


def test_each_note_that_is_cited_is_written_once():
    files = [*CSRC.rglob("*.cpp"), *CSRC.rglob("*.h"), *ROOT.glob("torch_unimem/**/*.py")]
    text = "\n".join(path.read_text() for path in [*files, *ROOT.glob("docs/*.md")])
    written = re.findall(r"^ *// Note \[(.+)\]$", text, re.M)
    cited = {" ".join(t.replace("//", "").split()) for t in re.findall(r"Note \[(\w[^]]+)\]", text)}
    assert sorted(written) == sorted(cited)
