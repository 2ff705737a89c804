"""Runs every writing op of torch's databases on the results of native moves."""

import functools
import itertools
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_unimem import _C, shares_memory
from torch_unimem._base import torch_internals
from torch_unimem.cli.conformance.catalog import do_without_expecttest

SAMPLES = 2


def at_the_start_of_a_page(values):
    """Metal maps no other anonymous bytes, and macOS allocates every large tensor so."""
    room = torch.empty(values.nbytes + 2**14, dtype=torch.uint8)
    start = -_C.byte_layouts(room)[0].address % 2**14  # Unlike data_ptr(), this leaves no note.
    return room[start : start + values.nbytes].view(values.dtype).view(values.shape).copy_(values)


def calls():
    """Yield an op's name, a writing form of it, and the CPU arguments of a call."""
    do_without_expecttest()
    databases = vars(torch_internals.op_databases)
    lists = [ops for name, ops in databases.items() if re.fullmatch(r"(foreach_\w+_)?op_db", name)]
    for op in itertools.chain(*lists):
        dtypes = op.supported_dtypes("cpu")
        dtype = next(
            (d for d in (torch.float32, torch.int64, torch.complex64) if d in dtypes), None
        )
        if dtype is None or not (op.inplace_variant or op.supports_out):
            continue
        samples = op.sample_inputs("cpu", dtype)
        sized = (s for s in samples if any(t.numel() for t in tensors_in(s.input)))
        for sample in itertools.islice(sized, SAMPLES):
            arguments = (sample.input, *sample.args)
            if op.inplace_variant:
                yield f"{op.name}_", op.inplace_variant, arguments, sample.kwargs
            if op.supports_out and not op.name.startswith("_foreach"):
                out = attempt(functools.partial(op.op, *arguments, **sample.kwargs))
                if tensors_in(out):
                    out = tuple(out) if isinstance(out, tuple) else out
                    blank = tree_map_only(torch.Tensor, lambda t: dense(t, torch.ones_like), out)
                    yield f"{op.name}.out", op.op, arguments, sample.kwargs | {"out": blank}


def dense(tensor, change):
    is_plain = tensor.layout == torch.strided and tensor.numel() and not tensor.is_conj()
    is_plain = is_plain and tensor.dtype not in (torch.double, torch.cdouble)  # MPS lacks those.
    return change(tensor.detach()) if is_plain else tensor


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def attempt(call):
    try:
        return call()
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # Not every sample fits every form.


def check_all(move, wait, around=torch.no_grad, leave_out="^$"):
    """Return the forms that ran, those that changed a source, and those whose target shares one."""
    ran, reached, sharing = set(), set(), set()
    warnings.simplefilter("ignore")
    for name, form, arguments, options in calls():
        if re.search(leave_out, name):
            continue
        moves = {}

        def moved(values, moves=moves):
            source = at_the_start_of_a_page(values)
            result = move(source)
            assert shares_memory(source, result)
            moves[id(result)] = result, source, source.clone()
            return result

        ours, named = tree_map_only(torch.Tensor, lambda t: dense(t, moved), (arguments, options))
        with around():
            if attempt(functools.partial(form, *ours, **named)) is not None:
                ran.add(name)
                targets = (moves.get(id(t)) for t in tensors_in(named.get("out", ours[0])))
                if any(
                    shares_memory(result, source) for result, source, _ in filter(None, targets)
                ):
                    sharing.add(name)
        wait()
        for _, source, before in moves.values():
            if not torch.equal(*(t.view(-1).view(torch.uint8) for t in (source, before))):
                reached.add(name)
    return ran, reached, sharing
