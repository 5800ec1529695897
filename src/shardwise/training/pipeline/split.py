"""How a model divides into stages, and the two simple ways: not at all, or where a Pipe was cut."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from shardwise.pipelining.executor import Message
from shardwise.pipelining.pipe import Pipe, as_tuple
from shardwise.pipelining.schedule import Schedule
from shardwise.training.batch import Batch
from shardwise.training.pipeline.stubs import pack, unpack
from shardwise.training.state import Entry
from shardwise.trees import is_keyed


class Call(NamedTuple):
    """The model's forward on one microbatch."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]


class Prepared(NamedTuple):
    """A division, ready for one batch."""

    # Runs a stage on what the stage before it sent. The last gives the model's output, the others a Message.
    run_stage: Callable[[int, Message | None, Call], Any]
    may_draw: bool = True  # whether the model may use random values


class Division(Protocol):
    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        """`skip_block` moves the random state past a block that has no hook to do so, or is not run."""


class Undivided:
    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        return Prepared(lambda stage, received, call: call.function(*call.args, **call.kwargs))


class PipeStages:
    """A Pipe's stages, shared out in order among the schedule's. Making it sets the entries' holders."""

    def __init__(self, pipe: Pipe, entries: Sequence[Entry], schedule: Schedule) -> None:
        if pipe.num_stages < schedule.stages:
            raise ValueError(
                f"The mesh and the schedule have {schedule.stages} stages, but the Pipe has only {pipe.num_stages}. "
                "Give pipeline() more split points, or use a smaller pp or a schedule with one stage per rank."
            )
        self._pipe = pipe
        self._bounds = [stage * pipe.num_stages // schedule.stages for stage in range(schedule.stages + 1)]
        ranks: dict[str, set[int]] = {}
        for stage in range(schedule.stages):
            for names in pipe._stage_state[self._bounds[stage] : self._bounds[stage + 1]]:
                for name in names:
                    ranks.setdefault(name, set()).add(schedule.rank_of(stage))
        for entry in entries:
            entry.holders = tuple(sorted({rank for name in entry.names for rank in ranks.get(name, ())}))

    def prepare(self, batch: Batch, skip_block: Callable[[], None]) -> Prepared:
        def forward(stage: int, received: Message | None, call: Call) -> Any:
            values, kwargs = call.args, call.kwargs
            if received is not None:  # copied, since the stage may write to it and a received tensor is a leaf
                values, kwargs = unpack(received.note, [each.clone() for each in received.tensors], batch.mesh), {}
            for index in range(self._bounds[stage + 1]):
                if index >= self._bounds[stage]:
                    values, kwargs = self._pipe._run_stage(index, values, kwargs), {}
                skip_block()
            if self._bounds[stage + 1] < self._pipe.num_stages:
                return Message(*pack(values))
            return values if is_keyed(values) else as_tuple(values)

        return Prepared(forward)
