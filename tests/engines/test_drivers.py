"""The driver bindings, against doubles that log every documented rule that is broken."""

import ctypes
import functools
import mmap
import os
import random
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from native import DOUBLES, ROOT, library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cuda.h is packaged for Linux")
KINDS = ["cuda", "hip", "metal", "xpu"]
PAGE = mmap.PAGESIZE
BASE = 1 << 40  # The doubles never touch the bytes.
SHIFT = 1 << 50
POINTER = ctypes.c_void_p


@functools.cache
def harness():
    core = ["mapping/regions.cpp", "base/locks.cpp", "pool/pages.cpp"]
    sources = [DOUBLES / "harness.cpp", *sorted(ROOT.glob("third_party/*.cpp"))]
    sources += [ROOT / "csrc" / name for name in core]
    loaded = ctypes.CDLL(library("harness", sources, ["-ldl"]))
    for name in ("open", "acquire", "metal_contents", "metal_working_set"):
        getattr(loaded, f"harness_{name}").restype = POINTER
    loaded.harness_error.restype = ctypes.c_char_p
    loaded.harness_integrated.restype = loaded.harness_sees_all_memory.restype = ctypes.c_bool
    loaded.harness_xpu_float64.restype = ctypes.c_bool
    return loaded


class Driver:
    def __init__(self, kind, folder, **settings):
        packages = Path(sysconfig.get_path("purelib"))
        flags = [f"-isystem{next(packages.glob('nvidia/*/include/cuda.h')).parent}"]
        flags += ["-fno-gnu-unique", "-Wl,-Bsymbolic"]
        built = library(kind, [DOUBLES / f"{kind}.cpp"], flags)
        path = shutil.copy(built, folder)  # A copy loads afresh.
        self.double = ctypes.CDLL(path)
        self.double.double_broken_rules.restype = ctypes.c_char_p
        self.double.double_is_one_region.restype = ctypes.c_bool
        self.set(**{"max_buffer_length": 1 << 30} | settings)
        self.handle = POINTER(harness().harness_open(kind.encode(), path.encode()))
        if not self.handle:
            raise OSError(harness().harness_error().decode())

    def set(self, **settings):
        for name, value in settings.items():
            self.double.double_set(name.encode(), ctypes.c_int64(value))

    def get(self, name):
        return self.double.double_get(name.encode())

    def acquire(self, offset, size):
        """Return the mapping, and its (handle, offset) or None."""
        found = (ctypes.c_uint64 * 2)()
        mapping = harness().harness_acquire(
            self.handle, POINTER(BASE + offset), POINTER(size), found
        )
        return POINTER(mapping), tuple(found) if found[0] else None

    def release(self, mapping):
        harness().harness_release(mapping)


@pytest.fixture
def open_driver(tmp_path):
    opened = []

    def open_one(kind, **settings):
        opened.append(Driver(kind, tmp_path, **settings))
        return opened[-1]

    yield open_one
    for driver in opened:
        assert driver.double.double_broken_rules().decode() == ""
        assert (driver.get("last_error"), driver.get("left_changed")) == (0, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_get_the_drivers_address_and_any_thread_may_release_it(kind, open_driver):
    driver = open_driver(kind)
    mapping, found = driver.acquire(48, 3 * PAGE)
    expected = {"metal": (0x101, 48), "xpu": (BASE + 48, 0)}.get(kind, (BASE + 48 + SHIFT, 0))
    assert found == expected
    assert driver.get("mapped") > 0
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(driver.release, mapping).result()
    assert driver.get("mapped") == 0


@pytest.mark.parametrize("kind", KINDS)
def test_neighbours_and_overlaps_in_any_order_break_no_rule(kind, open_driver):
    driver, rng, live, served = open_driver(kind), random.Random(0), [], 0
    for _ in range(2000):
        if len(live) > rng.randrange(12):
            driver.release(live.pop(rng.randrange(len(live))))
        else:
            offset, size = rng.randrange(40 * PAGE), rng.randrange(1, 3 * PAGE)
            mapping, found = driver.acquire(offset, size)
            live.append(mapping)
            served += found is not None
            if kind == "metal":  # The others refuse a partial overlap.
                assert found
            elif found:
                assert driver.double.double_is_one_region(POINTER(BASE + offset), POINTER(size))
    for mapping in live:
        driver.release(mapping)
    assert served > 500
    assert driver.get("mapped") == 0


@pytest.mark.parametrize("kind", ["cuda", "hip", "xpu"])
def test_a_range_stays_mapped_until_its_last_user_is_gone(kind, open_driver):
    driver = open_driver(kind)
    (whole, _), (part, found) = driver.acquire(0, 4 * PAGE), driver.acquire(PAGE, PAGE)
    assert found[0] % SHIFT == BASE + PAGE
    driver.release(whole)
    assert driver.get("mapped") == 1
    driver.release(part)
    assert driver.get("mapped") == 0


@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_pinned_memory_is_used_and_never_unregistered(kind, open_driver):
    driver = open_driver(kind)
    driver.double.double_pin(POINTER(BASE), POINTER(PAGE))
    mapping, found = driver.acquire(64, 64)
    assert found == (BASE + 64 + SHIFT, 0)
    driver.release(mapping)
    assert driver.acquire(64, 2 * PAGE)[1] is None  # Error 712 does not mean that all is mapped.
    assert driver.get("mapped") == 1


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"refuse": 1}) for kind in KINDS),
        *((kind, {"cannot_map": 1}) for kind in ("cuda", "hip", "xpu")),
        ("metal", {"max_buffer_length": PAGE}),
        ("cuda", {"read_only_pages": 1}),
    ],
)
def test_a_refusal_leaves_nothing_behind(kind, settings, open_driver):
    driver = open_driver(kind, **settings)
    assert driver.acquire(8, 2 * PAGE)[1] is None
    assert driver.get("mapped") == 0


