"""Runs a call of the model until it is right, and then lets it take effect on all ranks.

The first try nearly always is. Otherwise its report tells the next one what it must know: totals over the
microbatches, more outputs for the pipeline to carry, another way through the blocks, or that the batch runs at once.
"""

import dataclasses
import pickle
import warnings
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from shardwise import collectives
from shardwise.axes import BATCH_AXES
from shardwise.errors import ShardwiseError
from shardwise.pipelining.executor import Executor, Weights, with_early_last_gradients
from shardwise.pipelining.pipe import Pipe
from shardwise.tensor.fallback import user_level
from shardwise.tensor.grad_reduction import deferred
from shardwise.tensor.watching import active_watch
from shardwise.training import gradients
from shardwise.training.inventory import states_in
from shardwise.training.microbatching.axis import is_timed
from shardwise.training.microbatching.module_state import PRIVATE, Changes, ModuleState, Slot, Undone
from shardwise.training.microbatching.watch import Watch
from shardwise.training.overlap import GradientOverlap
from shardwise.training.passes import Parts, Passes, Report, Task
from shardwise.training.pipeline.stages import sendable
from shardwise.training.pipeline.stubs import pack, unpack
from shardwise.training.rng import host_state, set_host_state
from shardwise.trees import leaves

_MOST_PASSES = 4  # over the microbatches; a step that needs more is quicker on the whole batch
_WAY_OUT = "If another dim counts the samples, say so with row_dims=. To take each microbatch alone, pass weight_fn."


