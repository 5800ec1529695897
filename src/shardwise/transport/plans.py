"""What one rank sends, receives and reduces in a call. Planning is pure; shared memory and Gloo run the same plans.

The planners take the dtypes and shapes of a call's operands, and their plans name operands by position: the inputs,
then the outputs.
"""

import functools
import hashlib
import itertools
import math
import pickle
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.transport.calls import Call

Spec = tuple[torch.dtype, tuple[int, ...]]
Specs = tuple[Spec, ...]
FrozenCounts = tuple[tuple[int, ...], ...]

MAX_DESCRIPTION = 3900
_ALL_REDUCE_AT_ONCE = 32 << 10  # up to this many bytes from all peers, a second round would cost more than it saves

cached = functools.lru_cache(maxsize=256)


@dataclass(frozen=True, eq=False)
class Route:
    """A group as one member sees it. `context` keeps its calls apart from those of all other groups."""

    ranks: tuple[int, ...]
    index: int
    context: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def others(self) -> tuple[int, ...]:
        return tuple(member for member in range(self.size) if member != self.index)


class Span(NamedTuple):
    """`length` elements of an operand, from element `start` on."""

    operand: int
    start: int
    length: int
    dtype: torch.dtype


Spans = Sequence[Span]


class Phase(NamedTuple):
    """One round. Without an `op`, `source` is copied to `target`; with one, what arrives is reduced along with it."""

    sends: Sequence[tuple[tuple[int, ...], Spans]]  # to these members
    receives: Sequence[tuple[int | None, Spans]]  # from this member, or from any
    source: Spans = ()
    target: Spans = ()
    op: str | None = None


class Description(NamedTuple):
    """What the peers need to word a disagreement."""

    call: Call | str
    shares: tuple[Sequence, Sequence] | None  # what is sent to each member, and what is expected from each
    guess: bool  # members that make the same guess may disagree on the rest


@dataclass(slots=True)
class Plan:
    call: Call
    phases: Sequence[Phase]
    operands: int
    nbytes: int  # for the log
    digest: int  # equal on all members if their calls agree
    balance: int  # sums to zero over the members if what each sends is what the others expect
    description: bytes
    kind: Literal["collective", "send", "recv"] = "collective"
    scale: float = 1.0
    unsized: bool = False  # bytes of any length arrive, and are the call's result
    words: bytes = b""  # the C core's form, made on first use
    stages: Any = None  # Gloo's form, likewise


def specs(tensors: Iterable[Tensor]) -> Specs:
    return tuple([(tensor.dtype, tensor.shape) for tensor in tensors])


def fingerprint(value: object) -> int:
    """64 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def wholes(operands: Specs, first: int = 0) -> list[Span]:
    return [Span(first + i, 0, math.prod(shape), dtype) for i, (dtype, shape) in enumerate(operands)]


def size_of(spans: Spans) -> int:
    return sum(span.length * span.dtype.itemsize for span in spans)


def call_on(name: str, operands: Specs, *options: object, **named: object) -> Call:
    return Call(name, tuple((dtype, tuple(shape)) for dtype, shape in operands), *options, **named)  # type: ignore[arg-type]


def split(tensors: Spans, counts: FrozenCounts, members: int) -> list[list[Span]]:
    """Each member's share of each tensor."""
    shares: list[list[Span]] = [[] for _ in range(members)]
    for tensor, row in zip(tensors, counts, strict=True):
        if len(row) != members or min(row) < 0 or sum(row) != tensor.length:
            raise ValueError(f"{tensor.length} elements cannot be shared out as {list(row)} among {members} ranks.")
        for share, start, length in zip(shares, itertools.accumulate(row, initial=0), row, strict=False):
            share.append(Span(tensor.operand, start, length, tensor.dtype))
    return shares


