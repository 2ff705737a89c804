"""What csrc/bridge/plan.cpp knows of torch's ops by their names alone.

The schemas do not tell these facts. If torch renamed such an op or its arguments, the op would
write a moved tensor's source, so the import refuses that torch.
"""

import torch

from torch_unimem._base.torch_internals import schemas_named

_STATISTICS = ("running_mean", "running_var")
# The arguments that each op writes, though its schema does not mark them.
UNDECLARED_WRITES = {
    "native_batch_norm": _STATISTICS,
    "cudnn_batch_norm": _STATISTICS,
    "miopen_batch_norm": _STATISTICS,
    "batch_norm_update_stats": _STATISTICS,
    "batch_norm_gather_stats": _STATISTICS,
    "batch_norm_gather_stats_with_counts": _STATISTICS,
    "_cudnn_rnn_flatten_weight": ("weight_arr",),
}
# These overwrite all of `self`, so the old values are not copied for them.
FILLS = ["zero_", "fill_", "copy_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_"]
FILLS += ["_foreach_zero_", "_foreach_copy_"]


def check() -> None:
    """Raise an ImportError unless this torch has each of those ops, with those arguments."""
    for op, wanted in (UNDECLARED_WRITES | dict.fromkeys(FILLS, ("self",))).items():
        overloads = [{a.name for a in schema.arguments} for schema in schemas_named(f"aten::{op}")]
        if not overloads or not all(names.issuperset(wanted) for names in overloads):
            raise ImportError(
                f"torch {torch.__version__} has no aten::{op} that takes {' and '.join(wanted)}, "
                "so unimem could not tell which tensors that op writes. Install a torch that "
                "torch_unimem supports."
            )
