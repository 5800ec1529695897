"""Runs a part of an unmodified model as a pipeline stage.

Every stage calls the model's real `forward`. The blocks of earlier stages are not run: they return what those stages
sent, or zeros of the right shapes where nothing depends on their output. After its own last block the stage leaves the
forward. A dry run tells which outputs must be sent and which weights each stage needs.
"""

import bisect
import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.mesh import DeviceMesh
from shardwise.pipelining.executor import Message
from shardwise.pipelining.schedule import Schedule
from shardwise.training.batch import Batch
from shardwise.training.models.blocks import Block
from shardwise.training.models.signature import Signature, likely_inputs, refuse_per_block_outputs
from shardwise.training.pipeline import balance
from shardwise.training.pipeline.dry_run import Flow, Skeleton, Source
from shardwise.training.pipeline.split import Call, Prepared
from shardwise.training.pipeline.stubs import Stubs, pack, unpack
from shardwise.training.state import Entry
from shardwise.trees import map_leaves

_GIVE_A_SAMPLE = "Pass a batch like this one to sw.parallelize as sample=, so that the stages are made for it."


class Route(NamedTuple):
    """How one kind of batch goes through the stages."""

    calls: list[str]  # the blocks' names, in the order of their calls
    bounds: list[int]  # stage s makes the calls from bounds[s] up to bounds[s + 1]
    carried: list[set[int]]  # for each stage, the calls whose outputs the stages after it need
    draws: bool


