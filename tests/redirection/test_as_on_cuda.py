"""A redirected program that asks about its GPU, or turns on its features, gets CUDA's result."""

import json
import textwrap

import pytest
from helpers import run, run_script

PROGRAMS = {
    "autocast keeps CUDA's ops in float32": """
        x = torch.full((1000,), 100.0, dtype=torch.float16, device="cuda")
        with torch.autocast("cuda", torch.float16):
            assert x.sum().item() == 100_000
            assert {y.dtype for y in (x.exp(), x.pow(2), x.softmax(0), x.norm())} == {torch.float32}
            assert (x.float()[None] @ x.float()[:, None]).dtype == torch.float16
    """,
    "a float32 region inside autocast": """
        ones = torch.ones(1, 257, dtype=torch.bfloat16, device="cuda")
        with torch.autocast("cuda", torch.bfloat16), torch.autocast("cuda", torch.float32):
            assert (ones @ ones.T).item() == 257
    """,
    "a device's type is both names": """
        name = torch.ones(1).cuda().device.type
        assert name == "cuda" == name and name == "unimem" and name in ("cuda", "xpu")
        assert not name != "cuda" and name != "cpu" and name != "mps"
        assert torch.device("cpu").type != "cuda" and name in {"cuda"} and {"cuda": 1}[name]
        text = str(torch.ones(1).cuda().device)
        assert text == "cuda:0" and text == "unimem:0" and text != "cuda:1"
        assert "cuda" in text and text.startswith("cuda") and "cpu" not in text
        with torch.autocast(name, torch.bfloat16), torch.random.fork_rng(device_type=name):
            assert (torch.eye(2, device=name) @ torch.eye(2).cuda()).dtype == torch.bfloat16
        assert torch.amp.GradScaler(name).is_enabled()
    """,
    "compiled code takes the same branches": """
        x = torch.zeros(1).cuda()
        device, name = x.device, x.device.type
        def branches(x):
            asked = (x.device.type == "cuda", device.type == "cuda", name == "cuda", x.is_cuda)
            asked += (x.device.type in {"cuda"}, "cuda" in str(x.device), x.is_mps, x.is_xpu)
            asked += (x.device.type.startswith("cuda"), f"{x.device}".startswith("cuda:"))
            asked += ({"cuda": 1, "cpu": 0}[x.device.type], "cuda" == x.device.type)
            with torch.autocast(x.device.type, torch.bfloat16):
                y = x[None] @ x[None] + torch.is_autocast_enabled()
            return y + sum(asked) + (x.device.type == "unimem") + (x.device.type != "cuda")
        found = torch.compile(branches, backend="aot_eager", fullgraph=True)(x)
        assert (found.item(), found.dtype) == (12, torch.bfloat16) and branches(x).item() == 12
    """,
    "compiled autocast passes an op that only another device casts": """
        x, labels = torch.zeros(4, 8).half().cuda(), torch.zeros(4).long().cuda()
        entropy = torch.nn.functional.cross_entropy
        loss = torch.compile(lambda x: entropy(x, labels), backend="eager")
        with torch.autocast("cuda"):
            assert abs(loss(x).exp().item() - 8) < 0.01
    """,
    "a kernel for cuda is not given host memory": """
        torch.library.define("quantized_as::double", "(Tensor x) -> Tensor")
        torch.library.register_kernel("quantized_as::double", "cpu", lambda x: x * 2)
        torch.library.register_kernel("quantized_as::double", "cuda", lambda x: x * 0)
        assert torch.ops.quantized_as.double(torch.ones(1).cuda()).item() == 2
    """,
    "attention with a GPU's kernel": """
        from torch.nn.attention import SDPBackend as Kernel, sdpa_kernel
        q = torch.randn(1, 2, 8, 16)
        attend = torch.nn.functional.scaled_dot_product_attention
        for kernel in (Kernel.EFFICIENT_ATTENTION, Kernel.CUDNN_ATTENTION, Kernel.FLASH_ATTENTION):
            with sdpa_kernel(kernel):
                found = attend(q.cuda(), q.cuda(), q.cuda())
                attend(q.cuda(), q.cuda(), q.cuda(), dropout_p=0.5)
            torch.testing.assert_close(found.cpu(), (q @ q.mT / 4).softmax(-1) @ q)
    """,
    "the older tensor types": """
        for wanted in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
            x = torch.ones(2).type(wanted)
            assert x.is_unimem and isinstance(x, torch.cuda.HalfTensor)
        assert not isinstance(x, torch.cuda.FloatTensor)
        assert not isinstance(x.cpu(), torch.cuda.HalfTensor)
        assert torch.ones(2).type(x.type()).dtype == torch.half
        assert torch.ones(2).type(torch.int8).is_cpu
    """,
    "the older types take what the CPU's take": """
        import numpy as np
        sizes = [(np.prod([3, 4]), 2), (np.int32(3),), (torch.tensor(2), 3), (torch.Size([2, 3]),)]
        values = [(), ([np.int64(3)],), (np.array([3]),), (range(3),), (((1, 2), (3, 4)),)]
        for given in sizes + values:
            ours, theirs = torch.cuda.FloatTensor(*given), torch.FloatTensor(*given)
            assert ours.is_unimem and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert any(given is size for size in sizes) or ours.tolist() == theirs.tolist()
        assert torch.cuda.LongTensor(2, device="cuda:0").is_unimem
        torch.cuda.FloatTensor(ours).zero_()
        assert not ours.any()
    """,
    "an older type as the default": """
        for kind in (torch.cuda.DoubleTensor, "torch.cuda.DoubleTensor"):
            torch.set_default_tensor_type(kind)
            try:
                made = [torch.ones(1), torch.Tensor(2, 3), torch.nn.Linear(1, 1).weight]
                assert {(x.is_unimem, x.dtype) for x in made} == {(True, torch.float64)}
                assert torch.FloatTensor(1).is_cpu and torch.ones(1, device="cpu").is_cpu
            finally:
                torch.set_default_tensor_type(torch.FloatTensor)
            made = [torch.ones(1), torch.Tensor(2, 3)]
            assert {(x.is_cpu, x.dtype) for x in made} == {(True, torch.float32)}
    """,
    "properties, ranges and torch.cuda.random": """
        from torch.cuda.nvtx import range as marked
        from torch.cuda.random import get_rng_state, manual_seed
        found = torch.cuda.get_device_properties(0)
        assert found.warp_size == 32 and found.L2_cache_size > 0 and str(found.uuid)
        assert marked("step")(lambda: 3)() == 3
        manual_seed(7)
        assert torch.unimem.initial_seed() == 7
        assert torch.equal(get_rng_state(), torch.unimem.get_rng_state())
    """,
    "autocast's state, with no device named": """
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.is_autocast_enabled() and not torch.is_autocast_enabled("cpu")
            assert torch.get_autocast_gpu_dtype() == torch.bfloat16
        assert not torch.is_autocast_enabled()
        from torch.jit._script import script  # torch 2.16 has no public name for it.
        script(torch.nn.MultiheadAttention(4, 2))  # It asks the same.
    """,
    "a forked random state": """
        for options in ({}, {"device_type": "cuda", "devices": [0]}):
            with torch.random.fork_rng(**options):
                inside = torch.rand(4, device="cuda").tolist()
            assert torch.rand(4, device="cuda").tolist() == inside
    """,
    "device times in the profiler": """
        from torch.profiler import ProfilerActivity as Activity, profile
        x = torch.ones(256, 256).cuda()
        for activities in ([Activity.CPU, Activity.CUDA], [Activity.CUDA]):
            with profile(activities=activities) as trace:
                x @ x
            assert sum(row.device_time_total for row in trace.key_averages()) > 0
            assert "aten::mm" in trace.key_averages().table(sort_by="cuda_time_total")
    """,
    "free memory falls before the pages are touched": """
        torch.cuda.empty_cache()
        before = torch.cuda.mem_get_info()[0]
        block = torch.empty(2**31, dtype=torch.uint8, device="cuda")
        assert before - torch.cuda.mem_get_info()[0] > 2**30
        del block
    """,
    "what a library probes at its import": """
        assert int(torch.version.cuda.split(".")[0]) >= 12
        assert callable(torch._C._cuda_getCurrentRawStream)
        stream = torch.cuda.current_stream()
        assert (stream.cuda_stream, stream.priority) == (0, 0)
    """,
    "running out of memory has CUDA's words": """
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            words = str(torch.empty(2**28, device="cuda").shape)
        except torch.cuda.OutOfMemoryError as error:
            words = str(error)
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert "CUDA" in words and " out of memory." in words, words
    """,
}


