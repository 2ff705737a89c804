import argparse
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
    flags = ["-O2", f"-isystem{packages / 'nvidia/cu13/include'}", "-Wl,-soname,libcuda.so.1"]
    sources = [HERE / f"{name}.cpp" for name in ("machine", "cuda", "cudnn", "plain_calls")]
    driver = library("simulated-gpu", sources, flags)
    home = driver.parent / f"simulated-{machine}"
    (about := home / "simulated_gpu-0.dist-info").mkdir(parents=True, exist_ok=True)
    if not (about / "METADATA").exists():
        (about / "entry_points.txt").write_text("[torch.backends]\nstart = simulated_gpu:start\n")
        (about / "METADATA").write_text("Name: simulated_gpu\nVersion: 0\n")
    found = {
        "LD_PRELOAD": driver,
        "PYTHONPATH": os.pathsep.join(
            [str(home), str(HERE.parent), os.getenv("PYTHONPATH", "")]
        ).rstrip(os.pathsep),
        "XDG_CACHE_HOME": home,  # Its verdicts are not the machine's.
        "HF_HOME": os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"),
        "SIMULATED_GPU_MODE": mode,
        "SIMULATED_GPU_MACHINE": machine,
        "TORCH_UNIMEM_ENGINE": "cuda",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # Eager ops launch what they do with no Triton.
    }
    if mode == "counting":
        return found | {"TORCH_UNIMEM_SELF_CHECK": "0"}
    flags = ["-O1", "-DAT_PER_OPERATOR_HEADERS", *torch_flags()]
    kernels = library("simulated-kernels", [HERE / "kernels.cpp"], flags)
    return found | {"SIMULATED_GPU_KERNELS": kernels, "TRITON_INTERPRET": "1"}


parser = argparse.ArgumentParser("python -m simulated_gpu")
parser.add_argument("mode", choices=MODES)
parser.add_argument("machine", choices=MACHINES)
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
options = parser.parse_args()
variables = {name: str(value) for name, value in environment(options.mode, options.machine).items()}
os.execve(sys.executable, [sys.executable, *options.arguments], os.environ | variables)
