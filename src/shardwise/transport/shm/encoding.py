"""Writes a plan in the form that the C core reads, which csrc/plan.h describes."""

import struct
from collections.abc import Sequence

import torch

from shardwise.transport.plans import Phase, Plan, Route, Spans

MAX_RANKS = 256

_COLLECTIVE, _UNSIZED, _HAS_RESULT = 1, 2, 4
_OPS = {None: -1, "sum": 0, "avg": 0, "prod": 1, "min": 2, "max": 3, "and": 4, "or": 5, "xor": 6}
_INEXACT = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_DTYPES = {dtype: number for number, dtype in enumerate((*_INEXACT, torch.bool, *_SIGNED, *_UNSIGNED))}


def has_kernel(dtype: torch.dtype, op: str) -> bool:
    """Whether the C core reduces `dtype` with `op`."""
    if dtype in _INEXACT:
        return op in ("sum", "avg", "prod") or (op in ("min", "max") and not dtype.is_complex)
    return dtype in _DTYPES and op in _OPS and op != "avg"


def context_of(route: Route, collective: bool) -> int:
    """Messages have a context of their own, since a tag must not be taken for a call's number."""
    return route.context if collective else route.context ^ 1


def encode(plan: Plan, route: Route, peers: Sequence[int]) -> bytes:
    """`peers[m]` is the number of member m within the host."""
    collective = plan.kind == "collective"
    from_anyone = any(peer is None for peer, _ in plan.phases[0].receives)
    flags = _COLLECTIVE * collective | _UNSIZED * plan.unsized | _HAS_RESULT * (plan.unsized or from_anyone)
    context = context_of(route, collective)
    factor = plan.scale / route.size if plan.call.op == "avg" else plan.scale
    width = max(max(len(phase.sends), len(phase.receives)) for phase in plan.phases)
    head = (context, plan.digest, plan.balance, factor, flags, plan.operands, len(plan.phases), width)
    return struct.pack("3Qd4q", *head) + b"".join(_phase(phase, route, peers) for phase in plan.phases)


def _phase(phase: Phase, route: Route, peers: Sequence[int]) -> bytes:
    for span in phase.target:
        if phase.op is not None and not has_kernel(span.dtype, phase.op):
            raise TypeError(f"The op {phase.op!r} does not take {span.dtype}.")
    parts = [struct.pack("4q", _OPS[phase.op], len(phase.sends), len(phase.receives), route.index)]
    for members, spans in phase.sends:
        targets = sum(1 << peers[member] for member in members)
        parts += [struct.pack("4Q", *((targets >> shift) % 2**64 for shift in range(0, MAX_RANKS, 64))), _layout(spans)]
    for member, spans in phase.receives:
        parts += [struct.pack("q", -1 if member is None else peers[member]), _layout(spans)]
    return b"".join([*parts, _layout(phase.source), _layout(phase.target)])


def decode_ranks(words: bytes) -> list[int]:
    bits = sum(word << 64 * place for place, word in enumerate(struct.unpack("4Q", words)))
    return [rank for rank in range(bits.bit_length()) if bits >> rank & 1]


def _layout(spans: Spans) -> bytes:
    words: list[int] = []
    end = 0
    for operand, start, length, dtype in spans:
        if length:
            at = -(-end // 16) * 16  # so that no element straddles two frames
            words += (operand, start * dtype.itemsize, at, length * dtype.itemsize, _DTYPES.get(dtype, 0))
            end = at + length * dtype.itemsize
    return struct.pack(f"{2 + len(words)}q", end, len(words) // 5, *words)
