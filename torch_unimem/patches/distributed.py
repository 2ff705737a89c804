"""torch.distributed."""

import functools
from typing import Any

from torch_unimem.after_import import after_import
from torch_unimem.torch_internals import replace


def _give_gloo_the_device(module: Any) -> None:
    """Our collectives run on a group's CPU backend, so a gloo group serves both devices or neither.

    A bare init_process_group() would otherwise serve only the accelerator.
    """
    module.Backend.default_device_backend_map["unimem"] = "gloo"
    stock = module.BackendConfig.__init__

    @functools.wraps(stock)
    def init(self: Any, backend: str) -> None:
        stock(self, backend)
        named, gloo = self.device_backend_map, module.Backend("gloo")
        if backend == "undefined" or named.get("cpu", named.get("unimem")) == gloo:
            self.device_backend_map = {"cpu": gloo} | named | {"unimem": gloo}

    module.BackendConfig.__init__ = init


def _let_dtensor_draw_as_on_the_cpu(stock: Any) -> Any:
    """DTensor takes any device's random state for a Philox seed and offset. Ours is the CPU's."""
    return lambda mesh: mesh.device_type != "unimem" and stock(mesh)


def apply() -> None:
    """Apply these."""
    after_import("torch.distributed.distributed_c10d", _give_gloo_the_device)
    replace("dtensor_uses_philox", _let_dtensor_draw_as_on_the_cpu)
