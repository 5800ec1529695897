"""Runs a part of an unmodified model as a pipeline stage.

Every stage calls the model's real `forward`. The blocks of earlier stages are not run: they return what those stages
sent, or stand-ins where nothing depends on their output. After its own last block the stage leaves the forward. A dry
run guesses which outputs must be sent. Stand-ins are tainted, so a wrong guess shows, and the step then runs again.
"""

import itertools
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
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
from shardwise.training.microbatching.module_state import STRUCTURE, Changes, Content, ModuleState, Undone
from shardwise.training.microbatching.taint import Level, Taint, mark
from shardwise.training.models.blocks import Block, find_blocks
from shardwise.training.models.signature import given_cache, is_cache
from shardwise.training.pipeline.caches import Outline, StageCache, finished
from shardwise.training.pipeline.dry_run import Skeleton
from shardwise.training.pipeline.side_effects import Containers, modules_in_reach
from shardwise.training.pipeline.split import CARRIED, Route, StageSplit, buffer_holders, route_of, unreachable
from shardwise.training.pipeline.stubs import Source, Stubs, pack, unpack
from shardwise.training.rng import host_state, set_host_state
from shardwise.training.state import State, TensorInfo
from shardwise.trees import Path, is_keyed, map_leaves

_CACHE = "<the key-value cache>"  # holds its place in an output


class Call(NamedTuple):
    """The model's forward on one microbatch, and what the step offers a stage."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    meshes: Sequence[DeviceMesh]  # that its values may lie on
    skip_block: Callable[[], None]  # moves the random state past a block that has no hook to do so, or is not run
    check: Callable[[Tensor], None]  # ends the forward if a tensor cannot be sent
    state: ModuleState | None
    gives_loss: bool  # or else the output goes to the caller
    caught_up: Callable[[], None]  # tells that the forward has come to where the stage before has left it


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

    def finish(self, output: Any) -> Any:
        """What the caller of the model gets, from the last stage's output."""
        return output


def stages_for(state: State, split: StageSplit, schedule: Schedule, skeleton: Skeleton) -> Stages:
    """Call it while the model still has all its parameters."""
    if isinstance(state.model, Pipe):
        return _TracedStages(state.model, split)
    return Stages() if schedule.stages == 1 else _StubbedStages(state, split, schedule, skeleton)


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
    def __init__(self, state: State, split: StageSplit, schedule: Schedule, skeleton: Skeleton) -> None:
        self._state, self._infos, self._split, self._schedule = state, state.infos, split, schedule
        self._skeleton = skeleton
        skeleton.build()
        self._routes: dict[Hashable, Route] = {}
        self._kind: Hashable = None
        blocks, modules = find_blocks(state.model), dict(state.model.named_modules())
        self._stubs, self._reach = Stubs(blocks), modules_in_reach(modules, blocks)
        self._given: Any = None  # the caller's cache
        self._caches: dict[int, StageCache] = {}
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
        self._given, self._caches = given_cache(batch.tree, trains=False), {}
        if self._kind in self._routes and not again:
            return
        try:
            sample = batch.sample(whole=again or self._given is not None)
            flow = self._skeleton.trace(self._infos, *batch.passing.arguments(sample), skip_block)
        except Exception:  # what looked like the batch dim may have been another
            flow = self._skeleton.trace(self._infos, *batch.passing.arguments(batch.sample(whole=True)), skip_block)
        self._routes[self._kind] = route_of(flow, self._split, self._infos, self._schedule)
        holders = buffer_holders(flow, self._split, self._infos, self._schedule)
        for info in self._infos:
            info.holders = holders.get(info.names[0], info.holders)

    def supply(self, missing: Collection[tuple[int, Any]]) -> None:
        route = self._routes[self._kind]
        for stage, source in sorted(missing):
            if source.kind not in CARRIED:
                raise ValueError(unreachable(source, stage, route.calls, self._infos))
            for earlier in range(stage):
                if source.number < route.bounds[earlier + 1]:
                    route.carried[earlier].add(source)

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
        given_cache(call.kwargs, trains=call.gives_loss)
        cache = StageCache(self._given, stage, self._state.device)
        if not call.gives_loss:
            self._caches[stage] = cache
        args = [cache.cache if is_cache(each) else each for each in call.args]
        kwargs = {key: cache.cache if is_cache(each) else each for key, each in call.kwargs.items()}
        run = _StageForward(self._routes[self._kind], stage, received, call, self._reach, cache)
        if run.stop == run.start and not run.is_last:
            return run.message()
        try:
            with self._stubs.diverting(run.visit):
                output = call.function(*args, **kwargs)
        except _Leave:
            return run.message()
        run.expect(None)
        if call.gives_loss:
            return output

        def outlined(_: Path, leaf: Any) -> Any:
            if is_cache(leaf) and leaf is not cache.cache:
                raise ValueError("This model returns another cache than its blocks fill. On pp, pass use_cache=False.")
            return _CACHE if is_cache(leaf) else leaf

        return [map_leaves(outlined, output), cache.outline(call.check)]

    def finish(self, output: Any) -> Any:
        output, outline = output
        cache = outline and finished(outline, self._given, self._caches, self._state.device)
        self._given, self._caches = None, {}
        return map_leaves(lambda _, leaf: cache if type(leaf) is str and leaf == _CACHE else leaf, output)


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

    output: bytes  # an outline
    only_tensors: bool  # it gave nothing else and had no side effects, so no outline names a container
    side: bytes | None  # an outline of its side effects
    host_state: bytes | None  # if it drew from Python's or NumPy's generator
    generators: Changes | None = None  # in the stage's last block, the states of the modules' own
    written: bytes | None = None  # an outline of its modules' tensors that it has changed in place