class Stages:
    """A model's division into stages. Making it sets the entries' holders."""

    def __init__(
        self,
        model: nn.Module,
        entries: Sequence[Entry],
        blocks: Sequence[Block],
        schedule: Schedule,
        device: torch.device,
        cuts: Sequence[str] | None,
        sample: Mapping[str, Any] | None,
    ) -> None:
        if not blocks:
            raise ValueError(
                f"A pipeline cuts a model between repeated blocks, but this {type(model).__name__} has no ModuleList "
                "or Sequential with weights, and no two layers of one class. Cut it with "
                "shardwise.pipelining.pipeline, and pass the Pipe."
            )
        refuse_per_block_outputs(model, {})
        self._model, self._entries, self._schedule, self._device = model, entries, schedule, device
        self._skeleton = Skeleton(model, entries, device)
        self._routes: dict[Hashable, Route] = {}
        self._stubs = Stubs(blocks)
        flow = self._first_flow(sample)
        blocks = balance.in_running_order(blocks, flow)
        if cuts is None:
            starts = balance.balanced_starts(model, blocks, flow, schedule.stages)
        else:
            starts = balance.named_starts(blocks, cuts, schedule.stages)
        self.stage_of = {block.name: bisect.bisect_right(starts, place) - 1 for place, block in enumerate(blocks)}
        self._choose_holders(blocks, flow)
        if flow is not None:
            self._plan(flow)

    @property
    def running(self) -> bool:
        return self._stubs.visit is not None

    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        """How to run a stage on this batch. The dry run is made once for each kind of batch."""
        key = (batch.kind(), self._model.training)
        refuse_per_block_outputs(self._model, {**batch.tree, **batch.passing.overrides})
        if key not in self._routes:
            self._routes[key] = self._plan(self._skeleton.trace(*batch.passing.arguments(batch.sample())))
        route = self._routes[key]

        def forward(stage: int, received: Message | None, call: Call) -> Any:
            passage = _Passage(route, stage, received, batch.mesh, skip_block)
            if passage.stop == passage.start and not passage.is_last:
                return passage.message()
            try:
                with self._stubs.diverting(passage.visit):
                    output = call.function(*call.args, **call.kwargs)
            except _Leave:
                return passage.message()
            passage.expect(None)
            return output

        return Prepared(forward, route.draws)

    def _first_flow(self, sample: Mapping[str, Any] | None) -> Flow | None:
        """Weights must find their ranks before there is a batch, so without a sample this tries likely inputs."""

        def trace(inputs: Mapping[str, Any]) -> Flow:
            moved = map_leaves(lambda _, leaf: leaf.to(self._device) if isinstance(leaf, Tensor) else leaf, inputs)
            return self._skeleton.trace((), moved)

        signature = Signature(self._model)
        if sample is not None:
            return trace({key: value for key, value in sample.items() if signature.takes(key)} | signature.cache_off())
        for inputs in likely_inputs(self._model, signature):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return trace(inputs)
            except Exception:  # a wrong guess may fail in any way
                continue
        return None

    def _choose_holders(self, blocks: Sequence[Block], flow: Flow | None) -> None:
        """A weight outside the blocks that no stage was seen to need stays on all, in case a real batch needs it."""
        homes: dict[nn.Module, set[int]] = {}
        for block in blocks:
            for module in block.module.modules():
                homes.setdefault(module, set()).add(self.stage_of[block.name])
        needs = [] if flow is None else self._needs(flow)
        everywhere = set(range(self._schedule.stages))
        for index, entry in enumerate(self._entries):
            users = {stage for stage, sources in enumerate(needs) if Source("weight", index) in sources}
            unknown = everywhere if flow is None else set()
            users = users.union(*(homes.get(module, unknown) for module, _ in entry.slots))
            entry.holders = tuple(sorted({self._schedule.rank_of(stage) for stage in users or everywhere}))

    def _stages_of_items(self, flow: Flow) -> list[int]:
        return [*(self.stage_of[name] for name in flow.calls), self._schedule.stages - 1]

    def _needs(self, flow: Flow) -> list[set[Source]]:
        needs: list[set[Source]] = [set() for _ in range(self._schedule.stages)]
        for stage, sources in zip(self._stages_of_items(flow), flow.reads, strict=True):
            needs[stage] |= sources
        return needs

    def _plan(self, flow: Flow) -> Route:
        stages, needs = self._stages_of_items(flow), self._needs(flow)
        self._check_calls(flow, stages)
        for stage, sources in enumerate(needs):
            for source in sorted(sources):
                self._check_source(source, stage, flow)
        for index, item in flow.first_use.items():
            # Every rank keeps the buffers, but only the stage that runs their module updates them rightly.
            if not self._entries[index].is_parameter:
                self._entries[index].holders = (self._schedule.rank_of(stages[item]),)
        bounds = [bisect.bisect_left(stages, stage) for stage in range(len(needs))] + [len(flow.calls)]
        carried = [
            {index for later in needs[stage + 1 :] for kind, index in later if kind == "output" and index < stop}
            for stage, stop in enumerate(bounds[1:])
        ]
        return Route(flow.calls, bounds, carried, flow.draws)

    def _check_calls(self, flow: Flow, stages: list[int]) -> None:
        if flow.hidden:
            raise ValueError(
                f"The model calls {flow.hidden[0]} inside a custom autograd.Function, such as reentrant checkpointing, "
                "where a pipeline cannot follow its gradient. Use use_reentrant=False, or recompute=True."
            )
        for place, (earlier, later) in enumerate(itertools.pairwise(stages)):
            if later < earlier:
                name = flow.calls[place + 1]
                again = name in flow.calls[: place + 1]
                fix = (
                    "Choose cuts= that keep its calls in one stage, or a mesh without pp." if again else _GIVE_A_SAMPLE
                )
                raise ValueError(
                    f"The model calls {name} (stage {later}) after {flow.calls[place]} (stage {earlier}), but a "
                    f"pipeline cannot go back. {fix}"
                )

    def _check_source(self, source: Source, stage: int, flow: Flow) -> None:
        if source.kind == "inside" and self.stage_of[flow.calls[source.number]] != stage:
            raise ValueError(
                f"Stage {stage} needs a value that leaves {flow.calls[source.number]} through an attribute, a hook or "
                "an argument, as router losses and caches do. A pipeline carries only what blocks return. Return the "
                "value from the block, turn it off, or use a mesh without pp."
            )
        if source.kind == "weight":
            entry = self._entries[source.number]
            if entry.is_parameter and self._schedule.rank_of(stage) not in entry.holders:
                raise ValueError(f"Stage {stage} needs {entry.names[0]} for this batch, but lacks it. {_GIVE_A_SAMPLE}")


class _Leave(BaseException):
    """Ends a stage's forward. It is no Exception, so that the model cannot catch it by accident."""


class _Passage:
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
