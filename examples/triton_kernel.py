"""A Triton kernel on unimem tensors.

Without a GPU engine, run it in Triton's interpreter: TRITON_INTERPRET=1 python triton_kernel.py
"""

import torch
import triton
import triton.language as tl

import torch_unimem

BLOCK = 1024


@triton.jit
def scale_and_add(
    x: tl.tensor, y: tl.tensor, scale: float, count: int, block: tl.constexpr
) -> None:
    """Add scale * x to y."""
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < count
    total = scale * tl.load(x + offsets, mask=inside) + tl.load(y + offsets, mask=inside)
    tl.store(y + offsets, total, mask=inside)


def main() -> None:
    """Run the kernel and compare it with the CPU."""
    x, y = torch.randn(5000), torch.randn(5000)
    expected = 2 * x + y
    x, y = x.to("unimem"), y.to("unimem")
    with torch_unimem.audit() as report:
        scale_and_add[(triton.cdiv(len(x), BLOCK),)](x, y, 2.0, len(x), BLOCK)
    torch.testing.assert_close(y.cpu(), expected)
    print(f"The kernel ran on {y.device} and matches the CPU. {report}")


if __name__ == "__main__":
    main()
