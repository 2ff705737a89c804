"""The ways of moving data that the transfer suite measures."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from .timing import stock_gpus, synchronize


class Route:
    """Between the host and a torch device, in one direction."""

    def __init__(self, device: str, outward: bool, mode: str = "") -> None:
        self.device, self.outward, self.mode = device, outward, mode
        self.target = device if outward else "cpu"

    def select(self) -> None:
        """Set the process up for this route."""
        if self.device == "unimem":
            torch.get_device_module("unimem").set_flags(transfer=self.mode)

    def source(self, count: int) -> Any:
        """Return so many ones, at the start of the route."""
        pinned = self.mode == "pinned" and self.outward
        ones = torch.ones(count, device="cpu" if self.outward else self.device, pin_memory=pinned)
        synchronize(self.device)
        return ones

    def mover(self, source: Any) -> Callable[[], Any]:
        """Return a call that moves `source`, and is finished when it returns."""
        target, non_blocking = self.target, self.mode == "pinned"
        if self.device == "cpu":
            return lambda: source.clone()
        if self.device == "unimem":
            return lambda: source.to(target)

        def move() -> Any:
            moved = source.to(target, non_blocking=non_blocking)
            synchronize(self.device)
            return moved

        return move

    def use(self, moved: Any) -> None:
        """Read and write every element, where it has arrived."""
        moved.mul_(1)
        synchronize(self.device)

    def read(self, moved: Any) -> None:
        """Read every element, where it has arrived."""
        moved.sum()
        synchronize(self.device)

    def device_bytes(self) -> int:
        """Return what a GPU's allocator holds, which the process's resident memory leaves out."""
        if self.device == "mps":
            return torch.mps.current_allocated_memory()
        gpu = self.device in ("cuda", "xpu")
        return int(getattr(torch, self.device).memory_allocated()) if gpu else 0

    def same_pointer(self, source: Any, moved: Any) -> bool:
        """Return whether both have one address."""
        return bool(source.data_ptr() == moved.data_ptr())

    def extremes(self, moved: Any) -> list[float]:
        """Return the smallest and the largest value."""
        return [float(value) for value in moved.aminmax()]


class NativeRoute(Route):
    """To a stock GPU, with native moves on."""

    def same_pointer(self, source: Any, moved: Any) -> bool:
        """Return whether both stand on the same bytes. Asking for the address would copy them."""
        return bool(importlib.import_module("torch_unimem").shares_memory(source, moved))


class MlxRoute(Route):
    """Between NumPy and MLX."""

    def __init__(self, outward: bool) -> None:
        super().__init__("cpu", outward)
        self.mx: Any = importlib.import_module("mlx.core")
        self.np: Any = importlib.import_module("numpy")

    def _done(self, array: Any) -> Any:
        self.mx.eval(array)
        return array

    def source(self, count: int) -> Any:  # noqa: D102
        return (
            self.np.ones(count, "float32") if self.outward else self._done(self.mx.ones(count) * 1)
        )

    def mover(self, source: Any) -> Callable[[], Any]:  # noqa: D102
        if self.outward:
            return lambda: self._done(self.mx.array(source))
        return lambda: self.np.asarray(source)

    def read(self, moved: Any) -> None:
        """Read every element, where it has arrived."""
        self.mx.eval(moved.sum()) if self.outward else moved.sum()

    def use(self, moved: Any) -> None:  # noqa: D102
        moved *= 1
        if self.outward:
            self._done(moved)

    def same_pointer(self, source: Any, moved: Any) -> bool:  # noqa: D102
        return bool(self.np.asarray(source).ctypes.data == self.np.asarray(moved).ctypes.data)

    def extremes(self, moved: Any) -> list[float]:  # noqa: D102
        return [moved.min().item(), moved.max().item()]


def routes(unimem: bool, outward: bool) -> dict[str, Route]:
    """Return the routes of this process by name: unimem's, native moves' or the stock ones."""
    if unimem and torch.get_device_module("unimem").get_flags()["native_moves"]:
        return {f"{gpu}, no copy": NativeRoute(gpu, outward) for gpu in stock_gpus() if outward}
    if unimem:
        names = {"cow": "unimem", "share": "unimem share", "copy": "unimem copy"}
        return {name: Route("unimem", outward, mode) for mode, name in names.items()}
    found = {"host copy": Route("cpu", outward)} if outward else {}
    for gpu in stock_gpus():
        found[gpu] = Route(gpu, outward)
        # Up to torch 2.13, a tensor that is pinned for mps is on mps, and has no host address.
        if torch.empty(1, pin_memory=True).is_cpu:
            found[f"{gpu} pinned"] = Route(gpu, outward, "pinned")
    return found | ({"mlx": MlxRoute(outward)} if importlib.util.find_spec("mlx") else {})
