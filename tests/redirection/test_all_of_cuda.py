"""Whatever CUDA has either works, or is refused with a cause and a remedy."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from helpers import U, run_script

from torch_unimem.stand_ins import STAND_INS

WALK = """
    import inspect, warnings
    torch_unimem.redirect()
    warnings.simplefilter("ignore")
    cuda, x = torch.cuda, torch.ones(1).cuda()
    samples = {
        "device": "cuda:0", "peer_device": 0, "obj": x, "seed": 1, "fraction": 1.0, "res": 0,
        "stream": cuda.Stream(), "new_state": cuda.get_rng_state(), "size": 1024,
        "new_states": cuda.get_rng_state_all(),
    }
    found = {}
    for name in cuda.__all__:
        value = getattr(cuda, name, None)
        if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
            continue
        try:
            parameters = inspect.signature(value).parameters.values()
        except ValueError:
            parameters = ()
        given = [
            samples.get(p.name)
            for p in parameters
            if p.kind == p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or p.name == "device")
        ]
        try:
            value(*given)
            found[name] = "works"
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(found))
"""


def test_each_public_name_of_torch_cuda_works_or_says_what_to_do():
    found = run_script(WALK)
    refused = {name: words for name, words in found.items() if words != "works"}
    assert len(found) - len(refused) > 55
    clear = r"RuntimeError: torch\.cuda\.{} needs the real GPU.* run the script with plain python"
    assert {n: words for n, words in refused.items() if not re.match(clear.format(n), words)} == {}


def ops_of_cuda_alone():
    """torch's own table names them, also in a build that has no CUDA."""
    import torchgen

    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), yaml.CSafeLoader)
    keys = {
        e["func"].partition("(")[0]: set(", ".join(e.get("dispatch", ())).split(", "))
        for e in entries
    }
    for entry in entries:
        name = entry["func"].partition("(")[0]
        found = keys[name] | keys.get(entry.get("structured_delegate"), set())
        if "CUDA" in found and not any(key.startswith(("CPU", "Composite")) for key in found):
            yield name


def any_value(argument):
    kind = str(argument.real_type)
    if kind.startswith("Optional"):
        return torch.device(U) if "Device" in kind else None
    plain = {"Tensor": torch.ones(2, 2, device=U), "bool": False, "float": 0.0, "str": ""}
    plain["ScalarType"] = torch.float32
    if inner := re.fullmatch(r"List\[(.+)\]", kind):
        return [plain.get(inner[1], 1)] * (argument.N or 1)
    return plain.get(kind, 1)


ONLY_CUDA = sorted(ops_of_cuda_alone())


def test_each_stand_in_is_for_such_an_op():
    assert len(ONLY_CUDA) > 60
    assert STAND_INS.keys() <= set(ONLY_CUDA)


@pytest.mark.parametrize("name", sorted({*ONLY_CUDA} - {*STAND_INS, "record_stream"}))
def test_any_other_op_of_cuda_alone_says_what_it_needs(name):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    arguments = op._schema.arguments
    with pytest.raises(NotImplementedError, match=rf"{packet} has only a .+ `torch-unimem info`"):
        op(
            *(any_value(a) for a in arguments if not a.kwarg_only),
            **{a.name: any_value(a) for a in arguments if a.kwarg_only},
        )
