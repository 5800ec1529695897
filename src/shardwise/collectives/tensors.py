"""The collectives on tensors. Each stands beside its transpose, which is its backward."""

import numbers
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import bump_versions
from shardwise.collectives import shards
from shardwise.collectives.groups import GroupLike, member, resolve
from shardwise.collectives.operands import (
    Tensors,
    are_direct,
    buckets,
    check_tensor,
    complete,
    dense,
    direct_output,
    is_direct,
    list_note,
    listed,
)
from shardwise.collectives.shards import Guess, Lengths, Split
from shardwise.collectives.work import Steps
from shardwise.transport.group import REDUCE_OPS, Group

Sizes = Sequence[int] | Sequence[Sequence[int]] | None


def all_reduce(
    x: Tensors,
    op: str = "sum",
    *,
    scale: float = 1.0,
    group: GroupLike = None,
    out: Tensors | None = None,
    bucket_mb: float | None = None,
    async_op: bool = False,
) -> Any:
    """Gives every rank `scale * op(all the ranks' x)`. `x` is a tensor, or a list that is fused into buckets."""
    members, key = resolve(group), ("all_reduce", op, scale, bucket_mb, get_ident())
    if out is not None and not async_op and members.repeat(key, x, out):
        return _written(out)
    if type(x) is Tensor and bucket_mb is None and not async_op:
        result = x if out is x and is_direct(x) else direct_output(x, out, x.shape)
        if result is not None:
            _check_reduction(x.dtype, op, scale)
            members.all_reduce((x,), (result,), op, scale)
            members.remember(key, x, result)
            return _written(result)

    where_they_lie = out is x and not async_op and are_direct(x)
    xs = list(x) if where_they_lie else listed(x)
    for dtype in dict.fromkeys(tensor.dtype for tensor in xs):
        _check_reduction(dtype, op, scale)
    fused = list(buckets([tensor.nbytes for tensor in xs], bucket_mb))

    def run(xs: Sequence[Tensor], outs: Sequence[Tensor], steps: Steps) -> None:
        for bucket in fused:
            inputs = xs[bucket] if where_they_lie else [dense(tensor) for tensor in xs[bucket]]
            steps.call(members, "all_reduce", inputs, outs[bucket], op, scale, list_note(None, bucket, len(xs)))

    if where_they_lie:
        run(xs, xs, Steps(deferred=False))
        bump_versions(xs)
        return out

    def transpose(places: Sequence[int], grads: list[Tensor]) -> Sequence[Tensor]:
        _check_linear("all_reduce", op)
        return all_reduce(grads, op, scale=scale, group=members, bucket_mb=bucket_mb)

    return complete(x, xs, out, [tensor.shape for tensor in xs], run, transpose, async_op)


