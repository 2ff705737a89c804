"""Native moves as MPS needs them, on the late engine: whole pages, and no hook for a write."""

import inspect
import sys

import pytest
from helpers import ROOT, needs_files_in_place, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")

START = """
import late_engine
from helpers import data
from torch_unimem import _C, audit, shares_memory
from writing_ops import at_the_start_of_a_page, check_all
move = lambda source: _C.move_natively(source, late_engine.late_engine(0))
"""


def with_native_moves(body):
    variables = {"PYTHONPATH": str(ROOT / "tests/support")}
    return run_script(START + inspect.cleandoc(body), variables)


def test_every_writing_op_leaves_the_source_alone():
    ran, reached = with_native_moves("""
        ran, reached, _ = check_all(move, wait=lambda: None)
        print(json.dumps([len(ran), sorted(reached)]))
    """)
    assert reached == []
    assert ran > 450


def test_ops_that_come_later_or_hide_their_writes_leave_it_alone_too():
    assert (
        with_native_moves("""
        sources = [at_the_start_of_a_page(torch.ones(8)) for _ in range(4)]
        custom, mean, variance, weight = map(move, sources)

        @torch.library.custom_op("late::double", mutates_args=["x"])
        def double(x: torch.Tensor) -> None:
            ctypes.memset(_C.byte_layouts(x)[0].address, 0, x.nbytes)  # It asks for no pointer.

        import ctypes
        double(custom)
        torch.nn.functional.batch_norm(data(4, 8), mean, variance, training=True)
        weight.requires_grad_().grad = torch.ones(8)
        torch.optim.AdamW([weight], fused=True).step()
        written = [bool((t != 1).all()) for t in (custom, mean, variance, weight)]
        print(json.dumps([written, [bool((t == 1).all()) for t in sources]]))
    """)
        == [[True] * 4] * 2
    )


def test_only_ops_that_write_pay_and_only_while_bytes_are_shared():
    assert with_native_moves("""
        def pays(name, call):
            call()
            with torch._C._EnablePythonDispatcher():
                op = torch._library.utils.lookup_op(name)
                op._dispatch_cache.clear(), call()
                return torch._C.DispatchKey.BackendSelect in op._dispatch_cache

        other = torch.ones(4)
        ask = lambda: [pays("aten::mul.Tensor", lambda: other * other),
                       pays("aten::mul_.Tensor", lambda: other.mul_(other))]
        found = [ask()]
        for _ in range(2):
            source = at_the_start_of_a_page(torch.ones(8))
            result = move(source)
            found.append(ask())
            del source
            found.append(ask())
        print(json.dumps(found))
    """) == [[False, False], *[[False, True], [False, False]] * 2]


@needs_files_in_place
def test_a_driver_that_pins_gets_no_leased_file_and_no_part_of_a_page(tmp_path):
    assert with_native_moves(f"""
        torch.save(data(4096), "{tmp_path}/file")
        refusals = []
        mapped = torch.load("{tmp_path}/file", mmap=True)
        for source in mapped, at_the_start_of_a_page(data(99))[4:]:
            try:
                move(source)
            except RuntimeError as error:
                refusals.append(str(error))
        print(json.dumps(refusals))
    """) == ["this driver cannot use a mapped file in place", "the source does not start on a page"]


def test_a_metal_kernels_launch_counts_as_a_write():
    assert with_native_moves("""
        from torch_unimem.patches import native_moves

        class Kernel:
            def __call__(self, scale, tensor):
                return shares_memory(tensor, source)

        torch._C._mps_MetalKernel = Kernel
        native_moves._prepare("mps")
        result = move(source := at_the_start_of_a_page(data(99)))
        shares = [shares_memory(result, source), Kernel()(2, result)]
        print(json.dumps([*shares, result.equal(data(99))]))
    """) == [True, False, True]