def make_plan(
    route: Route,
    call: Call,
    phases: Sequence[Phase],
    operands: int,
    nbytes: int,
    *,
    agree: object = None,
    shares: tuple[Sequence, Sequence] | None = None,
    guess: bool = False,
) -> Plan:
    """`agree` is what the members compare, by default the call's key. `shares` are compared pair by pair."""
    for phase in phases:
        if [span[2:] for span in phase.source] != [span[2:] for span in phase.target]:
            given, needed = _spans_text(phase.target), _spans_text(phase.source)
            raise ValueError(f"The output of {call.name} has room for {given} where {needed} are due.")
    balance = 0
    for member, (sent, expected) in enumerate(zip(*shares or ((), ()), strict=True)):
        balance += fingerprint((route.index, member, sent)) - fingerprint((member, route.index, expected))
    description = pickle.dumps(Description(call, shares, guess))
    if len(description) > MAX_DESCRIPTION:
        description = pickle.dumps(Description(str(call)[: MAX_DESCRIPTION // 5], None, guess))
    digest = fingerprint(call.key() if agree is None else agree)
    return Plan(call, phases, operands, nbytes, digest, balance % 2**64, description, scale=call.scale)


def _spans_text(spans: Spans) -> str:
    return ", ".join(f"{span.length} x {span.dtype}" for span in spans[:4]) or "nothing"


# The rounds that all calls are made of. `shares[m]` is what goes to member m, and `places[m]` is where its data lands.


def dealing(route: Route, shares: Sequence[Spans], places: Sequence[Spans]) -> Phase:
    sends = [((member,), shares[member]) for member in route.others]
    receives = [(member, places[member]) for member in route.others]
    return Phase(sends, receives, shares[route.index], places[route.index])


def spreading(route: Route, source: Spans, places: Sequence[Spans]) -> Phase:
    """Every member gets the same bytes, which are written once."""
    phase = dealing(route, [source] * route.size, places)
    return phase._replace(sends=[(route.others, source)] if route.size > 1 else [])


def reducing(route: Route, shares: Sequence[Spans], target: Spans, op: str) -> Phase:
    return dealing(route, shares, [target] * route.size)._replace(op=op)


def even_shares(tensors: Spans, members: int) -> list[list[Span]]:
    """Splits the tensors, taken as one run of bytes, into about equal shares."""
    shares: list[list[Span]] = [[] for _ in range(members)]
    quota, done = -(-size_of(tensors) // (members * 64)) * 64, 0
    for operand, first, length, dtype in tensors:
        start = 0
        while start < length:
            member = done // quota
            taken = min(length - start, -((done - (member + 1) * quota) // dtype.itemsize))
            shares[member].append(Span(operand, first + start, taken, dtype))
            start, done = start + taken, done + taken * dtype.itemsize
    return shares


# The calls of a Group


@cached
def all_reduce(route: Route, xs: Specs, outs: Specs, op: str, scale: float, note: Hashable) -> Plan:
    inputs, outputs = wholes(xs), wholes(outs, len(xs))
    nbytes = size_of(inputs)
    phases = [spreading(route, inputs, [outputs] * route.size)._replace(op=op)]
    fits = [span[2:] for span in inputs] == [span[2:] for span in outputs]
    if fits and route.size > 2 and nbytes * (route.size - 1) > _ALL_REDUCE_AT_ONCE:
        places = even_shares(outputs, route.size)
        mine = places[route.index]
        phases = [reducing(route, even_shares(inputs, route.size), mine, op), spreading(route, mine, places)]
    return make_plan(route, call_on("all_reduce", xs, op, scale, note=note), phases, len(xs) + len(outs), nbytes)


@cached
def reduce_scatter(
    route: Route, xs: Specs, outs: Specs, counts: FrozenCounts, op: str, scale: float, note: Hashable
) -> Plan:
    inputs = wholes(xs)
    phase = reducing(route, split(inputs, counts, route.size), wholes(outs, len(xs)), op)
    call = call_on("reduce_scatter", xs, op, scale, counts=counts, note=note)
    return make_plan(route, call, [phase], len(xs) + len(outs), size_of(inputs))


@cached
def all_gather(route: Route, xs: Specs, outs: Specs, counts: FrozenCounts, note: Hashable) -> Plan:
    inputs = wholes(xs)
    phase = spreading(route, inputs, split(wholes(outs, len(xs)), counts, route.size))
    call = call_on("all_gather", xs, counts=counts, note=note)
    return make_plan(route, call, [phase], len(xs) + len(outs), size_of(inputs))


@cached
def all_to_all(route: Route, x: Spec, out: Spec, sent: tuple[int, ...], due: tuple[int, ...], note: Hashable) -> Plan:
    source, target = wholes((x, out))
    phase = dealing(route, split([source], (sent,), route.size), split([target], (due,), route.size))
    return make_plan(route, call_on("all_to_all", (x,), note=note), [phase], 2, size_of([source]), shares=(sent, due))


@cached
def guess(route: Route, name: str, x: Spec, out: Spec | None, note: Hashable) -> Plan:
    """An all_gather or all_to_all in equal counts. Without `out`, one that is sure to disagree."""
    call = call_on(name, (x,), note=note)
    if out is None:
        plan = make_plan(route, call, [spreading(route, (), [()] * route.size)], 1, 0, guess=True)
        plan.balance = 1
        return plan
    source, target = wholes((x, out))
    counts = ((target.length // route.size,) * route.size,)
    places = split([target], counts, route.size)
    if name == "all_gather":
        phase = spreading(route, [source], places)
    else:
        phase = dealing(route, split([source], counts, route.size), places)
    return make_plan(route, call, [phase], 2, size_of([source]), agree=("guess", call), guess=True)


@cached
def broadcast(route: Route, xs: Specs, root: int, note: Hashable) -> Plan:
    tensors = wholes(xs)
    places = [tensors if member == root else () for member in range(route.size)]
    phase = spreading(route, places[route.index], places)
    return make_plan(route, call_on("broadcast", xs, root=root, note=note), [phase], len(xs), size_of(tensors))


@cached
def barrier(route: Route, note: Hashable) -> Plan:
    return make_plan(route, Call("barrier", note=note), [spreading(route, (), [()] * route.size)], 0, 0)


@cached
def exchange(route: Route, nbytes: int, name: str, note: Hashable) -> Plan:
    phase = spreading(route, [Span(0, 0, nbytes, torch.uint8)], [()] * route.size)._replace(source=())
    plan = make_plan(route, Call(name, note=note), [phase], 1, nbytes)
    plan.unsized = True
    return plan


@cached
def message(route: Route, kind: Literal["send", "recv"], xs: Specs, peer: int | None, agree: Hashable) -> Plan:
    """Tensors for `peer` or from it; from any member if it is None. Sender and receiver compare `agree`."""
    tensors = wholes(xs)
    phase = Phase([], [(peer, tensors)]) if kind == "recv" else Phase([((peer or 0,), tensors)], [])
    call = call_on(_message_name(route, kind, peer), xs)
    plan = make_plan(route, call, [phase], len(xs), size_of(tensors), agree=agree)
    plan.kind = kind
    return plan


@cached
def envelope(route: Route, kind: Literal["send", "recv"], nbytes: int, peer: int) -> Plan:
    """Bytes whose length the receiver does not know."""
    data = [Span(0, 0, nbytes, torch.uint8)]
    phase = Phase([], [(peer, ())]) if kind == "recv" else Phase([((peer,), data)], [])
    plan = make_plan(route, Call(_message_name(route, kind, peer)), [phase], int(kind == "send"), 0, agree="envelope")
    plan.kind, plan.unsized = kind, kind == "recv"
    return plan


def _message_name(route: Route, kind: str, peer: int | None) -> str:
    whom = "any rank" if peer is None else f"rank {route.ranks[peer]}"
    return f"send to {whom}" if kind == "send" else f"recv from {whom}"