def reduce_scatter(
    x: Tensors,
    op: str = "sum",
    *,
    dim: int = 0,
    sizes: Sizes = None,
    scale: float = 1.0,
    group: GroupLike = None,
    out: Tensors | None = None,
    bucket_mb: float | None = None,
    async_op: bool = False,
) -> Any:
    """Reduces as `all_reduce` does, and gives each rank its shard along `dim`: `sizes[rank]` long, or torch.chunk's."""
    members, key = resolve(group), ("reduce_scatter", op, dim, sizes, scale, bucket_mb, get_ident())
    if out is not None and not async_op and members.repeat(key, x, out):
        return _written(out)
    if type(x) is Tensor and bucket_mb is None and not async_op:
        split = shards.scattering(x.shape, dim, members.size, None if sizes is None else _sizes_of_one(sizes, members))
        if split.in_order and (result := direct_output(x, out, split.shards[members.index])) is not None:
            _check_reduction(x.dtype, op, scale)
            members.reduce_scatter((x,), (result,), (split.counts,), op, scale, split.note)
            members.remember(key, x, result)
            return _written(result)

    xs = listed(x)
    for tensor in xs:
        _check_reduction(tensor.dtype, op, scale)
    given = [None] * len(xs) if sizes is None else shards.sizes_for_each(sizes, len(xs), members.size)
    plan = [shards.scattering(tensor.shape, dim, members.size, each) for tensor, each in zip(xs, given, strict=True)]
    fused = list(buckets([tensor.nbytes for tensor in xs], bucket_mb))

    def run(xs: Sequence[Tensor], outs: Sequence[Tensor], steps: Steps) -> None:
        for bucket in fused:
            inputs = [split.packed(tensor) for split, tensor in zip(plan[bucket], xs[bucket], strict=True)]
            counts = [split.counts for split in plan[bucket]]
            steps.call(members, "reduce_scatter", inputs, outs[bucket], counts, op, scale, _note(plan, bucket))

    def transpose(places: Sequence[int], grads: list[Tensor]) -> Sequence[Tensor]:
        _check_linear("reduce_scatter", op)
        factor = scale / members.size if op == "avg" else scale
        scaled = grads if factor == 1 else [grad * factor for grad in grads]
        lengths = [plan[place].lengths for place in places]
        return all_gather(scaled, dim=dim, sizes=lengths, group=members, bucket_mb=bucket_mb)

    return complete(x, xs, out, [split.shards[members.index] for split in plan], run, transpose, async_op)


def all_gather(
    x: Tensors,
    *,
    dim: int = 0,
    sizes: Sizes = None,
    group: GroupLike = None,
    out: Tensors | None = None,
    bucket_mb: float | None = None,
    async_op: bool = False,
) -> Any:
    """Joins the ranks' `x` along `dim`. Their lengths may differ; giving them as `sizes` saves asking for them."""
    members, key = resolve(group), ("all_gather", dim, sizes, bucket_mb, get_ident())
    repeated = None if out is None or async_op else members.repeat(key, x, out)
    if repeated:
        return _written(out)
    if sizes is None and isinstance(x, Tensor) and repeated is None:
        result = _try(members.try_all_gather, x, out, shards.guess_gather(x.shape, dim, members.size), async_op)
        if result is not None:
            members.remember(key, x, result)
            return result
    elif sizes is not None and type(x) is Tensor and bucket_mb is None and not async_op:
        split = shards.gathering(x.shape, dim, _sizes_of_one(sizes, members), members.index)
        if split.in_order and (result := direct_output(x, out, split.whole)) is not None:
            members.all_gather((x,), (result,), (split.counts,), split.note)
            members.remember(key, x, result)
            return _written(result)

    xs = listed(x)
    plan = _gathering(xs, dim, sizes, members)
    fused = list(
        buckets([max(split.counts) * tensor.itemsize for split, tensor in zip(plan, xs, strict=True)], bucket_mb)
    )
    shapes = [tensor.shape for tensor in xs]

    def run(xs: Sequence[Tensor], outs: Sequence[Tensor], steps: Steps) -> None:
        for bucket in fused:
            landings = [split.landing(whole) for split, whole in zip(plan[bucket], outs[bucket], strict=True)]
            counts = [split.counts for split in plan[bucket]]
            steps.call(
                members, "all_gather", [dense(tensor) for tensor in xs[bucket]], landings, counts, _note(plan, bucket)
            )
            for split, landing, whole in zip(plan[bucket], landings, outs[bucket], strict=True):
                steps.then(split.unpack, landing, whole)

    def transpose(places: Sequence[int], grads: list[Tensor]) -> Sequence[Tensor]:
        lengths = [plan[place].lengths for place in places]
        summed = reduce_scatter(grads, dim=dim, sizes=lengths, group=members, bucket_mb=bucket_mb)
        return [shard.view(shapes[place]) for place, shard in zip(places, summed, strict=True)]

    return complete(x, xs, out, [split.whole for split in plan], run, transpose, async_op)


