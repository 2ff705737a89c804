import torch
from helpers import run


def last_error(script):
    done = run("-c", script)
    assert done.returncode == 1
    return done.stderr[done.stderr.rindex("ImportError") :]


def test_another_torch_is_an_import_error_with_the_command_that_mends_it():
    message = last_error("import torch; torch.__version__ = '2.99.0+cpu'; import torch_unimem")
    built = torch.__version__.partition("+")[0]
    assert f"built for torch {built}, but torch 2.99.0 is installed" in message
    assert f"-m pip install torch=={built}" in message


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