@pytest.fixture(scope="module")
def outcomes():
    sources = {name: textwrap.dedent(source) for name, source in PROGRAMS.items()}
    return run_script(f"""
        import traceback
        torch_unimem.redirect()
        found = {{}}
        for name, source in {sources!r}.items():
            try:
                exec(source, {{"torch": torch, "__name__": "__main__"}})
                found[name] = "passed"
            except Exception:
                found[name] = traceback.format_exc()
        print(json.dumps(found))
    """)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_cudas_result(name, outcomes):
    assert outcomes[name] == "passed"


def test_the_compiler_compiles_none_of_our_wrappers():
    frames = run_script("""
        torch_unimem.redirect()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1).cuda())
        print(json.dumps(torch._dynamo.utils.counters["frames"]["total"]))
    """)
    assert frames == 1


ASK = """
import json, torch
found = [torch.cuda.is_available(), torch.backends.mps.is_available(), torch.xpu.is_available()]
print(json.dumps([found, [torch.ones(1, device=n).is_unimem for n in ("cuda", "mps", "xpu")]]))
"""


@pytest.mark.parametrize(
    ("options", "position"), [([], 0), (["--as", "mps"], 1), (["--as=xpu"], 2)]
)
def test_one_kind_is_available_and_all_three_names_mean_unimem(options, position, tmp_path):
    (script := tmp_path / "script.py").write_text(ASK)
    machines = run_script(ASK.rpartition("print")[0] + "print(json.dumps(found))", backend=False)
    done = run("-m", "torch_unimem", "run", *options, script)
    assert done.returncode == 0, done.stderr
    expected = [has or n == position for n, has in enumerate(machines)]
    assert json.loads(done.stdout) == [expected, [True] * 3]


def test_what_a_redirected_program_saves_opens_with_plain_torch(tmp_path):
    file = str(tmp_path / "file")
    again = run_script(f"""
        torch_unimem.redirect()
        x = torch.ones(2).cuda()
        torch.save([x, x.device, torch.device("cuda"), x.device.type], {file!r})
        x, *devices, _ = torch.load({file!r}, weights_only=False)
        print(json.dumps([str(device) for device in (x.device, *devices)]))
    """)
    assert again == ["unimem:0", "unimem:0", "unimem"]
    plain = run_script(
        f"""
        tags = []
        x, *names = torch.load({file!r}, lambda s, tag: tags.append(tag) or s)
        print(json.dumps([x.tolist(), tags, list(map(str, names))]))
        """,
        backend=False,
    )
    assert plain == [[1, 1], ["cuda:0"], ["cuda:0", "cuda", "cuda"]]