def all_to_all(
    x: Tensor,
    *,
    scatter_dim: int = 0,
    gather_dim: int = 0,
    group: GroupLike = None,
    out: Tensor | None = None,
    async_op: bool = False,
) -> Any:
    """Splits `x` along `scatter_dim`, sends shard i to rank i, and joins the shards that arrive along `gather_dim`."""
    members, key = resolve(group), ("all_to_all", scatter_dim, gather_dim, get_ident())
    repeated = None if out is None or async_op else members.repeat(key, x, out)
    if repeated:
        return _written(out)
    if type(x) is not Tensor:
        check_tensor(x)
    guess = shards.guess_exchange(x.shape, scatter_dim, gather_dim, members.size)
    result = _try(members.try_all_to_all, x, out, guess, async_op) if repeated is None else None
    if result is not None:
        members.remember(key, x, result)
        return result

    sent, gather_dim, note = shards.scattering(x.shape, scatter_dim, members.size), gather_dim % x.ndim, guess.note
    [lengths] = shards.ask_lengths(
        members, [x.shape[gather_dim]], "all_to_all", f"{shards.outline(x, gather_dim)}, {note}"
    )
    if sent.dim == gather_dim:
        lengths = tuple(shards.scattering((length,), 0, members.size).lengths[members.index] for length in lengths)
    return _exchange(
        x, sent, shards.split(sent.shards[members.index], gather_dim, lengths), members, note, out, async_op
    )


def _exchange(
    x: Tensor,
    sent: Split,
    received: Split,
    members: Group,
    note: str,
    out: Tensor | None = None,
    async_op: bool = False,
) -> Any:
    def run(xs: Sequence[Tensor], outs: Sequence[Tensor], steps: Steps) -> None:
        landing = received.landing(outs[0])
        steps.call(members, "all_to_all", sent.packed(xs[0]), landing, sent.counts, received.counts, note)
        steps.then(received.unpack, landing, outs[0])

    def transpose(places: Sequence[int], grads: list[Tensor]) -> Sequence[Tensor]:
        return [_exchange(grads[0], received, sent, members, f"the backward of {note}")]

    return complete(x, [x], out, [received.whole], run, transpose, async_op)


def broadcast(
    x: Tensor, src: int = 0, *, group: GroupLike = None, out: Tensor | None = None, async_op: bool = False
) -> Any:
    """Gives every rank the `x` of rank `src`. The others' `x` only says what shape and dtype to expect."""
    members = resolve(group)
    src = member(members, src, "src")

    def run(xs: Sequence[Tensor], outs: Sequence[Tensor], steps: Steps) -> None:
        if members.index == src and outs[0] is not xs[0]:
            outs[0].copy_(xs[0])
        steps.call(members, "broadcast", outs, src)

    def transpose(places: Sequence[int], grads: list[Tensor]) -> Sequence[Tensor]:
        total = all_reduce(grads[0], group=members)
        return [torch.where(torch.tensor(members.index == src, device=total.device), total, 0)]

    return complete(x, [check_tensor(x)], out, [x.shape], run, transpose, async_op)


def permute(x: Tensor, pairs: Sequence[Sequence[int]], *, group: GroupLike = None, async_op: bool = False) -> Any:
    """Sends `x` along each (source, target) pair. A rank that is nobody's target gets zeros."""
    members = resolve(group)
    routes = _checked_pairs(pairs, members)
    count = check_tensor(x).numel()
    sends = [count if (members.index, peer) in routes else 0 for peer in range(members.size)]
    receives = [count if (peer, members.index) in routes else 0 for peer in range(members.size)]
    note = f"permute of {list(x.shape)} along {sorted(routes)}"

    def run(xs: Sequence[Tensor], outs: Sequence[Tensor], steps: Steps) -> None:
        nothing = xs[0].new_empty(0)
        source, target = dense(xs[0]) if any(sends) else nothing, outs[0] if any(receives) else nothing
        steps.call(members, "all_to_all", source, target, sends, receives, note)
        if target is nothing:
            outs[0].zero_()

    def transpose(places: Sequence[int], grads: list[Tensor]) -> Sequence[Tensor]:
        return [permute(grads[0], [(target, source) for source, target in routes], group=members)]

    return complete(x, [x], None, [x.shape], run, transpose, async_op)


