"""What a random program can do. Each step takes the program and two of its tensors.

What a step returns becomes one more of the program's values. Every step is free of races by
CUDA's rules, so a program has one right result.
"""

import functools
import io
import tempfile
import threading

import torch
import torch.distributed as dist
from gpu_helpers import fill_by_a_raw_kernel


def in_inference_mode(p, t, _):
    with torch.inference_mode():
        return p.across(t)


def saved_and_loaded(p, t, _):
    file = io.BytesIO()
    torch.save(t, file)
    file.seek(0)
    return torch.load(file)


def lazily_cloned(p, t, _):
    """The stock device's lazy clone misses the writes of graphs and exports: it is no reference."""
    return None if t.is_cpu or p.meets_cuda else t._lazy_clone()


def set_to(p, t, other):
    if t.device == other.device:
        p.relate(t, other)
        t.set_(other)


# Their results have bytes of their own.
MOVES = [
    lambda p, t, _: p.across(t),
    lambda p, t, _: p.across(t, non_blocking=t.is_cpu and not t.is_pinned()),
    lambda p, t, _: p.across(t, memory_format=torch.contiguous_format),
    lambda p, t, other: t.to(other.device),
    lambda p, t, _: p.across(p.across(t)),
    lambda p, t, _: p.across(t[1:2]),
    in_inference_mode,
]
VIEWS = [
    lambda p, t, _: t.transpose(0, -1),
    lambda p, t, _: t[2:4],
    lambda p, t, _: t[..., 1::2],
    lambda p, t, _: t[0].expand(2, *t.shape[1:]),
    lambda p, t, _: t.view(-1),
    lambda p, t, _: t.conj(),
    lambda p, t, _: t.detach(),
    lambda p, t, _: t.as_strided((2,), (1,), 0),
]
WRITES = [
    lambda p, t, _: t.add_(1),
    lambda p, t, _: t.zero_(),
    lambda p, t, _: t[-1].fill_(3),
    lambda p, t, other: t.copy_(other),
    lambda p, t, other: t.copy_(p.across(other).flip(0)),
    lambda p, t, other: t.sub_(p.beside(t, other)),
    lambda p, t, other: torch.neg(p.beside(t, other), out=t) if t.shape == other.shape else None,
    lambda p, t, _: torch._foreach_mul_([t], 2),
    lambda p, t, _: t.untyped_storage().fill_(0),
    lambda p, t, _: t.transpose_(0, -1),
]
OTHERS = [
    lambda p, t, _: t * 2,
    lambda p, t, _: p.exported(t).numpy(),
    lambda p, t, _: torch.from_dlpack(p.exported(t)),
    lazily_cloned,
    saved_and_loaded,
    set_to,
    lambda p, t, _: t.requires_grad_(),
    lambda p, t, _: (t * t).real.sum().backward(),
]


def pairs_of_a_moved_slice(p, t, _):
    """The move's result has no offset, so it may be viewed as a wider type than its source."""
    doubles = p.across(t.view(torch.float64).view(-1)[1:-1])
    return torch.view_as_complex(doubles.view(-1, 2))


RETYPED = [
    pairs_of_a_moved_slice,
    lambda p, t, _: p.across(t.view(torch.uint8).view(-1)[1:17]).view(torch.int64),
    lambda p, t, _: p.across(t.view(torch.int32).view(-1)[3:11]).view(torch.int64),
]
RETYPING = [
    lambda p, t, _: t.detach().view(torch.uint8),
    lambda p, t, _: t.detach().view(torch.int32),
    lambda p, t, _: torch.view_as_real(t),
    # These kernels load whole elements, and so need their alignment.
    lambda p, t, _: t[torch.zeros(2, dtype=torch.int64, device=t.device)] if len(t) else None,
    lambda p, t, _: t.reshape(1, -1).tril(2),
]


def pinned(p, t, _):
    return t.detach().cpu().contiguous().pin_memory()


def moved_without_blocking(p, t, _):
    result = p.across(t, non_blocking=True)
    p.until(p.module.synchronize, t if t.is_cpu else result)
    return result


def copied_without_blocking(p, t, _):
    """The last rows go from pinned memory to the device, or the other way."""
    if not t.is_cpu or t.is_pinned():
        source = torch.full_like(t[1:], 7, device=p.device if t.is_cpu else "cpu")
        t[1:].copy_(source if t.is_cpu else source.pin_memory(), non_blocking=True)
        p.until(p.module.synchronize, t)


