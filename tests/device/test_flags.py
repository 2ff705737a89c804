import pytest
import torch
from helpers import U, run, run_script

from torch_unimem import flags, get_flags, set_flags


def test_flags_are_restored_when_the_block_raises():
    before = get_flags()
    with pytest.raises(KeyError), flags(transfer="copy", strict_devices=True):  # noqa: PT012
        assert get_flags() == before | {"transfer": "copy", "strict_devices": True}
        raise KeyError
    assert get_flags() == before


@pytest.mark.parametrize(
    ("values", "error", "names"),
    [
        ({"strict_devices": True, "tranfser": "copy"}, TypeError, "transfer.*strict_devices"),
        ({"strict_devices": True, "transfer": "move"}, ValueError, "'cow', 'share', 'copy'"),
        ({"transfer": "copy", "strict_devices": "no"}, ValueError, "False, True"),
        ({"transfer": ["copy"]}, ValueError, "'cow', 'share', 'copy'"),
    ],
)
def test_a_bad_flag_names_the_choices_and_changes_nothing(values, error, names):
    before = get_flags()
    with pytest.raises(error, match=names):
        set_flags(**values)
    with pytest.raises(error, match=names), flags(**values):
        pass
    assert get_flags() == before


def test_flags_come_from_the_environment():
    found = run_script(
        """
        x = torch.ones(2)
        print(json.dumps([torch.unimem.get_flags(), x.to("unimem").data_ptr() == x.data_ptr()]))
        """,
        env={"TORCH_UNIMEM_TRANSFER": "copy", "TORCH_UNIMEM_STRICT_DEVICES": "1"},
    )
    assert found == [get_flags() | {"transfer": "copy", "strict_devices": True}, False]


def test_a_bad_environment_variable_is_named():
    done = run("-c", "import torch_unimem", env={"TORCH_UNIMEM_TRANSFER": "zero"})
    assert "'zero' for TORCH_UNIMEM_TRANSFER. The choices are: 'cow'" in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ones(2).to("unimem:99"),
        lambda: torch.ones(2).to("unimem:99", copy=True),
        lambda: torch.ones(2).unimem(99),
        lambda: torch.empty(2, device="unimem:99"),
        lambda: torch.arange(2, device="unimem:99"),
        lambda: torch.Generator("unimem:99"),
        lambda: torch.unimem.set_device(99),
        lambda: torch.unimem.device(99),
        lambda: torch.unimem.synchronize(99),
        lambda: torch.unimem.memory_allocated(99),
        lambda: torch.accelerator.set_device_index(99),
    ],
)
def test_a_bad_index_names_the_valid_devices(call):
    with pytest.raises(RuntimeError, match=r"Invalid device index 99: .* unimem:0"):
        call()
    assert torch.empty(1, device=U).device.index == torch.unimem.current_device() == 0


def test_blocks_that_overlap_in_two_threads_may_end_in_any_order():
    first, second = flags(transfer="share", random="cpu"), flags(transfer="copy")
    before = get_flags()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert get_flags() == before | {"transfer": "copy"}
    second.__exit__(None, None, None)
    assert get_flags() == before