def _try(
    attempt: Callable[[Tensor, Tensor | None, str], bool], x: Tensor, out: Any, guess: Guess, async_op: bool
) -> Tensor | None:
    """The result in one call, without asking for lengths, if the guess holds. Every member must take part.

    An asynchronous call turns the guess down, since a guess that holds has moved the data when it returns.
    """
    shape, note = guess
    result = None if shape is None or async_op else direct_output(x, out, shape)
    if not attempt(check_tensor(x) if result is None else x, result, note) or result is None:
        return None
    return _written(result)


def _written(out: Any) -> Tensor:
    bump_versions((out,))
    return out


def _gathering(xs: Sequence[Tensor], dim: int, sizes: Sizes, members: Group) -> list[Split]:
    shapes = [tensor.shape or (1,) for tensor in xs]
    if sizes is None:
        dims = [shards.checked_dim(dim, len(shape)) for shape in shapes]
        mine = [shape[each] for shape, each in zip(shapes, dims, strict=True)]
        lengths = shards.ask_lengths(members, mine, "all_gather", ", ".join(map(shards.outline, xs, dims)))
    else:
        lengths = shards.sizes_for_each(sizes, len(xs), members.size)
    return [shards.gathering(shape, dim, each, members.index) for shape, each in zip(shapes, lengths, strict=True)]


def _sizes_of_one(sizes: Any, members: Group) -> Lengths:
    return shards.sizes_for_each(sizes, 1, members.size)[0]


def _note(plan: Sequence[Split], bucket: slice) -> str | None:
    return list_note("; ".join(split.note for split in plan[bucket]), bucket, len(plan))


def _checked_pairs(pairs: Any, members: Group) -> set[tuple[int, int]]:
    try:
        routes = [(member(members, a, "A source"), member(members, b, "A target")) for a, b in map(_pair, pairs)]
    except TypeError:
        raise TypeError(
            f"pairs is a list of (source, target) ranks, such as [(0, 1), (1, 0)], not {pairs!r}."
        ) from None
    if any(len(set(ends)) != len(routes) for ends in zip(*routes, strict=True)):
        raise ValueError(f"A rank may be a source once and a target once, but pairs is {routes}.")
    return set(routes)


def _pair(pair: Sequence[int]) -> Sequence[int]:
    if len(pair) != 2:
        raise ValueError(f"Each of pairs is (source, target), not {pair!r}.")
    return pair


def _check_reduction(dtype: torch.dtype, op: str, scale: float) -> None:
    if op == "sum" and type(scale) is float and scale == 1:
        return
    if op not in REDUCE_OPS:
        raise ValueError(f"op is one of {', '.join(REDUCE_OPS)}, not {op!r}.")
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a real number, not {scale!r}.")
    exact = not (dtype.is_floating_point or dtype.is_complex)
    if exact and (op == "avg" or scale % 1 or (dtype is torch.bool and scale != 1)):
        asked = "An average" if op == "avg" else f"A result scaled by {scale}"
        raise TypeError(f"{asked} does not fit in {dtype}. Convert x to a floating-point dtype first.")
    if op in ("and", "or") and not exact:
        raise TypeError(f"The op {op!r} takes bool or integer tensors, not {dtype}.")
    if op in ("min", "max") and dtype.is_complex:
        raise TypeError(f"Complex numbers have no order, so the op {op!r} does not take {dtype}.")


def _check_linear(name: str, op: str) -> None:
    if op not in ("sum", "avg"):
        raise ValueError(
            f"{name} with op={op!r} has no backward, since only sum and avg are linear. "
            "Pass x.detach(), or all_gather x and reduce it yourself."
        )
