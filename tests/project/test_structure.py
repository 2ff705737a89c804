"""The layout that docs/architecture.md describes, and the types that the package ships."""

import ast
import re
import runpy

import torch
from helpers import ROOT, run, run_script

from torch_unimem import _C
from torch_unimem._base import op_check, torch_internals

CSRC = ROOT / "csrc"
LAYERS = ["base", "pool", "storage", "engines", "ordering", "mapping", "residency", "random"]
LAYERS += ["native", "tensor", "move", "bridge", "ops", "runtime", "bindings"]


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


FOLDERS = ["_C", "_base", "_audit", "moves", "engines", "stand_ins", "device", "compiling"]
FOLDERS += ["patches", "adapters", "redirection", "cli"]


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}.".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "torch_unimem")


def test_each_python_folder_imports_only_those_above_it():
    package = ROOT / "torch_unimem"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(FOLDERS[1:])
    assert {path.stem for path in package.glob("*.py")} == {
        "__init__",
        "__main__",
        "backend",
        "lightning",
    }
    upward = [
        (path.name, name)
        for level, folder in enumerate(FOLDERS)
        for path in (package / folder).rglob("*.py")
        for name in imported_folders(path)
        if name not in FOLDERS[: level + 1]
    ]
    assert upward == []


def test_a_command_is_loaded_only_when_it_is_run():
    assert run_script("""
        def loaded():
            return sorted({name.split(".")[2] for name in sys.modules if "unimem.cli." in name})
        before = loaded()
        from torch_unimem.cli import main
        main(["run"])
        print(json.dumps([before, loaded()]))
    """) == [[], ["errors", "run", "tables"]]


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


def test_no_two_test_files_have_one_name_and_each_is_in_a_folder():
    names = [path.name for path in ROOT.glob("tests/*/test_*.py")]
    assert len(set(names)) == len(names) == len([*ROOT.glob("tests/**/test_*.py")])


def test_one_header_has_torchs_private_names_and_versions():
    private = (
        r"TORCH_VERSION|TORCH_AT_LEAST|_no_checks|_unsafe_get_target|impl::cow|autograd::impl|"
        r"pyobj_slot|generated::|TESTING_ONLY|DECLARE_DISPATCH|_stub\.|\"_ZN|view_fn_\b|is_view_\b|"
        r"mutable_input_metadata"
    )
    files = {path.stem for path in CSRC.rglob("*.*") if re.search(private, path.read_text())}
    assert files == {"torch_internals"}


# The compiler's, which are private though they have no underscore.
UNMARKED = {"mutated_input_idxs", "bw_donated_idxs", "fw_metadata", "input_info", "mutates_data"}
UNMARKED |= {"is_backward", "cudagraphs"}


def private_names_in(tree):
    """Yield those of attributes, imports and module paths in text. An op's name is public."""
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr in UNMARKED:
                yield node.attr
            elif not re.search(r"^(self|report|sys)$|aten$", ast.unparse(node.value)):
                yield from re.findall(r"^_[A-Za-z]\w*", node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"\btorch\b.*[. ]_\w+", ast.unparse(node))
        elif isinstance(node, ast.Constant) and node not in prose:
            yield from re.findall(r"^torch\b[\w.]*\._\w+", str(node.value))
            yield from UNMARKED & {node.value}
        elif isinstance(node, ast.Compare):
            yield from re.findall(r"torch\.__version__", ast.unparse(node))


def test_one_module_has_torchs_private_names_and_versions():
    package = ROOT / "torch_unimem"
    of_other_libraries = {*package.glob("adapters/*.py"), package / "lightning.py"}
    found = {
        path.name: names
        for path in {*package.rglob("*.py")} - of_other_libraries
        if (names := [*private_names_in(ast.parse(path.read_text()))])
    }
    assert {"_cdata", *UNMARKED} <= {*found.pop("torch_internals.py")}
    assert found == {}


def test_this_torch_has_each_of_those_names():
    names = (
        torch_internals.PLACES.keys() - {"current_cuda_index"}
        if not torch.version.cuda
        else torch_internals.PLACES
    )
    done = run("-c", f"from torch_unimem._base.torch_internals import {', '.join(names)}")
    assert done.returncode == 0, done.stderr


def test_the_import_checks_the_ops_whose_writes_the_bridge_knows_by_name():
    plan = (CSRC / "bridge" / "plan.cpp").read_text()
    named = re.findall(r'"(?:aten::)?(\w*batch_norm\w*|_cudnn_rnn\w+|\w+_)"', plan)
    prefixes = {"running_", "_foreach_", "_amp_foreach_"}
    assert {*named} - {"set_", *prefixes} == {*op_check.UNDECLARED_WRITES, *op_check.FILLS}


def test_this_torch_has_no_other_op_that_may_write_statistics_unmarked():
    """A new one has to be read, and then named here or in csrc/bridge/plan.cpp."""
    unmarked = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        for argument in schema.arguments
        if argument.name == "running_mean" and not argument.alias_info
        if schema.name.startswith("aten::")
    }
    only_read = {name for name in unmarked if re.search("backward|functional|no_(tr|up)", name)}
    composites = {"batch_norm", "instance_norm", "_batch_norm_impl_index"}
    assert unmarked - only_read - composites <= op_check.UNDECLARED_WRITES.keys()


def test_the_docs_list_every_file_of_patches():
    listed = set(re.findall(r"^\| `(\w+\.py)` \|", (ROOT / "docs/upstream.md").read_text(), re.M))
    package = ROOT / "torch_unimem"
    redirecting = (p for p in package.glob("redirection/*.py") if "def apply" in p.read_text())
    assert listed == {p.name for p in (*package.glob("patches/[a-z]*.py"), *redirecting)}


def test_each_statement_that_test_faults_removes_stands_once():
    for fault in runpy.run_path(str(ROOT / "tools/plant_faults.py"))["FAULTS"].values():
        source = (CSRC / fault.file).read_text()
        assert source.count(fault.statement + fault.followed_by) == 1, fault
