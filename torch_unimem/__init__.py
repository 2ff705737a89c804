"""A PyTorch device over host memory. After this import, `tensor.to("unimem")` copies nothing."""

from torch_unimem._base import build_check  # noqa: F401  (first, since it guards the extension

# isort: split
from torch_unimem import backend
from torch_unimem._audit.auditing import AuditReport, audit
from torch_unimem._base import VERSION
from torch_unimem.device import amp, memory_adopted, page_size, reserve
from torch_unimem.device.settings import flags, get_flags, set_flags
from torch_unimem.engines.lending import lend
from torch_unimem.moves.sharing import share, shares_memory
from torch_unimem.redirection import redirect, resume_redirect

__version__ = VERSION

__all__ = [
    "AuditReport",
    "amp",
    "audit",
    "flags",
    "get_flags",
    "lend",
    "memory_adopted",
    "page_size",
    "redirect",
    "reserve",
    "set_flags",
    "share",
    "shares_memory",
]

backend.register()
resume_redirect()
