"""Which GPU is taken, which are refused, and what the user is told. The late engine is the GPU."""

import json
import sys

import pytest
from helpers import ROOT, run, run_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd"),
]

CHOOSE = """
    import late_engine, warnings
    from torch_unimem.engines import choice, verdicts
    checks, ask = [], verdicts._ask_child
    verdicts._ask_child = lambda *gpu: checks.append(gpu[1]) or ask(*gpu)
    {before}
    torch.unimem.set_flags(engine="auto")
    assert not checks
    with torch.unimem.audit() as report, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.ones(8, device="{device}").sum().item() == 8
            torch.unimem.set_flags(engine="auto")
    found = dict(used=report.launches > 0, checked=list(checks), opened=late_engine.opened[:1])
    found["warned"] = [str(warning.message) for warning in seen]
    {after}
    print(json.dumps(found))
"""
FORCE = """
    try:
        found["forced"] = torch.unimem.set_flags(engine=late_engine.name)
    except RuntimeError as error:
        found["forced"] = str(error)
"""


@pytest.fixture
def machine(tmp_path):
    """The variables for a process tree in which the late engine is the only GPU."""
    (tmp_path / "sitecustomize.py").write_text("import late_engine")
    return {
        "PYTHONPATH": f"{tmp_path}:{ROOT / 'tests/support'}",
        "XDG_CACHE_HOME": str(tmp_path),
        "TORCH_UNIMEM_ENGINE": "cpu",
    }


@pytest.fixture
def choose(machine):
    def run_choice(before="", device="unimem", after="", **variables):
        body = CHOOSE.format(before=before, device=device, after=after)
        return run_script(body, machine | variables)

    return run_choice


def test_auto_takes_a_unified_gpu_and_checks_it_once_for_each_driver(choose):
    assert choose() == {"used": True, "checked": [0], "opened": [0], "warned": []}
    assert choose()["checked"] == []
    assert choose(LATE_ENGINE_DRIVER="2")["checked"] == [0]


def test_auto_takes_a_discrete_gpu(choose):
    found = choose(LATE_ENGINE_DISCRETE="0")
    assert found == {"used": True, "checked": [0], "opened": [0], "warned": []}


def test_with_placement_host_a_discrete_gpu_is_left_alone_unless_it_is_named(choose):
    found = choose(after=FORCE, LATE_ENGINE_DISCRETE="0", TORCH_UNIMEM_PLACEMENT="host")
    assert found == {"used": False, "checked": [], "opened": [], "warned": [], "forced": None}


@pytest.mark.parametrize(
    ("variable", "value", "step", "words"),
    [
        ("LATE_ENGINE_LOSES", "aten::index_add_", "index_add_ in moved", "wrong values"),
        ("LATE_ENGINE_LOSES_OFFSETS", "aten::nll_loss_forward", "nll_loss", "wrong values"),
        ("LATE_ENGINE_LACKS", "aten::sum", "sum in moved", "ran on the CPU"),
        ("LATE_ENGINE_CRASHES", "aten::mm", "mm in moved", "SIGABRT: the driver's last words"),
    ],
)
def test_a_gpu_that_fails_a_check_is_refused_with_one_warning(choose, variable, value, step, words):
    found = choose(after=FORCE, **{variable: value})
    assert (found["used"], found["opened"], len(found["warned"])) == (False, [], 1)
    for message in (found["warned"][0], found["forced"]):
        assert f"self-check, {step}" in message
        assert words in message


def test_a_gpu_that_would_need_staging_is_refused(choose):
    found = choose(after=FORCE, LATE_ENGINE="refusing")
    assert "cannot map host memory" in found["warned"][0]
    assert "bytes were copied" in found["forced"]


@pytest.mark.parametrize(
    ("macos", "torch_version", "remedy"),
    [("14.7", "2.16.0", "macOS 15"), ("26.0", "2.15.0", "torch 2.16"), ("15.0", "2.16.0", None)],
)
def test_auto_takes_mps_only_where_its_kernels_are_right(choose, macos, torch_version, remedy):
    before = (
        f"import platform; platform.mac_ver = lambda: [{macos!r}]; "
        f"torch.__version__ = type(torch.__version__)({torch_version!r})"
    )
    found = choose(before, LATE_ENGINE_AS="mps", TORCH_UNIMEM_SELF_CHECK="0")
    assert (found["used"], found["checked"]) == (not remedy, [])
    assert [remedy in message for message in found["warned"]] == [True] * bool(remedy)


