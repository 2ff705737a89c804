import argparse
import contextlib
import os
import sys
import sysconfig
from pathlib import Path

from native import library, torch_flags

from simulated_gpu import MACHINES, MODES

HERE = Path(__file__).parent


def environment(mode, machine):
    """Build the simulated GPU, and return the variables under which a process finds it."""
    packages = Path(sysconfig.get_path("purelib"))
    headers = [f"-isystem{packages / 'nvidia' / name / 'include'}" for name in ("cu13", "nccl")]
    sources = sorted(set(HERE.glob("*.cpp")) - {HERE / "kernels.cpp"})
    driver = library("simulated-gpu", sources, ["-O2", "-Wl,-soname,libcuda.so.1", *headers])
    home = driver.parent / f"simulated-{machine}"
    (about := home / "simulated_gpu-0.dist-info").mkdir(parents=True, exist_ok=True)
    if not (about / "METADATA").exists():
        (about / "entry_points.txt").write_text("[torch.backends]\nstart = simulated_gpu:start\n")
        (about / "METADATA").write_text("Name: simulated_gpu\nVersion: 0\n")
    with contextlib.suppress(FileExistsError):  # Triton and AOTInductor link against these.
        (linked := driver.with_suffix(".d")).mkdir(exist_ok=True)
        for name in ("libcuda.so.1", "libcuda.so"):
            (linked / name).symlink_to(driver)
    chip = "sm90" if machine == "hopper" else "sm80"  # A cached graph has its attention's kernel.
    found = {
        "NUMBA_DISABLE_CUDA": 1,  # torch's test utilities ask it, where it is installed.
        "CUDA_HOME": packages / "nvidia/cu13",
        "LIBRARY_PATH": linked,
        "TRITON_LIBCUDA_PATH": linked,
        "TRITON_CACHE_DIR": driver.parent / "triton",
        "TORCHINDUCTOR_CACHE_DIR": driver.parent / f"inductor-{mode}-{chip}",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "LD_PRELOAD": driver,
        "PYTHONPATH": os.pathsep.join(
            [str(home), str(HERE.parent), os.getenv("PYTHONPATH", "")]
        ).rstrip(os.pathsep),
        # Its verdicts are not the machine's. Directly in `home`, a library's cache would import.
        "XDG_CACHE_HOME": home / "cache",
        "HF_HOME": os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"),
        "SIMULATED_GPU_MODE": mode,
        "SIMULATED_GPU_MACHINE": machine,
        "TORCH_UNIMEM_ENGINE": "cuda",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Eager ops launch what they do with no Triton.
    }
    if mode == "computing" or machine == "hopper":
        flags = ["-O1", "-DAT_PER_OPERATOR_HEADERS", *headers, *torch_flags(), "-lc10_cuda"]
        found["SIMULATED_GPU_KERNELS"] = library("simulated-kernels", [HERE / "kernels.cpp"], flags)
    if mode == "counting":
        return found | {"TORCH_UNIMEM_SELF_CHECK": "0"}
    return found | {"TRITON_INTERPRET": "1"}


parser = argparse.ArgumentParser("python -m simulated_gpu")
parser.add_argument("mode", choices=MODES)
parser.add_argument("machine", choices=MACHINES)
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
options = parser.parse_args()
variables = {name: str(value) for name, value in environment(options.mode, options.machine).items()}
os.execve(sys.executable, [sys.executable, *options.arguments], os.environ | variables)
