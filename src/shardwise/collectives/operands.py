"""What all collectives share: checking operands, placing results, filling buckets, and joining autograd."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import bump_versions
from shardwise.collectives.work import Steps, Work

Tensors = Tensor | Sequence[Tensor]

Run = Callable[[Sequence[Tensor], Sequence[Tensor], Steps], None]
"""Fills dense results from the inputs, which may be strided."""

Transpose = Callable[[Sequence[int], list[Tensor]], Sequence[Tensor]]
"""Turns the gradients of the results at some places of the list into those of the inputs, differentiably."""

_STRIDED = torch.strided


def is_direct(x: Any) -> bool:
    """Whether a transport can take `x` as it is, with nothing for autograd to know."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and not x.requires_grad
        and x.layout is _STRIDED
        and x.is_contiguous()
        and not (x.is_conj() or x.is_neg())
    )


def direct_output(x: Any, out: Any, shape: tuple[int, ...]) -> Tensor | None:
    """The tensor that a transport can write the result for `x` straight into, if the call is that simple.

    This is the quick path, on which each look at a tensor counts. What it turns down is checked by `complete`.
    """
    if not is_direct(x):
        return None
    if out is None:
        return x.new_empty(shape)
    if not (is_direct(out) and out.dtype is x.dtype and out.shape == shape):
        return None
    gap = out.data_ptr() - x.data_ptr()
    return out if gap >= x.nbytes or -gap >= out.nbytes else None


def are_direct(xs: Any) -> bool:
    """Whether `xs` is a list that a transport can reduce where it lies."""
    return type(xs) is list and all(map(is_direct, xs)) and not _clash(xs, xs)


def dense(x: Tensor) -> Tensor:
    return x.resolve_conj().resolve_neg().contiguous()


def check_tensor(x: Any, role: str = "x") -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{role} must be a tensor, not a {type(x).__name__}. all_gather_object takes other values.")
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{role} must be a plain tensor, not a {type(x).__name__}. Use its .to_local() shard.")
    if x.layout is not torch.strided or x.is_meta or x.is_quantized or x.is_nested:
        raise TypeError(f"{role} must be an ordinary dense tensor, not a sparse, nested, quantized or meta one.")
    return x


def listed(x: Any, role: str = "x") -> list[Tensor]:
    """One tensor or several, as a list."""
    if not isinstance(x, list | tuple):
        return [check_tensor(x, role)]
    tensors = [check_tensor(item, f"{role}[{i}]") for i, item in enumerate(x)]
    if len({tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"The tensors of {role} lie on several devices. Make one call for each device.")
    return tensors


def buckets(nbytes: Sequence[int], bucket_mb: float | None) -> Iterator[slice]:
    """Runs of a list that fill a bucket, in order. A tensor above the cap is a bucket of its own."""
    if bucket_mb is not None and not isinstance(bucket_mb, int | float):
        raise TypeError(f"bucket_mb is a number of MiB, not {bucket_mb!r}.")
    if bucket_mb is not None and not bucket_mb >= 0:
        raise ValueError(
            f"bucket_mb is {bucket_mb}. Give a size in MiB, 0 for a call per tensor, or None for one call."
        )
    cap = math.inf if bucket_mb is None else bucket_mb * 2**20
    start, filled = 0, 0
    for index, size in enumerate(nbytes):
        if index > start and (cap == 0 or filled + size > cap):
            yield slice(start, index)
            start, filled = index, 0
        filled += size
    if nbytes:
        yield slice(start, len(nbytes))


def list_note(note: str | None, bucket: slice, length: int) -> str | None:
    """Adds to `note` how long a bucket's list is, so that lists of different lengths are found at once.

    It leaves out where the bucket lies, so that buckets of the same shapes share a plan.
    """
    if bucket.stop - bucket.start == length:
        return note
    place = f"part of a list of {length} tensors"
    return place if note is None else f"{note}, {place}"


def complete(
    x: Any,
    xs: Sequence[Tensor],
    out: Any,
    shapes: Sequence[tuple[int, ...]],
    run: Run,
    transpose: Transpose,
    async_op: bool,
) -> Any:
    """Carries out a collective on `xs`, the tensors of the argument `x`. Gives `out`, or results arranged like `x`."""
    outs = None if out is None else _checked_outputs(x, out, shapes)
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*xs, *(outs or ())))
    if tracked and any(target.requires_grad and target.is_leaf for target in outs or ()):
        raise ValueError("out is a leaf that requires grad, so it cannot be overwritten. Use torch.no_grad().")
    steps, inference = Steps(async_op), torch.is_inference_mode_enabled()
    with torch.no_grad() if tracked else nullcontext():
        buffers = _results(xs, None if tracked else outs, shapes)
        run(xs, buffers, steps)

    def finish() -> Any:
        results = list(_Collective.apply(steps, buffers, transpose, *xs)) if tracked else buffers
        steps.finish()
        if outs is None:
            return results[0] if isinstance(x, Tensor) else results
        for target, result in zip(outs, results, strict=True):
            if result is target:
                bump_versions((target,))
            else:
                target.copy_(result)
        return out

    def finish_in_the_same_modes() -> Any:
        with torch.inference_mode(inference), torch.set_grad_enabled(tracked):
            return finish()

    return Work(finish_in_the_same_modes) if async_op else finish()


