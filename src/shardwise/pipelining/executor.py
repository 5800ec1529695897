"""Runs one rank's part of any schedule. Gradient accumulation is the case of one stage."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise import collectives
from shardwise.pipelining.actions import Action
from shardwise.pipelining.products import Products
from shardwise.pipelining.schedule import Schedule, live_microbatches
from shardwise.pipelining.split_backward import input_pass, products_in, whole_backward
from shardwise.pipelining.transfers import peer_stage, with_transfers
from shardwise.transport.group import Group


class Message(NamedTuple):
    """What a stage hands to the next: plain tensors, whose gradients come back, and whatever describes them."""

    note: Any
    tensors: list[Tensor]


class Weights(NamedTuple):
    """The ids of the leaves whose gradients may be added in place, past autograd."""

    every: Set[int] = frozenset()
    tied: Set[int] = frozenset()  # in a stage's first backward, the others have nothing to be added to


class Work(Protocol):
    """The computation that a schedule orders."""

    def forward(self, stage: int, microbatch: int, received: Message | None) -> Message:
        """The last stage's tensors are the losses to differentiate: one, or none if the microbatch adds nothing."""

    def backward_context(self, stage: int, microbatch: int) -> AbstractContextManager[Any]:
        """Is entered round each backward pass. If it swallows an exception, the stage's inputs get no gradient."""


def with_early_last_gradients(schedule: Schedule) -> Schedule:
    """Splits the backward that ends a rank's step, so that its weight pass runs beside the earlier stages' backward."""
    rows = []
    for *row, last in schedule.actions:
        splits = last.kind == "B" and last.stage > 0
        rows.append([*row, last._replace(kind="I"), last._replace(kind="W")] if splits else [*row, last])
    return Schedule(rows, schedule.name)


def closing_backwards(schedule: Schedule, rank: int) -> set[Action]:
    """The backward passes of `rank` whose weight gradients are deferred to the end of the step.

    By then it would be idle for a whole backward of each earlier stage, which has room for two microbatches' products.
    Those microbatches stay live, so it takes only as many as the schedule's peak allows.
    """
    row, peak = schedule.actions[rank], schedule.peak_microbatches
    most = 2 * row[-1].stage - (row[-1].kind == "W")
    live = live_microbatches(row)
    chosen: set[Action] = set()
    highest = 0  # from this place on, with the chosen ones
    for action, count in zip(reversed(row), reversed(live), strict=True):
        highest = max(highest, count)
        if action.kind == "B" and action.stage > 0:
            if len(chosen) >= most or highest >= peak:
                break
            chosen.add(action)
            highest += 1
    return chosen


class Executor:
    """This rank's actions of a schedule. The schedule's ranks are the members of `group`.

    `alone` says that no other rank shares in this one's stages, so that it may split a backward as it sees fit.
    """

    def __init__(
        self, schedule: Schedule, group: Group, *, sends_block: bool, forward_only: bool = False, alone: bool = False
    ) -> None:
        self.schedule = schedule
        self.group = group
        self.sends_block = sends_block
        self.alone = alone
        self.forward_only = forward_only
        self.actions = with_transfers(schedule, forward_only)[group.index]
        self.closing = closing_backwards(schedule, group.index)

    def run(self, work: Work, weights: Weights | None = None) -> None:
        run = _Run(self, work, weights or Weights())
        for action in self.actions:
            run.do(action)
        for (_, stage, microbatch), products in run.deferred:
            with work.backward_context(stage, microbatch):
                products.finish()


