"""Runs a part of an unmodified model as a pipeline stage.

Every stage calls the model's real `forward`. The blocks of earlier stages are not run: they return what those stages
sent, or stand-ins where nothing depends on their output. After its own last block the stage leaves the forward. A dry
run guesses which outputs must be sent. Stand-ins are tainted, so a wrong guess shows, and the step then runs again.
"""

import itertools
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.mesh import DeviceMesh
from shardwise.pipelining.executor import Message
from shardwise.pipelining.pipe import Pipe, as_tuple
from shardwise.pipelining.schedule import Schedule
from shardwise.tensor.dtensor import wrap
from shardwise.tensor.layout import Layout
from shardwise.training.batch import Batch
from shardwise.training.microbatching.axis import Stop
from shardwise.training.microbatching.module_state import STRUCTURE, Changes, ModuleState
from shardwise.training.microbatching.taint import Level, Taint, mark
from shardwise.training.models.blocks import Block, find_blocks
from shardwise.training.models.signature import refuse_per_block_outputs
from shardwise.training.pipeline.dry_run import Skeleton, Source
from shardwise.training.pipeline.split import Route, StageSplit, buffer_holders, route_of, unreachable
from shardwise.training.pipeline.stubs import Stubs, pack, unpack
from shardwise.training.rng import host_state, set_host_state
from shardwise.training.state import State, TensorInfo
from shardwise.trees import is_keyed


class Call(NamedTuple):
    """The model's forward on one microbatch, and what the step offers a stage."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    meshes: Sequence[DeviceMesh]  # that its values may lie on
    skip_block: Callable[[], None]  # moves the random state past a block that has no hook to do so, or is not run
    check: Callable[[Tensor], None]  # ends the forward if a tensor cannot be sent
    state: ModuleState | None


class Astray(Stop):
    """The model took another way through its blocks than in the dry run. The argument says how."""


class Stages:
    """Runs a model that is one stage."""

    @property
    def running(self) -> bool:
        """Whether a stage is calling a model of which it holds only a part."""
        return False

    def prepare(self, batch: Batch, skip_block: Callable[[], None], again: bool = False) -> None:
        """Gets ready for a batch, with the random state of its forward. With `again`, the last try went astray."""

    def supply(self, missing: Collection[tuple[int, Any]]) -> None:
        """Sees to it that the next try has the sources that these stages lacked."""

    def standing_in(self) -> AbstractContextManager[Any]:
        """Is entered round a step."""
        return nullcontext()

    def run(self, stage: int, received: Message | None, call: Call) -> Any:
        """Runs a stage on what the one before it sent. The last gives the model's output, the others a Message."""
        return call.function(*call.args, **call.kwargs)


def stages_for(state: State, split: StageSplit, schedule: Schedule) -> Stages:
    """Call it while the model still has all its parameters."""
    if isinstance(state.model, Pipe):
        return _TracedStages(state.model, split)
    return Stages() if schedule.stages == 1 else _StubbedStages(state, split, schedule)


class _TracedStages(Stages):
    def __init__(self, pipe: Pipe, split: StageSplit) -> None:
        self._pipe, self._stage_of = pipe, list(split.stage_of.values())

    def run(self, stage: int, received: Message | None, call: Call) -> Any:
        values, kwargs = call.args, call.kwargs
        if received is not None:  # copied, since the stage may write to it and a received tensor is a leaf
            values, kwargs = unpack(received.note, [each.clone() for each in received.tensors], call.meshes), {}
        for index, owner in enumerate(self._stage_of):
            if owner > stage:
                return Message(*pack(values, call.check))
            if owner == stage:
                values, kwargs = self._pipe._run_stage(index, values, kwargs), {}
            call.skip_block()
        return values if is_keyed(values) else as_tuple(values)


class _StubbedStages(Stages):
    def __init__(self, state: State, split: StageSplit, schedule: Schedule) -> None:
        self._state, self._infos, self._split, self._schedule = state, state.infos, split, schedule
        self._skeleton = Skeleton(state.model, state.infos, state.device)
        self._routes: dict[Hashable, Route] = {}
        self._kind: Hashable = None
        self._stubs = Stubs(find_blocks(state.model))
        self._stand_ins: list[tuple[tuple[Any, str], Tensor]] = [
            (slot, stand_in)
            for index, info in enumerate(state.infos)
            if not info.held
            for stand_in in [_stand_in(info, index, state)]
            for slot in info.slots
        ]

    @property
    def running(self) -> bool:
        return self._stubs.visit is not None

    def prepare(self, batch: Batch, skip_block: Callable[[], None], again: bool = False) -> None:
        """The dry run is made once for each kind of batch, on a few samples."""
        model = self._state.model
        self._kind = (batch.kind(), model.training)
        refuse_per_block_outputs(model, {**batch.tree, **batch.passing.overrides})
        if self._kind in self._routes and not again:
            return
        try:
            flow = self._skeleton.trace(*batch.passing.arguments(batch.sample(whole=again)), skip_block)
        except Exception:  # what looked like the batch dim may have been another
            flow = self._skeleton.trace(*batch.passing.arguments(batch.sample(whole=True)), skip_block)
        self._routes[self._kind] = route_of(flow, self._split, self._infos, self._schedule)
        holders = buffer_holders(flow, self._split, self._infos, self._schedule)
        for info in self._infos:
            info.holders = holders.get(info.names[0], info.holders)

    def supply(self, missing: Collection[tuple[int, Any]]) -> None:
        route = self._routes[self._kind]
        for stage, source in sorted(missing):
            if source.kind != "output":
                raise ValueError(unreachable(source, stage, route.calls, self._infos))
            for earlier in range(stage):
                if source.number < route.bounds[earlier + 1]:
                    route.carried[earlier].add(source.number)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Other stages' weights are among the parameters, so that code which goes over all of them misses none."""
        hidden = [vars(module).pop(name, None) for (module, name), _ in self._stand_ins]
        for (module, name), stand_in in self._stand_ins:
            module._parameters[name] = stand_in
        try:
            yield
        finally:
            for ((module, name), _), value in zip(self._stand_ins, hidden, strict=True):
                module._parameters.pop(name, None)
                if value is not None:
                    vars(module)[name] = value

    def run(self, stage: int, received: Message | None, call: Call) -> Any:
        run = _StageForward(self._routes[self._kind], stage, received, call)
        if run.stop == run.start and not run.is_last:
            return run.message()
        try:
            with self._stubs.diverting(run.visit):
                output = call.function(*call.args, **call.kwargs)
        except _Leave:
            return run.message()
        run.expect(None)
        return output