def paired_outputs(x: Any, out: Any, role: str = "out") -> list[tuple[Tensor, Tensor]]:
    """Each tensor of `x` with its output."""
    xs, outs = listed(x), listed(out, role)
    if isinstance(x, Tensor) != isinstance(out, Tensor):
        raise TypeError(f"{role} must be a tensor if the input is a tensor, and a list if it is a list.")
    if len(outs) != len(xs):
        raise ValueError(f"The input has {len(xs)} tensors but {role} has {len(outs)}. Give one output for each.")
    return list(zip(xs, outs, strict=True))


def _checked_outputs(x: Any, out: Any, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    pairs = paired_outputs(x, out)
    for index, ((source, target), shape) in enumerate(zip(pairs, shapes, strict=True)):
        role = "out" if target is out else f"out[{index}]"
        if (target.shape, target.dtype, target.device) != (shape, source.dtype, source.device):
            raise ValueError(
                f"{role} is {target.dtype} {list(target.shape)} on {target.device}, but the result is "
                f"{source.dtype} {list(shape)} on {source.device}. Pass an output like the result, or none."
            )
        if target.numel() and any(n > 1 and step == 0 for n, step in zip(shape, target.stride(), strict=True)):
            raise ValueError(f"{role} is expanded, so its elements share memory. Pass a tensor of its own.")
    return [target for _, target in pairs]


def _results(xs: Sequence[Tensor], outs: Sequence[Tensor] | None, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Those of `outs` that the transport can write to, and new tensors for the rest."""
    if outs is None or _clash(xs, outs):
        return [x.new_empty(shape) for x, shape in zip(xs, shapes, strict=True)]
    return [out if _is_dense(out) else out.new_empty(out.shape) for out in outs]


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and not (x.is_conj() or x.is_neg())


def _clash(xs: Sequence[Tensor], outs: Sequence[Tensor]) -> bool:
    """Whether any two of the tensors may share memory, other than an input and an output that are the same."""
    spans = [_span(x) for x, out in zip(xs, outs, strict=True) if x is not out]
    spans = sorted(span for span in spans + [_span(out) for out in outs] if span[0] < span[1])
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))


def _span(x: Tensor) -> tuple[int, int]:
    start = x.data_ptr()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.itemsize


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Steps, results: list[Tensor], transpose: Transpose, *xs: Tensor) -> Any:
        steps.finish()
        ctx.transpose = transpose
        ctx.places = [place for place, x in enumerate(xs) if x.requires_grad]
        ctx.mark_non_differentiable(*(result for x, result in zip(xs, results, strict=True) if not x.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        found = dict(zip(ctx.places, ctx.transpose(ctx.places, [grads[place] for place in ctx.places]), strict=True))
        return None, None, None, *(found.get(place) for place in range(len(grads)))