@pytest.mark.parametrize(
    ("options", "gpu"),
    [
        ({"LOCAL_RANK": "2"}, 2),
        ({"LOCAL_RANK": "5"}, 1),
        ({"before": "torch.accelerator.set_device_index(3)"}, 3),
        ({"device": "unimem:1", "LOCAL_RANK": "2"}, 1),
        ({"LATE_ENGINE_DISCRETE": "013"}, 2),
    ],
)
def test_a_process_takes_the_gpu_of_its_device_or_rank(choose, options, gpu):
    many = {"LATE_ENGINE_COUNT": "4", "LOCAL_WORLD_SIZE": "4", "TORCH_UNIMEM_SELF_CHECK": "0"}
    assert choose(**many, **options)["opened"] == [gpu]


def test_the_gpu_that_is_taken_is_the_one_that_is_checked(choose):
    assert choose(LATE_ENGINE_COUNT="2", LOCAL_RANK="1")["checked"] == [1]


def test_info_gives_the_step_the_drivers_words_and_what_to_try(machine):
    broken = machine | {"LATE_ENGINE_CRASHES": "aten::mm"}
    done = run("-m", "torch_unimem", "info", "--markdown", env=broken)
    for line in (
        "| cuda | no | it ended with SIGABRT: the driver's last words |",
        "| cuda | stopped at | self-check, mm in moved memory |",
        "| cuda | next | Update torch",
        "| mps | stopped at | torch's build |",
    ):
        assert line in done.stdout


@pytest.mark.parametrize(("engine", "words"), [("mps", "is absent"), ("gpu", "The choices are")])
def test_the_commands_explain_a_variable_under_which_the_import_fails(engine, words):
    variables = {"TORCH_UNIMEM_ENGINE": engine}
    report = json.loads(run("-m", "torch_unimem", "info", "--json", env=variables).stdout)
    assert (report["ok"], words in report["refused_setting"]) == (False, True)
    (line,) = run("-m", "torch_unimem", "bench", env=variables).stderr.splitlines()
    assert words in line
    assert words in run("-c", "import torch_unimem", env=variables).stderr


def test_the_working_set_is_the_reported_limit_and_passing_it_warns_once(machine):
    body = """
        import warnings
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            kept, found = [], []
            for _ in range(3):
                kept.append(torch.ones(10 * 2**20 + 1).to("unimem").mul_(2))
                found.append([torch.unimem.mem_get_info(), len(seen)])
        print(json.dumps([found, str(seen[0].message)]))
    """
    small = {"LATE_ENGINE_WORKING_SET": str(2**26), "TORCH_UNIMEM_ENGINE": ""}
    (first, second, third), message = run_script(body, machine | small)
    assert first == [[pytest.approx(24 * 2**20, rel=0.1), 2**26], 0]
    assert second == third == [[0, 2**26], 1]
    assert "recommended working set of 64.00 MiB" in message


@pytest.mark.parametrize(
    "wait",
    [
        "u.cpu()",
        "u.double()",
        "torch.unimem.empty_cache()",
        "os.fork() or os._exit(0); torch.unimem.synchronize()",
        "torch.unimem.current_stream().record_event().synchronize()",
    ],
)
def test_an_error_that_the_gpu_throws_once_reaches_the_user(wait, machine):
    body = f"""
        u = torch.ones(4, device="unimem").neg()
        try:
            {wait}
        except RuntimeError as error:
            with torch.unimem.audit() as report:
                print(json.dumps([str(error), (u * 2).tolist(), report.launches]))
    """
    failing = {"LATE_ENGINE_FAILS": "aten::neg", "TORCH_UNIMEM_ENGINE": ""}
    message, values, launches = run_script(body, machine | failing)
    assert ("index out of range" in message, values, launches) == (True, [-2] * 4, 1)


def test_an_error_that_a_query_hides_is_raised_when_the_host_reads(machine):
    body = """
        u = torch.ones(4, device="unimem").flip(0)
        is_idle = torch.unimem.current_stream().query()
        try:
            u.cpu()
        except RuntimeError as error:
            print(json.dumps([is_idle, str(error)]))
    """
    failing = {"LATE_ENGINE_FAILS": "aten::flip", "TORCH_UNIMEM_ENGINE": ""}
    is_idle, message = run_script(body, machine | failing)
    assert is_idle
    assert "index out of range" in message