class _StageForward:
    """One microbatch on its way through one stage."""

    def __init__(
        self,
        route: Route,
        stage: int,
        received: Message | None,
        call: Call,
        reach: Mapping[str, Any],
        cache: StageCache,
    ) -> None:
        self.calls, self.carried, self.call = route.calls, route.carried[stage], call
        self.reach, self.cache = reach, cache
        self.start, self.stop = route.bounds[stage : stage + 2]
        self.is_last = stage + 1 == len(route.carried)
        self.place = 0
        self.inside = False
        self.traces: list[_Trace] = []  # of every call so far
        self.tensors: dict[Source, list[Tensor]] = {}  # of what is carried
        self.cache_outline: Outline | None = None  # as the stage before has left it
        if received is not None:
            traces, counts, self.cache_outline = received.note
            tensors = iter(received.tensors)
            self.traces = list(traces)
            self.tensors = {source: list(itertools.islice(tensors, count)) for source, count in counts}

    def visit(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.inside:
            return block.module(*args, **kwargs)
        self.expect(block.name)
        place = self.place
        self.place += 1
        hooked = {} if self.call.state is None else self.call.state.hooked
        needs_modules = not (self.traces[place].only_tensors if place < self.start else self.is_last)
        containers = Containers(self.reach[block.name] | hooked if needs_modules else {}, args, kwargs)
        self.cache.notice(containers.caches)
        if place < self.start:
            return self._skipped(place, containers)
        before = None if self.is_last else host_state()
        if not self.is_last:
            containers.remember()
        self.inside = True
        output = block.module(*args, **kwargs)
        self.inside = False
        if not self.is_last:
            outline, edits, after = self._packed(output, "output", containers), containers.edits(), host_state()
            side = self._packed(edits, "side", containers) if edits else None
            parts = output if type(output) is tuple else (output,)
            only_tensors = not edits and all(each is None or isinstance(each, Tensor) for each in parts)
            self.traces.append(_Trace(outline, only_tensors, side, None if after == before else after))
            if self.place == self.stop:
                self.cache_outline = self.cache.outline(self.call.check)
                raise _Leave
        return output

    def expect(self, name: str | None) -> None:
        planned = self.calls[self.place] if self.place < len(self.calls) else None
        if name != planned:
            raise Astray(f"called {name or 'no more blocks'} where it called {planned or 'no more blocks'} before")

    def message(self) -> Message:
        state, blocks = self.call.state, tuple(f"{name}." for name in self.calls[self.start : self.stop])
        written = {} if state is None else state.written(exact_in=lambda name: f"{name}.".startswith(blocks))
        if state is not None and self.stop > self.start:
            self.traces[-1] = self.traces[-1]._replace(generators=state.moved_generators())
        for place in range(self.start, self.stop) if written else ():
            own = {slot: value for slot, value in written.items() if f"{slot[0]}.".startswith(f"{self.calls[place]}.")}
            self.traces[place] = self.traces[place]._replace(written=pack(own).outline if own else None)
        carried = [(source, self.tensors.get(source, [])) for source in sorted(self.carried)]
        note = (self.traces, [(source, len(tensors)) for source, tensors in carried], self.cache_outline)
        return Message(note, [tensor for _, tensors in carried for tensor in tensors])

    def _packed(self, value: Any, kind: str, containers: Containers) -> bytes:
        source = Source(kind, self.place - 1)
        outline, tensors = pack(value, self.call.check if source in self.carried else None, containers.paths)
        if source in self.carried:  # what follows may write to them
            self.tensors[source] = tensors if self.place == self.stop else [tensor.clone() for tensor in tensors]
        return outline

    def _unpacked(self, outline: bytes, kind: str, containers: Containers) -> Any:
        source = Source(kind, self.place - 1)
        # Copied, since the model may write to it and a received tensor is a leaf.
        tensors = [each.clone() for each in self.tensors[source]] if source in self.tensors else _missing(*source)
        return unpack(outline, tensors, self.call.meshes, containers.objects)

    def _skipped(self, place: int, containers: Containers) -> Any:
        """Does what the model could notice of a block that an earlier stage has run."""
        call, (output, _, side, generators, own_generators, written) = self.call, self.traces[place]
        call.skip_block()
        if generators is not None:
            set_host_state(generators)
        if own_generators and call.state is not None:
            call.state.move_generators(own_generators)
        if written is not None and call.state is not None:
            call.state.show(unpack(written, _missing("hidden", place), call.meshes))
        if side is not None:
            containers.apply(self._unpacked(side, "side", containers))
        if self.place == self.start:
            self.cache.catch_up(self.cache_outline)
            call.caught_up()
        return self._unpacked(output, "output", containers)


def sendable(changes: Changes) -> Changes:
    """Those that mean the same on another rank. Hooks and modules do not, and some values cannot be pickled."""
    kept = {}
    for slot, value in changes.items():
        if slot[1] not in STRUCTURE or (slot[2] is Content and value is Undone):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pack(value)
                kept[slot] = value
    return kept
