"""Ops that torch has only for GPUs. The references are written out from their definitions."""

import itertools

import pytest
import torch
from helpers import U, assert_same, data

aten = torch.ops.aten


def nibbles(rows, columns):
    return torch.randint(16, (rows, columns), generator=torch.Generator().manual_seed(0))


def as_bytes(values):
    return (values[:, ::2] * 16 + values[:, 1::2]).to(torch.uint8)


@pytest.mark.parametrize("inner", [2, 4, 8])
def test_int4_weights_are_packed_as_nvidias_kernel_packs_them(inner):
    values = nibbles(16, 256)
    packed = aten._convert_weight_to_int4pack(as_bytes(values).to(U), inner).cpu()
    assert (packed.shape, packed.dtype) == ((2, 16 // inner, 32, inner // 2), torch.int32)
    for tile, outer, lane, word in itertools.product(*map(range, packed.shape)):
        first = 16 * outer * inner + 32 * word + 2 * (lane % 4)
        row = values[8 * tile + lane // 4].tolist()
        digits = "".join(f"{row[first + step]:x}" for step in (25, 17, 9, 1, 24, 16, 8, 0))
        assert packed[tile, outer, lane, word].item() % 2**32 == int(digits, 16)
    assert_same(aten._convert_weight_to_int4pack(values.int().to(U), inner), packed)


def int4_product(x, pairs, scales_and_zeros):
    packed = aten._convert_weight_to_int4pack(pairs, 4)
    return aten._weight_int4pack_mm(x, packed, 32, scales_and_zeros)


def int4_case():
    values, x, groups = nibbles(16, 128), data(3, 128), data(4, 16, 2, seed=1)
    scales, zeros = groups.repeat_interleave(32, 0).unbind(2)
    return [t.to(U) for t in (x, as_bytes(values), groups)], x @ ((values.T - 8) * scales + zeros)


def test_a_product_with_int4_weights_is_that_with_their_values():
    operands, expected = int4_case()
    torch.testing.assert_close(int4_product(*operands).cpu(), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="with 128 columns"):
        int4_product(operands[0][:, :64], *operands[1:])


def test_a_cpu_tensor_is_refused_as_without_the_import():
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        aten._convert_weight_to_int4pack(as_bytes(nibbles(8, 32)), 2)


@pytest.mark.parametrize("product", [torch.mm, torch.bmm, torch.addmm, torch.baddbmm])
def test_out_dtype_keeps_what_float16_would_lose(product):
    shape = (2, 2) if product in (torch.mm, torch.addmm) else (1, 2, 2)
    x = torch.full(shape, 300.0, dtype=torch.half, device=U)
    adds = product in (torch.addmm, torch.baddbmm)
    operands, expected = [x] * (2 + adds), torch.full(shape, 180_000.0 + 300 * adds)
    assert_same(product(*operands, out_dtype=torch.float32), expected)
    out = torch.empty(0, device=U)
    product(*operands, out_dtype=torch.float32, out=out)
    assert_same(out, expected)
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        product(*operands, out_dtype=torch.bfloat16)


@pytest.mark.parametrize("affine", [True, False])
def test_the_steps_of_sync_batch_norm_give_batch_norm_of_all_rows(affine):
    reference = torch.nn.BatchNorm2d(3, affine=affine)
    if affine:
        reference.weight.data, reference.bias.data = data(3, seed=2), data(3, seed=3)
    whole, grad = data(8, 3, 2, 2).requires_grad_(), data(8, 3, 2, 2, seed=1)
    expected = reference(whole)
    expected.backward(grad)

    parts, grads = (data(8, 3, 2, 2, seed=seed).to(U).split([3, 5]) for seed in (0, 1))
    weight, bias = (data(3, seed=seed).to(U) if affine else None for seed in (2, 3))
    running, counts = [torch.zeros(3, device=U), torch.ones(3, device=U)], torch.tensor([12, 20])
    each = map(torch.stack, zip(*(torch.batch_norm_stats(x, 1e-5) for x in parts), strict=True))
    stats = torch.batch_norm_gather_stats_with_counts(
        parts[0], *each, *running, 0.1, 1e-5, counts.float().to(U)
    )
    pairs = list(zip(grads, parts, strict=True))
    sums = [torch.batch_norm_backward_reduce(*p, *stats, weight, True, True, True) for p in pairs]
    sums = [first + second for first, second in zip(*sums, strict=True)]
    found = [
        torch.cat([torch.batch_norm_elemt(x, weight, bias, *stats, 1e-5) for x in parts]),
        torch.cat(
            [
                torch.batch_norm_backward_elemt(*p, *stats, weight, *sums[:2], counts.int().to(U))
                for p in pairs
            ]
        ),
        *running,
        *sums[2:] * affine,
    ]
    wanted = [expected, whole.grad, reference.running_mean, reference.running_var]
    wanted += [parameter.grad for parameter in reference.parameters()]
    torch.testing.assert_close([t.cpu() for t in found], wanted)


@pytest.mark.slow
def test_compiled_code_calls_the_stand_ins():
    operands, expected = int4_case()
    found = torch.compile(int4_product, fullgraph=True)(*operands)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)
