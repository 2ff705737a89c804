"""Loading a model costs its size once."""

import json
import re

import pytest
import torch
from helpers import ROOT, run, run_script


def test_the_load_suite_finds_one_copy_of_a_checkpoint_and_two_under_copy(tmp_path):
    from safetensors.torch import save_file

    save_file(
        {f"w{n}": torch.full((2**21,), n * 1.0) for n in range(32)}, tmp_path / "m.safetensors"
    )
    done = run(
        "-m", "torch_unimem", "bench", "load", tmp_path / "m.safetensors", "--quick", "--json"
    )
    loads = json.loads(done.stdout)["suites"]["load"]["loads"]
    peaks = {load["path"]: load["peak_host_bytes"] / load["checkpoint_bytes"] for load in loads}
    assert {load["token"] for load in loads} == {sorted(map(str, range(32))).index("31")}
    assert max(peaks["unimem"], peaks["unimem share"]) <= 1.1 < 1.9 < peaks["unimem copy"]


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="macOS does not enforce RLIMIT_AS")
def test_a_checkpoint_of_70_percent_of_a_cap_runs_where_a_copy_cannot(tmp_path):
    torch.save([torch.ones(2**22) for _ in range(14)], tmp_path / "m.pt")
    body = f"""
        import psutil, resource
        torch.set_num_threads(1)
        torch.ones(9, device="unimem").sum()
        cap = psutil.Process().memory_info().vms + 20 * 2**24
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

        def total(transfer):
            torch.unimem.set_flags(transfer=transfer)
            try:
                moved = [w.to("unimem") for w in torch.load({str(tmp_path / "m.pt")!r})]
            except RuntimeError:
                return None
            return sum(w.sum().item() for w in moved)

        print(json.dumps([total(transfer) for transfer in ("share", "cow", "copy")]))
    """
    assert run_script(body) == [14 * 2**22, 14 * 2**22, None]


def test_the_example_loads_a_pretrained_model_with_no_copy():
    done = run(ROOT / "examples" / "load_model.py")
    assert done.returncode == 0, done.stderr
    weights, grown = map(int, re.findall(r"(\d+) MiB", done.stdout)[:2])
    assert "MiB on unimem:0" in done.stdout
    assert " 0 copies (0 B)" in done.stdout
    assert grown < 1.25 * weights