class Runner:
    """What lasts from one call to the next. Making one hooks the model's blocks."""

    def __init__(self, parts: Parts) -> None:
        state = parts.state
        self._parts, self._state, self._plan, self._stages = parts, state, parts.plan, parts.stages
        self._executors: dict[tuple[int, bool], Executor] = {}
        self._inseparable: set[Hashable] = set()  # the kinds of call that had to run on the whole batch
        self._warned: set[str] = set()
        self._modules = dict(state.model.named_modules())
        self._in_blocks: dict[str, int] = {}  # the first stage that runs each such module
        self._overlap = GradientOverlap(state, () if isinstance(state.model, Pipe) else self._hook_blocks())

    def _hook_blocks(self) -> list[nn.Module]:
        """Gives this rank's."""
        model, stage_of, schedule = self._state.model, self._plan.split.stage_of, self._plan.schedule
        backwards = sorted(stage_of, key=stage_of.__getitem__, reverse=True)
        inside = {member: stage_of[name] for name in backwards for member in model.get_submodule(name).modules()}
        self._in_blocks = {name: inside[module] for name, module in self._modules.items() if module in inside}
        mine = (name for name, stage in stage_of.items() if schedule.rank_of(stage) == self._state.pipeline.index)
        blocks = list(dict.fromkeys(map(model.get_submodule, mine)))
        for block in blocks:
            block.register_forward_pre_hook(_enter_block)
            block.register_forward_hook(_leave_block)
            block.register_forward_hook(self._parts.randomness.next_block)
        return blocks

    def run(self, task: Task) -> tuple[Passes, Any]:
        """Gives the last try and the loss. Only a call that succeeds changes the modules and the generators."""
        state, world, own_generators = self._state, self._state.mesh._world, host_state()
        changes: list[Changes] | None = None
        task.kind = self._kind_of(task) if task.in_time else None
        outer, world.state[Runner] = world.state.get(Runner), state.pipeline.size > 1
        set_host_state(task.start.host_state)
        try:
            with self._stages.standing_in(), self._parts.weights.step() if task.gives_loss else nullcontext():
                if task.in_time or task.batch.local or self._plan.schedule.stages > 1:
                    task.modules = ModuleState(self._modules, task.loss_fn if task.weights is None else None, states_in)
                try:
                    passes, reports, extras = self._train(task) if task.trains else self._until_right(task, None)
                    changes = self._all_changes(task, passes.report, reports)
                finally:
                    if task.watch is not None:
                        task.watch.close()
                    if task.modules is not None:
                        task.modules.finish(changes)
        except BaseException:
            task.outer.roll_back()
            set_host_state(own_generators)
            raise
        finally:
            world.state[Runner] = outer
        # A rank that was seeded otherwise, as for its data loader, goes on where it was.
        ended = next(report.host_state for report in reports if report.host_state is not None)
        set_host_state(ended if own_generators == task.start.host_state else own_generators)
        for rank, report in zip(self._peers(task), reports, strict=True):
            if task.modules is not None and rank in state.pipeline.ranks:
                task.modules.move_generators(report.generators)
        self._parts.randomness.end_step(any(each.drew for each in extras))
        for warning in (each.warning for each in extras):
            self._warn(warning)
        return passes, self._loss_of(task, passes.report, reports)

    def _train(self, task: Task) -> tuple[Passes, list[Report], list["_Extra"]]:
        held = self._state.parameters()
        tied = {id(parameter._local) for info, parameter in held if len(info.names) > 1}
        shards = Weights({id(parameter._local) for _, parameter in held}, tied)
        # Replicas with batches of their own learn only after backward whether one of them must run again.
        if not (task.batch.local and (task.in_time or self._plan.schedule.stages > 1)):
            task.overlap = self._overlap
        with (
            deferred([parameter for _, parameter in held], union=task.batch.local) as early,
            nullcontext() if task.overlap is None else task.overlap.step(early),
        ):
            passes, reports, extras = self._until_right(task, shards)
        if reached := {name for each in extras for name in each.tied}:
            gradients.sum_tied(self._state, reached)
        if task.batch.local:
            task.outer.sum_over(task.batch.replicas)
        return passes, reports, extras

    def _until_right(self, task: Task, shards: Weights | None) -> tuple[Passes, list[Report], list["_Extra"]]:
        if task.kind in self._inseparable:
            task.microbatches = 1
        self._prepare(task)
        tries, retraced = 0, False
        while True:
            passes, reports, extras = self._try(task, shards)
            tries += 1
            if error := next((each.error for each in (passes.report, *reports) if each.error), None):
                raise error
            astray, whole, pending = (
                next(filter(None, (getattr(each, name) for each in reports)), None)
                for name in ("astray", "whole", "pending")
            )
            missing = {each for report in reports for each in report.missing}
            if not (astray or missing or whole or pending):
                return passes, reports, extras
            self._roll_back(task)
            if astray and retraced:
                raise ShardwiseError(
                    f"The model {astray}. On a pipeline, the choice of blocks cannot depend on the weights, nor on "
                    "what the model has kept from earlier steps, and a step may call the model only once. Change that, "
                    "or use a mesh without pp."
                )
            if astray or missing:
                self._stages.supply(() if astray else missing)
                self._prepare(task, again=bool(astray))
                tries, retraced = 0, retraced or bool(astray)
            elif not task.in_time:
                raise ShardwiseError(f"A value from an earlier step's microbatch reached {whole or pending}.")
            elif whole or tries >= _MOST_PASSES:
                self._warn(
                    f"The samples of the batch are related by {whole or pending}, so they run all at once and not in "
                    f"{task.microbatches} microbatches. The result is right, but it takes the whole batch's "
                    f"activations, and a pipeline's stages wait for each other. {_WAY_OUT}"
                )
                self._inseparable.add(task.kind)
                task.microbatches = 1
                self._prepare(task)

    def _kind_of(self, task: Task) -> Any:
        modes = tuple(module.training for module in self._modules.values())
        return task.trains, modes, getattr(task.loss_fn, "__code__", type(task.loss_fn)), task.batch.kind()

    def _prepare(self, task: Task, again: bool = False) -> None:
        randomness = self._parts.randomness
        if task.modules is not None:
            if task.watch is not None:
                task.watch.close()
            task.watch = Watch(self._state.compute_mesh, task.batch.mesh, task.microbatches)
            if self._plan.schedule.stages > 1:
                task.watch.expect_stand_ins()
        set_host_state(task.start.host_state)
        with randomness.forward(task.start.seed, 0) if self._plan.schedule.stages > 1 else nullcontext():
            self._stages.prepare(task.batch, randomness.next_block, again)
        randomness.drew = False

    def _try(self, task: Task, shards: Weights | None) -> tuple[Passes, list[Report], list["_Extra"]]:
        """Runs the schedule once, and gives the reports of all ranks that may differ in theirs."""
        state, executor = self._state, self._executor(task.microbatches, forward_only=not task.trains)
        last = {action.stage: action.microbatch for action in executor.actions if action.kind == "F"}
        passes = Passes(self._parts, task, last)
        if task.watch is not None:
            task.watch.totals.begin_pass()
        executor.run(passes, shards)
        if task.overlap is not None and task.batch.local:
            task.overlap.start_rest()
        report, gathered = passes.report, task.watch and task.watch.warning
        warning = task.outer.warning or (
            gathered
            and f"The samples of the batch are related by {gathered}, so its operands are gathered, and each "
            f"microbatch runs forward twice. The result is right. {_WAY_OUT}"
        )
        extra = _Extra(
            self._parts.randomness.drew, gradients.tied_with_gradients(state) if task.trains else [], warning
        )
        peers = self._peers(task)
        if len(peers) == 1:
            return passes, [report], [extra]
        changes = {} if report.halted or report.pending else report.changes
        on_gpu = state.device.type != "cpu"
        sent = dataclasses.replace(
            report,
            error=report.error and _portable(report.error, state.mesh._world.rank),
            losses={name: (0.0 if on_gpu else value, dtype) for name, (value, dtype) in report.losses.items()},
            changes={
                stage: pack(self._shared(each, task, stage, passes.repeated[stage]))
                for stage, each in changes.items()
                if each
            },
        )
        reports, extras = zip(*collectives.all_gather_object((sent, extra), group=peers), strict=True)
        return passes, list(reports), list(extras)

    def _peers(self, task: Task) -> tuple[int, ...]:
        """One rank of each stage, and in a local step those of all replicas, the first replica's first."""
        state = self._state
        if not task.batch.local:
            return state.pipeline.ranks
        names = state.mesh.mesh_dim_names or ()
        return state.mesh._group(tuple(names.index(name) for name in (*BATCH_AXES, "pp") if name in names)).ranks

    def _shared(self, changes: Changes, task: Task, stage: int, repeated: set[Slot]) -> Changes:
        """What other replicas must take over is all. Other stages lack what lies outside the blocks, and what the
        model did to an earlier stage's block after that stage had left the forward."""
        if task.batch.replicas.index and task.batch.local:
            return {}

        def is_needed(slot: Slot) -> bool:
            if task.batch.local or (owner := self._in_blocks.get(slot[0])) is None or changes[slot] is Undone:
                return True
            assert task.modules is not None
            return owner < stage and slot not in repeated and slot[:2] not in task.modules.aliased

        needed = {slot: value for slot, value in changes.items() if slot[0][:1] != PRIVATE and is_needed(slot)}
        return {slot: each for slot, each in sendable(needed).items() if all(map(_is_settled, leaves(each).values()))}

    def _all_changes(self, task: Task, own: Report, reports: list[Report]) -> list[Changes]:
        """In the order of the stages. Replicas with batches of their own follow the first, so that they stay equal."""
        found = dict(own.changes)
        meshes = (task.batch.mesh, self._state.compute_mesh)
        for report in reports if len(reports) > 1 else ():
            for stage, (outline, tensors) in report.changes.items():
                if stage not in own.changes or (task.batch.local and task.batch.replicas.index):
                    tensors = [each.to(self._state.device) for each in tensors]
                    found[stage] = found.get(stage, {}) | unpack(outline, tensors, meshes)
        return [found[stage] for stage in sorted(found)]

    def _roll_back(self, task: Task) -> None:
        if task.overlap is not None:
            task.overlap.roll_back()
        for _, parameter in self._state.parameters() if task.trains else ():
            parameter.grad = None
        task.outer.roll_back()
        if task.modules is not None:
            task.modules.reset()

    def _loss_of(self, task: Task, own: Report, reports: list[Report]) -> Any:
        """On a CPU the ranks' terms have come with their reports. On a GPU they are summed there, unread."""
        found, device = [report.losses for report in reports if report.losses], self._state.device
        if not found:
            return {}
        totals = torch.zeros(len(found[0]), dtype=torch.float64, device=device)
        for losses in found if totals.is_cpu else filter(None, [own.losses]):
            for total, name in zip(totals, found[0], strict=True):
                total += losses[name][0]
        if not totals.is_cpu and len(reports) > 1:
            collectives.all_reduce(totals, group=self._peers(task), out=totals)
        named = {name: totals[place].to(dtype, copy=True) for place, (name, (_, dtype)) in enumerate(found[0].items())}
        return named.get(None, named)

    def _warn(self, message: str | None) -> None:
        if message and message not in self._warned:
            warnings.warn(message, stacklevel=user_level())
            self._warned.add(message)

    def _executor(self, microbatches: int, forward_only: bool = False) -> Executor:
        key = (microbatches, forward_only)
        if key not in self._executors:
            schedule = self._plan.schedule.first(microbatches)
            # Sharded or converted weights would have to be fetched for both halves of a split backward.
            splits = self._state.compute.size == 1 and not (self._plan.cast or any(self._plan.wrappers.values()))
            self._executors[key] = Executor(
                with_early_last_gradients(schedule) if splits else schedule,
                self._state.pipeline,
                sends_block=self._state.device.type != "cpu",
                forward_only=forward_only,
                alone=self._state.compute.size == 1,
            )
        return self._executors[key]


@dataclasses.dataclass
class _Extra:
    """What else a rank tells the others after a try."""

    drew: bool
    tied: list[str]
    warning: Any


def _enter_block(*_: Any) -> None:
    if (watch := active_watch()) is not None:
        watch.enter_block()


def _leave_block(*_: Any) -> None:
    if (watch := active_watch()) is not None:
        watch.leave_block()


def _is_settled(value: Any) -> bool:
    """Whether a kept value is state, and not a leftover of the forward's graph."""
    return not isinstance(value, Tensor) or not (value.requires_grad or is_timed(value))


def _portable(error: BaseException, rank: int) -> BaseException:
    """A copy for other ranks to raise, of the same class if that can be sent."""
    twin: BaseException = ShardwiseError(f"{type(error).__name__}: {error}")
    with suppress(Exception):
        twin = pickle.loads(cloudpickle.dumps(error))
    twin.add_note(f"Rank {rank} raised this, and its traceback says where.")
    return twin