@pytest.mark.parametrize(
    ("kind", "pageable", "host_tables", "unregistered"),
    [("cuda", 1, 1, True), ("cuda", 1, 0, False), ("hip", 1, 1, False)],
)
def test_where_no_registration_is_needed(kind, pageable, host_tables, unregistered, open_driver):
    driver = open_driver(kind, pageable=pageable, host_tables=host_tables)
    assert harness().harness_sees_all_memory(driver.handle) == unregistered


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("integrated", [0, 1])
def test_an_integrated_gpu_is_recognised(kind, integrated, open_driver):
    driver = open_driver(kind, integrated=integrated)
    assert harness().harness_integrated(driver.handle) == integrated


@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_a_pinned_block_beyond_4_gib_is_used_in_place(kind, open_driver):
    driver = open_driver(kind)
    driver.double.double_pin(POINTER(BASE), POINTER(2**32 + PAGE))
    assert driver.acquire(PAGE, 2**32)[1] == (BASE + PAGE + SHIFT, 0)


def test_level_zero_maps_more_than_its_largest_allocation(open_driver):
    assert open_driver("xpu").acquire(0, 5 * 2**30)[1] == (BASE, 0)


@pytest.mark.parametrize("lacks", [0, 1])
def test_an_intel_gpu_without_float64_is_recognised(lacks, open_driver):
    assert harness().harness_xpu_float64(open_driver("xpu", no_float64=lacks).handle) != lacks


def test_metal_is_asked_for_its_working_set(open_driver):
    driver = open_driver("metal", working_set=48 * 2**30)
    assert harness().harness_metal_working_set(driver.handle) == 48 * 2**30


def test_asking_for_facts_makes_no_cuda_context(open_driver):
    driver = open_driver("cuda")
    assert driver.get("contexts") == 0
    driver.release(driver.acquire(0, PAGE)[0])
    assert driver.get("contexts") == 1


def test_only_shared_metal_buffers_have_a_host_address(open_driver):
    driver = open_driver("metal")
    buffer = POINTER(driver.acquire(0, PAGE)[1][0])
    assert harness().harness_metal_contents(driver.handle, buffer) == BASE
    driver.set(private_storage=1)
    assert harness().harness_metal_contents(driver.handle, buffer) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_forked_child_never_calls_the_driver(kind, open_driver):
    driver = open_driver(kind)
    mapping, _ = driver.acquire(0, PAGE)
    if (child := os.fork()) == 0:
        driver.release(mapping)
        os._exit(int(driver.acquire(8 * PAGE, PAGE)[1] is not None or driver.get("mapped") != 1))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        ("cuda", "no_device", "cuInit failed with CUDA error 100: no CUDA-capable device"),
        ("hip", "no_device", "HIP has no device 0: invalid device ordinal"),
        ("xpu", "no_device", "Level Zero found no GPU driver"),
        ("xpu", "opencl", "does not run on Level Zero"),
    ],
)
def test_a_driver_that_cannot_start_says_why(kind, setting, message, open_driver):
    with pytest.raises(OSError, match=message):
        open_driver(kind, **{setting: 1})


@pytest.mark.parametrize(
    ("name", "message"), [("libnone.so", "could not be loaded"), ("libm.so.6", "lacks cuInit")]
)
def test_a_missing_library_or_symbol_is_named(name, message):
    assert not harness().harness_open(b"cuda", name.encode())
    assert message in harness().harness_error().decode()