def _stand_in(info: TensorInfo, index: int, state: State) -> Tensor:
    zeros = torch.zeros((), dtype=info.dtype, device=state.device).expand(info.shape)
    zeros.requires_grad_(getattr(*info.slots[0]).requires_grad)
    return mark(wrap(zeros, Layout(state.compute_mesh, info.shape)), _missing("weight", index))


def _missing(kind: str, number: int) -> Taint:
    return Taint(Level.MISSING, frozenset([Source(kind, number)]))


class _Leave(BaseException):
    """Ends a stage's forward. It is no Exception, so that the model cannot catch it by accident."""


class _Trace(NamedTuple):
    """What later stages are told of a block's call."""

    outline: bytes  # of its output
    host_state: bytes | None  # if it drew from Python's or NumPy's generator
    changes: bytes | None = None  # an outline of what the block has set on its modules


class _StageForward:
    """One microbatch on its way through one stage."""

    def __init__(self, route: Route, stage: int, received: Message | None, call: Call) -> None:
        self.calls, self.carried, self.call = route.calls, route.carried[stage], call
        self.start, self.stop = route.bounds[stage : stage + 2]
        self.is_last = stage + 1 == len(route.carried)
        self.place = 0
        self.inside = False
        self.traces: list[_Trace] = []  # of every call so far
        self.tensors: dict[int, list[Tensor]] = {}  # of those that are carried
        if received is not None:
            traces, counts = received.note
            tensors = iter(received.tensors)
            self.traces = list(traces)
            self.tensors = {place: list(itertools.islice(tensors, count)) for place, count in counts}

    def visit(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.inside:
            return block.module(*args, **kwargs)
        self.expect(block.name)
        place = self.place
        self.place += 1
        if place < self.start:
            return self._skipped(place)
        before = None if self.is_last else host_state()
        self.inside = True
        output = block.module(*args, **kwargs)
        self.inside = False
        if not self.is_last:
            outline, tensors = pack(output, self.call.check if place in self.carried else None)
            after = host_state()
            self.traces.append(_Trace(outline, None if after == before else after))
            if self.place == self.stop:
                self.tensors[place] = tensors
                raise _Leave
            if place in self.carried:  # what follows may write to the output
                self.tensors[place] = [tensor.clone() for tensor in tensors]
        return output

    def expect(self, name: str | None) -> None:
        planned = self.calls[self.place] if self.place < len(self.calls) else None
        if name != planned:
            raise Astray(f"called {name or 'no more blocks'} where it called {planned or 'no more blocks'} before")

    def message(self) -> Message:
        state, blocks = self.call.state, tuple(f"{name}." for name in self.calls[self.start : self.stop])
        changes = {} if state is None else state.changes(exact_in=lambda name: f"{name}.".startswith(blocks))
        for place in range(self.start, self.stop) if changes else ():
            own = {slot: value for slot, value in changes.items() if f"{slot[0]}.".startswith(f"{self.calls[place]}.")}
            self.traces[place] = self.traces[place]._replace(changes=pack(sendable(own)).outline if own else None)
        carried = [(place, self.tensors[place]) for place in sorted(self.carried)]
        note = (self.traces, [(place, len(tensors)) for place, tensors in carried])
        return Message(note, [tensor for _, tensors in carried for tensor in tensors])

    def _skipped(self, place: int) -> Any:
        """Does what the model could notice of a block that an earlier stage has run."""
        call, (outline, generators, changes) = self.call, self.traces[place]
        call.skip_block()
        if generators is not None:
            set_host_state(generators)
        if changes is not None and call.state is not None:
            call.state.show(unpack(changes, _missing("inside", place), call.meshes))
        if place in self.tensors:  # copied, since the model may write to it and a received tensor is a leaf
            return unpack(outline, [tensor.clone() for tensor in self.tensors[place]], call.meshes)
        return unpack(outline, _missing("output", place), call.meshes)


def sendable(changes: Changes) -> Changes:
    """Those that mean the same on another rank. Hooks and modules do not, and some values cannot be pickled."""
    kept = {}
    for slot, value in changes.items():
        if slot[1] not in STRUCTURE:
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pack(value)
                kept[slot] = value
    return kept