class _Run:
    """One pass over the actions. It lets go of a microbatch's tensors as soon as their last pass has run."""

    def __init__(self, executor: Executor, work: Work, weights: Weights) -> None:
        self.executor = executor
        self.work = work
        self.weights = weights
        self.deferred: list[tuple[Action, Products]] = []
        # Forward messages and gradients, by the direction, the stage that takes them and the microbatch.
        self.mail: dict[tuple[str, int, int], Any] = {}
        self.expected: dict[int, deque[Action]] = defaultdict(deque)  # each peer's messages that are not yet taken
        self.graphs: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = {}  # inputs and outputs
        self.weight_passes: dict[tuple[int, int], Callable[[], object]] = {}

    def do(self, action: Action) -> None:
        kind, stage, microbatch = action
        if kind == "F":
            self._forward(stage, microbatch)
        elif kind.startswith("send"):
            self._send(action)
        elif kind.startswith("recv"):
            self.expected[self._peer(action)].append(action)
            # Where sends are buffered, waiting for a message before a pass needs it would only waste time.
            if self.executor.sends_block:
                self._receive(self._peer(action))
        elif kind == "W":
            with self.work.backward_context(stage, microbatch):
                self.weight_passes.pop((stage, microbatch), lambda: None)()
        else:
            self._backward(action)

    def _forward(self, stage: int, microbatch: int) -> None:
        received = None
        if stage > 0:
            note, tensors, tracked = self._take("F", stage, microbatch, stage - 1)
            received = Message(note, [each.requires_grad_(flag) for each, flag in zip(tensors, tracked, strict=True)])
        note, outputs = self.work.forward(stage, microbatch, received)
        if not self.executor.forward_only:
            self.graphs[stage, microbatch] = ([] if received is None else received.tensors, outputs)
        if stage + 1 < self.executor.schedule.stages:
            tracked = [output.requires_grad for output in outputs]
            self.mail["F", stage + 1, microbatch] = (note, [output.detach() for output in outputs], tracked)

    def _backward(self, action: Action) -> None:
        kind, stage, microbatch = action
        inputs, outputs = self.graphs.pop((stage, microbatch))
        if stage + 1 < self.executor.schedule.stages:
            given = self._take("B", stage, microbatch, stage + 1)
        else:
            given = [torch.ones_like(loss) for loss in outputs]
        found: list[Any] = [None] * len(inputs)
        with self.work.backward_context(stage, microbatch):
            if kind == "I":
                found, self.weight_passes[stage, microbatch] = self._input_pass(outputs, given, inputs)
            else:
                defer = action in self.executor.closing
                products = products_in(outputs, given, self.weights.every if microbatch or defer else self.weights.tied)
                if defer:
                    self.deferred.append((action, products))
                found = whole_backward(outputs, given, inputs, products, defer)
        if stage > 0:
            self.mail["B", stage - 1, microbatch] = found

    def _input_pass(
        self, outputs: list[Tensor], given: list[Any], inputs: list[Tensor]
    ) -> tuple[list[Any], Callable[[], object]]:
        """Where products are most of the weight pass, deferring only them is quicker, and keeps less."""
        if not any(tensor.requires_grad for tensor in inputs):
            whole = functools.partial(whole_backward, outputs, given, inputs)
            return [None] * len(inputs), lambda: whole(products_in(outputs, given, self.weights.every))
        if self.executor.alone and (products := products_in(outputs, given, self.weights.every)).outweigh(inputs):
            return whole_backward(outputs, given, inputs, products, defer=True), products.finish
        return input_pass(outputs, given, inputs)

    def _send(self, action: Action) -> None:
        content = self.mail.pop((action.kind[-1], peer_stage(action), action.microbatch))
        collectives.send(content, self._peer(action), group=self.executor.group)

    def _receive(self, peer: int) -> None:
        kind, stage, microbatch = self.expected[peer].popleft()
        self.mail[kind[-1], stage, microbatch] = collectives.recv(peer, group=self.executor.group)

    def _take(self, direction: str, stage: int, microbatch: int, sender: int) -> Any:
        while (direction, stage, microbatch) not in self.mail:
            self._receive(self.executor.schedule.rank_of(sender))
        return self.mail.pop((direction, stage, microbatch))

    def _peer(self, transfer: Action) -> int:
        return self.executor.schedule.rank_of(peer_stage(transfer))
