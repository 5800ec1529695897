"""Runs a part of an unmodified model as a pipeline stage.

Every stage calls the model's real `forward`. The blocks of earlier stages are not run: they return what those stages
sent, or zeros of the right shapes where nothing depends on their output. After its own last block the stage leaves the
forward. A dry run tells which outputs must be sent and which weights each stage needs.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.mesh import DeviceMesh
from shardwise.pipelining.executor import Message
from shardwise.pipelining.pipe import Pipe, as_tuple
from shardwise.pipelining.schedule import Schedule
from shardwise.training.batch import Batch
from shardwise.training.models.blocks import Block, find_blocks
from shardwise.training.models.signature import refuse_per_block_outputs
from shardwise.training.pipeline.dry_run import Skeleton
from shardwise.training.pipeline.split import Route, StageSplit, buffer_holders, route_of
from shardwise.training.pipeline.stubs import Stubs, pack, unpack
from shardwise.training.state import State
from shardwise.trees import is_keyed


class Call(NamedTuple):
    """The model's forward on one microbatch."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]


class Prepared(NamedTuple):
    """A model's stages, ready for one batch."""

    # Runs a stage on what the stage before it sent. The last gives the model's output, the others a Message.
    run_stage: Callable[[int, Message | None, Call], Any]
    may_draw: bool = True  # whether the model may use random values


class Stages:
    """Runs a model that is one stage."""

    @property
    def running(self) -> bool:
        """Whether a stage is calling a model of which it holds only a part."""
        return False

    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        """`skip_block` moves the random state past a block that has no hook to do so, or is not run."""
        return Prepared(lambda stage, received, call: call.function(*call.args, **call.kwargs))


def stages_for(state: State, split: StageSplit, schedule: Schedule) -> Stages:
    """Call it while the model still has all its parameters."""
    if isinstance(state.model, Pipe):
        return _TracedStages(state.model, split)
    return Stages() if schedule.stages == 1 else _StubbedStages(state, split, schedule)


class _TracedStages(Stages):
    def __init__(self, pipe: Pipe, split: StageSplit) -> None:
        self._pipe, self._stage_of = pipe, list(split.stage_of.values())

    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        def forward(stage: int, received: Message | None, call: Call) -> Any:
            values, kwargs = call.args, call.kwargs
            if received is not None:  # copied, since the stage may write to it and a received tensor is a leaf
                values, kwargs = unpack(received.note, [each.clone() for each in received.tensors], batch.mesh), {}
            for index, owner in enumerate(self._stage_of):
                if owner > stage:
                    return Message(*pack(values))
                if owner == stage:
                    values, kwargs = self._pipe._run_stage(index, values, kwargs), {}
                skip_block()
            return values if is_keyed(values) else as_tuple(values)

        return Prepared(forward)


class _StubbedStages(Stages):
    def __init__(self, state: State, split: StageSplit, schedule: Schedule) -> None:
        self._model, self._infos, self._split, self._schedule = state.model, state.infos, split, schedule
        self._skeleton = Skeleton(state.model, state.infos, state.device)
        self._routes: dict[Hashable, Route] = {}
        self._stubs = Stubs(find_blocks(state.model))

    @property
    def running(self) -> bool:
        return self._stubs.visit is not None

    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        """The dry run is made once for each kind of batch."""
        key = (batch.kind(), self._model.training)
        refuse_per_block_outputs(self._model, {**batch.tree, **batch.passing.overrides})
        if key not in self._routes:
            flow = self._skeleton.trace(*batch.passing.arguments(batch.sample()))
            self._routes[key] = route_of(flow, self._split, self._infos, self._schedule)
            holders = buffer_holders(flow, self._split, self._infos, self._schedule)
            for info in self._infos:
                info.holders = holders.get(info.names[0], info.holders)
        route = self._routes[key]

        def forward(stage: int, received: Message | None, call: Call) -> Any:
            run = _StageForward(route, stage, received, batch.mesh, skip_block)
            if run.stop == run.start and not run.is_last:
                return run.message()
            try:
                with self._stubs.diverting(run.visit):
                    output = call.function(*call.args, **call.kwargs)
            except _Leave:
                return run.message()
            run.expect(None)
            return output

        return Prepared(forward, route.draws)


class _Leave(BaseException):
    """Ends a stage's forward. It is no Exception, so that the model cannot catch it by accident."""


class _StageForward:
    """One microbatch on its way through one stage."""

    def __init__(
        self, route: Route, stage: int, received: Message | None, mesh: DeviceMesh, skip_block: Callable[[], None]
    ) -> None:
        self.calls, self.carried = route.calls, route.carried[stage]
        self.start, self.stop = route.bounds[stage : stage + 2]
        self.is_last = stage + 1 == len(route.carried)
        self.mesh, self.skip_block = mesh, skip_block
        self.place = 0
        self.inside = False
        self.outlines: list[bytes] = []  # of every call's output so far
        self.tensors: dict[int, list[Tensor]] = {}  # of those that are carried
        self.stand_ins: dict[bytes, Any] = {}
        if received is not None:
            outlines, counts = received.note
            tensors = iter(received.tensors)
            self.outlines = list(outlines)
            self.tensors = {place: list(itertools.islice(tensors, count)) for place, count in counts}

    def visit(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.inside:
            return block.module(*args, **kwargs)
        self.expect(block.name)
        place = self.place
        self.place += 1
        if place < self.start:
            self.skip_block()
            return self._earlier_output(place)
        self.inside = True
        output = block.module(*args, **kwargs)
        self.inside = False
        if not self.is_last:
            outline, tensors = pack(output)
            self.outlines.append(outline)
            if self.place == self.stop:
                self.tensors[place] = tensors
                raise _Leave
            if place in self.carried:  # what follows may write to the output
                self.tensors[place] = [tensor.clone() for tensor in tensors]
        return output

    def expect(self, name: str | None) -> None:
        planned = self.calls[self.place] if self.place < len(self.calls) else None
        if name != planned:
            raise ShardwiseError(
                f"The model called {name or 'no more blocks'} where it called {planned or 'no more blocks'} before. "
                "On a pipeline, the choice of blocks cannot depend on the data or on chance, as with layer drop. "
                "Turn that off, or use a mesh without pp."
            )

    def message(self) -> Message:
        carried = [(place, self.tensors[place]) for place in sorted(self.carried)]
        note = (self.outlines, [(place, len(tensors)) for place, tensors in carried])
        return Message(note, [tensor for _, tensors in carried for tensor in tensors])

    def _earlier_output(self, place: int) -> Any:
        outline = self.outlines[place]
        if place in self.tensors:  # copied, since the model may write to it and a received tensor is a leaf
            return unpack(outline, [tensor.clone() for tensor in self.tensors[place]], self.mesh)
        if outline not in self.stand_ins:
            self.stand_ins[outline] = unpack(outline, None, self.mesh)
        return self.stand_ins[outline]
