"""diffusers asks `torch.accelerator`, which tells an adapted library what it should hear."""

from typing import Any

CHANGES: dict[str, Any] = {}
