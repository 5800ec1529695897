"""The one interface that every transport gives: a fabric that joins the ranks, and groups of ranks on it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.transport.recovery import Block, Recovery

REDUCE_OPS = ("sum", "avg", "prod", "min", "max", "and", "or")

Counts = Sequence[Sequence[int]]
"""`counts[i][m]` is how many elements of the i-th tensor of a call belong to member m."""

Finish = Callable[[], None]
"""Waits for a collective that has begun."""


def finished() -> None:
    """The Finish of a collective that is already over."""


@dataclass(frozen=True, slots=True)
class Event:
    """One communication call of one rank, as `record` shows it."""

    op: str
    nbytes: int  # of this rank's input; for a receive, of what arrived
    transport: str
    seconds: float
    start: float = 0.0  # on the clock of time.perf_counter
    waited: float = 0.0  # the part of `seconds` spent waiting for peers, where the transport can tell


class Group(ABC):
    """Some ranks in a fixed order, as one of them sees it. Members are counted from 0 in that order.

    Tensors are plain and contiguous, and autograd does not see the calls. A call on a list is one call, whatever mix
    of dtypes it holds. An output may be the very tensor that is its input, but may not overlap it otherwise.

    The members compare each call: its name, op, root, scale, dtypes, counts, the shapes that must agree, and `note`.
    `note` is a plain value with a stable `repr` (strings, numbers, tuples of them) for whatever else must agree, such
    as a dim or a global shape. A disagreement is a CollectiveError on every member. Over Gloo and NCCL, `Job.checks`
    says whether collectives are compared.

    Each call appends one Event to every list in `fabric.logs`. A group of one only copies, and logs nothing.
    """

    compares_calls = True

    def __init__(self, fabric: "Fabric", ranks: tuple[int, ...]) -> None:
        self.fabric = fabric
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(fabric.rank)

    @abstractmethod
    def all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> None:
        """Writes `scale * op(every member's xs[i])` to `outs[i]`, with the same bits on every member."""

    @abstractmethod
    def reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> None:
        """Reads `xs[i]` as the members' shares one after another, and reduces this member's share into `outs[i]`."""

    @abstractmethod
    def all_gather(self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None) -> None:
        """Fills `outs[i]` with the members' `xs[i]`, one after another."""

    @abstractmethod
    def all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> None:
        """Sends the m-th share of `x` to member m, and fills the m-th share of `out` with what member m sent."""

    @abstractmethod
    def broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> None:
        """Overwrites `xs` with member `src`'s."""

    @abstractmethod
    def barrier(self, note: Hashable = None) -> None:
        """Returns once every member has called it."""

    @abstractmethod
    def exchange(self, data: bytes, name: str, note: Hashable = None) -> list[bytes]:
        """Gives every member's bytes, of any lengths. `name` is the call's name in errors and logs."""

    @abstractmethod
    def send(self, header: bytes, xs: Sequence[Tensor], dst: int) -> None:
        """Sends one message. `xs` may be changed once it returns. Two members may send to each other first."""

    @abstractmethod
    def recv(self, src: int, allocate: Callable[[bytes], Sequence[Tensor]]) -> None:
        """Takes the next message from `src` on this group, into the tensors that `allocate` makes from its header."""

    def recovering(self) -> AbstractContextManager[None]:
        """A block that all members enter together, and that an Exception on any of them ends on all.

        The others raise an exception of the same class, which names the rank and the cause. Afterwards all groups among
        the members are as new: calls under way and messages not yet received are gone. The outermost block recovers.

        Without a failure it makes no call, so a member may finish before another fails. That cannot be undone, and all
        members get a CollectiveError from their next waits on. A collective at the block's end rules it out.
        """
        return Block(self.fabric.recovery, self.ranks) if self.size > 1 else nullcontext()

    def try_all_gather(self, x: Tensor, out: Tensor | None, note: Hashable = None) -> bool:
        """An `all_gather` in equal counts, on the guess that the members' dtypes, shapes and notes are all the same.

        If they are not, or a member gives no `out`, nothing is written or logged and every member gets False. A
        transport that would need an extra exchange to tell gives False at once.
        """
        return False

    def try_all_to_all(self, x: Tensor, out: Tensor | None, note: Hashable = None) -> bool:
        """An `all_to_all` in equal counts, on the same terms as `try_all_gather`."""
        return False

    def repeat(self, key: object, x: object, out: object) -> bool | None:
        """The shortest way to make a call again: True if it has made the one remembered under `key`, on these tensors.

        None if it did nothing, because it knows no such call on plain tensors of this dtype and these shapes. False if
        the call was a guess, and proved wrong.
        """
        return None

    def remember(self, key: object, x: Tensor, out: Tensor) -> None:  # noqa: B027
        """Lets `repeat` know the call just made on `x` and `out` alone. `key` stands for its thread and the rest."""

    def overlaps(self, device: torch.device) -> bool:
        """Whether the `start_` calls run beside computation for tensors on `device`. They are right either way."""
        return False

    # Each `start_` call begins its collective, and gives the function that waits for it. Call that once, before the
    # inputs are changed or the outputs used. Calls are paired in the order of their starts, blocking ones included, and
    # may be waited for in any order. Either function may raise the call's error. On a GPU, call both on one stream.

    def start_all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> Finish:
        self.all_reduce(xs, outs, op, scale, note)
        return finished

    def start_reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> Finish:
        self.reduce_scatter(xs, outs, counts, op, scale, note)
        return finished

    def start_all_gather(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None
    ) -> Finish:
        self.all_gather(xs, outs, counts, note)
        return finished

    def start_all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> Finish:
        self.all_to_all(x, out, send_counts, recv_counts, note)
        return finished

    def start_broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> Finish:
        self.broadcast(xs, src, note)
        return finished

    def start_barrier(self, note: Hashable = None) -> Finish:
        self.barrier(note)
        return finished


class Fabric(ABC):
    """One rank's connection to all the ranks of its job."""

    recovery: Recovery

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.logs: list[list[Event]] = []
        self.group = functools.cache(self._make_group)

    @abstractmethod
    def _make_group(self, ranks: tuple[int, ...]) -> Group:
        """The group of `ranks`, which include this one. Ranks outside it take no part in making it."""

    def can_use_nccl(self, ranks: tuple[int, ...]) -> bool:
        """Whether no two of `ranks` share a GPU, and none lacks one."""
        return False

    def leave(self, fate: str) -> None:  # noqa: B027
        """Leaves the job at once, and tells the peers why: `fate` goes on from "rank 1", as in "raised KeyError"."""

    @abstractmethod
    def close(self) -> None:
        """Delivers what is still queued and leaves the job."""
