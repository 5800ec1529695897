"""Runs one rank's part of any schedule. Gradient accumulation is the case of one stage."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwise import collectives
from shardwise.pipelining.actions import Action
from shardwise.pipelining.backward import input_pass, whole_backward
from shardwise.pipelining.schedule import Schedule
from shardwise.pipelining.transfers import peer_stage, with_transfers
from shardwise.transport.group import Group


class Message(NamedTuple):
    """What a stage hands to the next: plain tensors, whose gradients come back, and whatever describes them."""

    note: Any
    tensors: list[Tensor]


class Work(Protocol):
    """The computation that a schedule orders."""

    def forward(self, stage: int, microbatch: int, received: Message | None) -> Message:
        """The last stage's tensors are the losses to differentiate: one, or none if the microbatch adds nothing."""

    def backward_context(self, stage: int, microbatch: int) -> AbstractContextManager[Any]:
        """Is entered round each backward pass."""


def with_early_last_gradients(schedule: Schedule) -> Schedule:
    """Splits the backward that ends a rank's step, so that its weight pass runs beside the earlier stages' backward."""
    rows = []
    for *row, last in schedule.actions:
        splits = last.kind == "B" and last.stage > 0
        rows.append([*row, last._replace(kind="I"), last._replace(kind="W")] if splits else [*row, last])
    return Schedule(rows, schedule.name)


class Executor:
    """This rank's actions of a schedule. The schedule's ranks are the members of `group`."""

    def __init__(self, schedule: Schedule, group: Group, *, sends_block: bool, forward_only: bool = False) -> None:
        self.schedule = schedule
        self.group = group
        self.sends_block = sends_block
        self.actions = with_transfers(schedule, forward_only)[group.index]

    def run(self, work: Work) -> None:
        run = _Run(self, work)
        for action in self.actions:
            run.do(action)


class _Run:
    """One pass over the actions. It lets go of a microbatch's tensors as soon as their last pass has run."""

    def __init__(self, executor: Executor, work: Work) -> None:
        self.executor = executor
        self.work = work
        # Forward messages and gradients, by the direction, the stage that takes them and the microbatch.
        self.mail: dict[tuple[str, int, int], Any] = {}
        self.expected: dict[int, deque[Action]] = defaultdict(deque)  # each peer's messages that are not yet taken
        self.graphs: dict[tuple[int, int], tuple[list[Tensor], list[Tensor]]] = {}  # inputs and outputs
        self.weight_passes: dict[tuple[int, int], Callable[[], None]] = {}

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
                self.weight_passes.pop((stage, microbatch))()
        else:
            self._backward(stage, microbatch, split=kind == "I")

    def _forward(self, stage: int, microbatch: int) -> None:
        received = None
        if stage > 0:
            note, tensors, tracked = self._take("F", stage, microbatch, stage - 1)
            received = Message(note, [each.requires_grad_(flag) for each, flag in zip(tensors, tracked, strict=True)])
        note, outputs = self.work.forward(stage, microbatch, received)
        self.graphs[stage, microbatch] = ([] if received is None else received.tensors, outputs)
        if stage + 1 < self.executor.schedule.stages:
            tracked = [output.requires_grad for output in outputs]
            self.mail["F", stage + 1, microbatch] = (note, [output.detach() for output in outputs], tracked)

    def _backward(self, stage: int, microbatch: int, split: bool) -> None:
        inputs, outputs = self.graphs.pop((stage, microbatch))
        if stage + 1 < self.executor.schedule.stages:
            given = self._take("B", stage, microbatch, stage + 1)
        else:
            given = [torch.ones_like(loss) for loss in outputs]
        with self.work.backward_context(stage, microbatch):
            if split:
                found, self.weight_passes[stage, microbatch] = input_pass(outputs, given, inputs)
            else:
                found = whole_backward(outputs, given, inputs)
        if stage > 0:
            self.mail["B", stage - 1, microbatch] = found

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
