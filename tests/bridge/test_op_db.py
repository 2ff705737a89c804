"""Every float32 OpInfo, through torch's own device-type test machinery."""

import copy

import torch
from torch.testing._internal.common_device_type import OpDTypes, instantiate_device_type_tests, ops
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import TestCase

from torch_unimem.cli.conformance import op_checks
from torch_unimem.cli.conformance.catalog import op_case
from torch_unimem.cli.conformance.results import run_case


def without_marks(op):
    """torch skips some OpInfos on every device but the CPU or CUDA. Here they all run."""
    op = copy.copy(op)
    op.decorators = ()
    return op


EVERY_OP = [without_marks(op) for op in op_db]


class TestMatchesCpu(TestCase):
    def check(self, device, dtype, op, check):
        assert torch.device(device).type == "unimem"
        result = run_case(op_case("ops", op, check, dtype))
        assert result.failures == []
        if not result.samples["passed"]:
            self.skipTest(f"no sample gives a result to compare: {result}")

    @ops(EVERY_OP, allowed_dtypes=[torch.float32])
    def test_forward(self, device, dtype, op):
        self.check(device, dtype, op, op_checks.forward)

    @ops(EVERY_OP, dtypes=OpDTypes.supported_backward, allowed_dtypes=[torch.float32])
    def test_backward(self, device, dtype, op):
        self.check(device, dtype, op, op_checks.backward)


instantiate_device_type_tests(TestMatchesCpu, globals(), only_for="unimem")
