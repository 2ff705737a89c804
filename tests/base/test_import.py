import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, run, run_script

from torch_unimem import _C
from torch_unimem._base import op_check

RELEASE = torch.__version__.partition("+")[0]


def last_error(script):
    done = run("-c", script)
    assert done.returncode == 1
    return done.stderr[done.stderr.rindex("ImportError") :]


def import_beside(version):
    return f"import torch; torch.__version__ = {version!r}; import torch_unimem"


@pytest.mark.parametrize(
    ("version", "named"),
    [("2.99.0+cpu", "2.99.0"), (f"{RELEASE}+git1a2b",) * 2, (f"{RELEASE}+xpu",) * 2],
)
def test_another_torch_is_an_import_error_with_the_commands_that_mend_it(version, named):
    message = last_error(import_beside(version))
    assert f"built for torch {RELEASE}, but torch {named} is installed" in message
    assert f"--force-reinstall --no-cache-dir --editable {shlex.quote(str(ROOT))}\n" in message
    assert f"-m pip install torch=={RELEASE}" in message


def test_the_same_release_for_another_gpu_is_accepted():
    done = run("-c", import_beside(f"{RELEASE}+rocm7.2"))
    assert done.returncode == 0, done.stderr


@pytest.fixture
def installed_extension(tmp_path, monkeypatch):
    """The extension's path in a copy of the package, which a child process will import."""
    shutil.copytree(ROOT / "torch_unimem", tmp_path / "torch_unimem")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "torch_unimem" / Path(_C.__file__).name


def test_a_torch_that_lacks_a_symbol_is_such_an_error_too(installed_extension):
    source = f'extern int gone; int* uses = &gone; char mark[] = "Built for torch=={RELEASE};";'
    compiler = ["cc", "-xc", "-", "-shared", "-fPIC", "-Wl,-undefined,dynamic_lookup"]
    subprocess.run([*compiler, "-o", installed_extension], input=source, text=True, check=True)
    message = last_error("import torch_unimem")
    assert f"does not load beside this build of torch {RELEASE}" in message
    assert "run in a clone of its source:" in message


def test_a_damaged_or_missing_extension_is_named(installed_extension):
    installed_extension.write_bytes(b"")
    assert "is damaged.\nTo rebuild it" in last_error("import torch_unimem")
    installed_extension.unlink()
    assert "Run `make build`" in last_error("import torch_unimem")


def test_a_torch_that_is_too_old_is_refused_before_the_build():
    script = f"import runpy, torch; torch.__version__ = '2.10.0'; runpy.run_path('{ROOT}/setup.py')"
    assert "too old for torch_unimem. Run: pip install 'torch>=2.11'" in run("-c", script).stderr


def test_another_backend_is_a_clear_error():
    script = "import torch; torch.utils.rename_privateuse1_backend('npu'); import torch_unimem"
    assert "'npu' has taken it" in last_error(script)


def test_the_import_loads_nothing_slow():
    script = (
        "import sys, torch; had = {*sys.modules}; import torch_unimem; print(*{*sys.modules} - had)"
    )
    loaded = set(run("-c", script).stdout.split())
    assert "torch_unimem._C" in loaded
    assert not loaded & {"torch._dynamo", "rich", "psutil"}


def test_a_module_that_another_finder_loads_is_patched(tmp_path):
    """An editable install is loaded so."""
    (file := tmp_path / "elsewhere.py").write_text("value = 1")
    value = run_script(f"""
        import importlib.util
        from torch_unimem._base import torch_internals
        class Finder:
            def find_spec(self, name, path, target=None):
                if name == "library":
                    return importlib.util.spec_from_file_location(name, {str(file)!r})
        sys.meta_path.append(Finder())
        torch_internals.PLACES["value"] = "library:value"
        torch_internals.replace("value", lambda value: value + 1)
        import library
        print(library.value)
    """)
    assert value == 2


@pytest.mark.parametrize(
    "use",
    [
        "torch.ones(1).to('unimem')",
        "torch.unimem.init()",
        "torch.accelerator.synchronize('unimem')",
    ],
)
def test_the_accelerator_is_as_without_the_import_until_the_first_use(use):
    ask = "str(torch.accelerator.current_accelerator())"
    stock = run_script(f"print(json.dumps({ask}))", backend=False)
    assert run_script(f"a = {ask}; {use}; print(json.dumps([a, {ask}]))") == [stock, "unimem"]


def test_process_groups_are_as_without_the_import_and_serve_the_device_later():
    body = """
        import torch.distributed as dist
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        gloo = dist.new_group(backend="gloo")
        found = [dist.get_backend_config(group) for group in (None, gloo)]
        x = torch.ones(2, device="unimem" if hasattr(torch, "unimem") else "cpu")
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(2, 1, device=x.device), process_group=gloo
        )
        model(x).backward()
        print(json.dumps([found, model.module.weight.grad.tolist()]))
    """
    variables = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert run_script(body, variables) == run_script(body, variables, backend=False)


@pytest.mark.parametrize(
    ("op", "argument"), [("native_batch_norm", "moving_mean"), ("gone_batch_norm", "running_mean")]
)
def test_a_torch_that_has_renamed_what_an_op_writes_is_refused(op, argument, monkeypatch):
    monkeypatch.setitem(op_check.UNDECLARED_WRITES, op, (argument,))
    with pytest.raises(ImportError, match=f"no aten::{op} that takes {argument}"):
        op_check.check()
