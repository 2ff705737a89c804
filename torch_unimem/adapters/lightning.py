"""Lightning knows an accelerator only once it is registered, and "auto" has a fixed list."""

import functools
import importlib
from typing import Any

from torch_unimem import adapters


def _choose(module: Any) -> None:
    connector = module._AcceleratorConnector
    stock = connector.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, accelerator: Any = "auto", **kwargs: Any) -> None:
        unnamed = ("auto", "gpu", *(("cuda", "mps") if adapters.always else ()))
        if accelerator in unnamed and adapters.should_choose_unimem():
            accelerator = "unimem"
        if accelerator == "unimem" or kwargs.get("strategy") == "unimem":
            importlib.import_module("torch_unimem.lightning")
        stock(self, *args, accelerator=accelerator, **kwargs)

    connector.__init__ = init


CHANGES = {"lightning.pytorch.trainer.connectors.accelerator_connector": _choose}