def on_a_side_stream(work):
    def step(p, t, _):
        if t.is_cpu or (p.meets_cuda and t.is_conj()):  # Stock record_stream corrupts the heap.
            return None
        side, main = p.module.Stream(), p.module.current_stream()
        side.wait_stream(main)
        t.record_stream(side)
        with p.module.stream(side):
            result = work(t.detach())
        result.record_stream(main)
        p.until(lambda: main.wait_stream(side), t, result)
        return result

    return step


def read_by_a_thread(read):
    def step(p, t, _):
        seen, enough, values = set(), threading.Event(), t.detach()

        def serve():
            for _ in range(20):
                seen.add(p.bytes_of(read(p, values)))
                if enough.is_set():
                    return

        def finish():
            enough.set(), reader.join()
            p.seen.append(sorted(seen))

        (reader := threading.Thread(target=serve)).start()
        p.until(finish, t)

    return step


def collective(backend):
    def step(p, t, _):
        if not t.is_contiguous() or t.is_conj() or t.is_inference() or t.numel() == 0:
            return
        if t.is_cpu and backend != "gloo":
            return
        # Backends differ in whether they count a version, and `data` has a counter of its own.
        flat, group = t.data.view(-1), p.groups[backend]
        if p.rng.random() < 0.5:
            work = dist.all_reduce(flat, group=group, async_op=True)
        else:
            given = torch.full_like(flat, 5)
            work = dist.all_gather_into_tensor(flat, given, group=group, async_op=True)
        p.until(work.wait, t)

    return step


# Their work goes on after the step, and their results have bytes of their own.
OVERLAPPING = [
    pinned,
    moved_without_blocking,
    moved_without_blocking,
    copied_without_blocking,
    on_a_side_stream(lambda t: t * 2),
    on_a_side_stream(lambda t: t.add_(1).clone()),
    read_by_a_thread(lambda p, t: t.clone()),
    read_by_a_thread(lambda p, t: p.across(t)),
    collective("gloo"),
]


def through_the_native_gpu(p, t, _):
    native = t.detach().to("cuda", non_blocking=True, copy=True)
    result = native.to(p.device, non_blocking=True, copy=True)
    p.until(lambda: (torch.cuda.synchronize(), p.module.synchronize()), t, result)
    return result


def capture(p, t, work):
    p.finish_all()
    graph, kept = torch.cuda.CUDAGraph(), t.detach()
    with torch.cuda.graph(graph):
        result = work(kept)
    p.graphs.append((graph, work, kept, result))
    p.relate(t, kept, result)
    graph.replay()
    p.until(torch.cuda.synchronize if t.is_cpu else lambda: None, t)
    return result


def captured_kernels(p, t, _):
    if not (t.is_cpu or t.is_inference() or p.is_exported(t)) and t.is_contiguous() and t.numel():
        return capture(p, t, lambda x: x.add_(1) * 2)
    return None


def captured_download(p, t, _):
    """A graph of the native GPU's that fills pinned memory, which the program may then move."""
    host = pinned(p, t, _)
    if host.is_inference() or host.is_conj() or not host.numel():
        return None
    p.relate(t, host)
    count = torch.zeros_like(host, device="cuda")
    return capture(p, host, lambda x: x.copy_(count.add_(1), non_blocking=True))


def replayed(p, *_):
    if p.graphs:
        graph, _, kept, _ = p.rng.choice(p.graphs)
        p.finish_all()
        graph.replay()
        p.until(torch.cuda.synchronize if kept.is_cpu else lambda: None, kept)


WITH_CUDA = [through_the_native_gpu, collective("nccl"), captured_kernels, captured_download]
WITH_CUDA += [replayed, replayed]


def from_a_rewritten_checkpoint(p, t, _):
    with tempfile.NamedTemporaryFile() as file:
        torch.save(values := t.detach().cpu().clone(), file.name)
        loaded = torch.load(file.name, map_location=p.device, mmap=True)
        early = loaded.clone()
        torch.save(values * 0, file.name)
    return loaded if p.rng.random() < 0.7 else early


def raw_kernel(p, t, _):
    if not t.is_cpu and t.is_contiguous() and t.numel():
        fill_by_a_raw_kernel(t, 0)


def compiled(p, t, _):
    """Only one kind of tensor, so that the compiler is not what the programs wait for."""
    if not (t.is_cpu or t.is_inference() or t.is_conj()) and t.is_contiguous() and t.numel():
        _increment()(t.data.view(-1).view(torch.uint8)[:1].data)


@functools.cache
def _increment():
    return torch.compile(lambda x: x.add_(1), backend="aot_eager", dynamic=True)


PAST_THE_DISPATCHER = [raw_kernel, compiled]
TO_THE_GPU = [
    lambda p, t, _: p.across(t) if t.is_cpu else None,
    lambda p, t, _: t.detach().cpu().clone(),
    from_a_rewritten_checkpoint,
]
