"""One try at a step: the forwards and backwards that the executor puts in order.

A forward that cannot go on sends a marker down the pipeline in place of its result, and later passes do nothing where
they can. So every try runs to the end of the schedule, and leaves no message behind. Its `Report` says what to do next.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.graphs import keep_gradients_finite
from shardwise.errors import CollectiveError
from shardwise.mesh import DeviceMesh
from shardwise.pipelining.executor import Message
from shardwise.sequence.context_parallel import attention_method
from shardwise.tensor import rng
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.lazy_logits import lazy_heads
from shardwise.tensor.rules.class_loss import sync_for_targets
from shardwise.tensor.rules.loss import SeenLoss, watching_losses
from shardwise.tensor.zero_rows import skipping_zero_rows
from shardwise.training import mixed_precision
from shardwise.training.batch import Batch
from shardwise.training.batch_check import Start
from shardwise.training.fsdp.hooks import GatheredWeights
from shardwise.training.loss import LossFn, OuterWeights, count_of_targets, named_losses
from shardwise.training.microbatching.axis import Missing, Pending, TimeMesh, Whole, is_timed
from shardwise.training.microbatching.forward import Forward
from shardwise.training.microbatching.module_state import Changes, ModuleState, Slot, is_write, repeated
from shardwise.training.microbatching.taint import Level, TaintedPlain, taint_of
from shardwise.training.microbatching.totals import Totals
from shardwise.training.microbatching.watch import Watch
from shardwise.training.models.signature import WHOLE_COUNT, own_loss, share_of_targets
from shardwise.training.overlap import GradientOverlap
from shardwise.training.pipeline.stages import Astray, Call, Stages
from shardwise.training.plan import ParallelPlan
from shardwise.training.rng import Randomness, host_state, keys_for, set_host_state
from shardwise.training.state import State
from shardwise.trees import Path, leaves, map_leaves

_MARKER = Message(None, [])


@dataclass(frozen=True)
class Parts:
    """What `parallelize` made for a model."""

    state: State
    plan: ParallelPlan
    stages: Stages
    weights: GatheredWeights
    randomness: Randomness
    own_forward: Callable[..., Any]


@dataclass
class Task:
    """One call of the model, over all its tries."""

    batch: Batch
    start: Start
    microbatches: int
    gives_loss: bool  # or else the model's output
    trains: bool
    outer: OuterWeights
    loss_fn: LossFn | None = None
    calls_model: bool = False  # whether `loss_fn` runs in place of the model
    weights: list[float] | None = None  # of the microbatches, if each is seen alone
    watch: Watch | None = None
    modules: ModuleState | None = None
    overlap: GradientOverlap | None = None
    kind: Any = None  # what is likely to decide whether its samples can be taken apart

    @property
    def totals(self) -> Totals:
        return Totals(1) if self.watch is None else self.watch.totals

    @property
    def in_time(self) -> bool:
        return self.microbatches > 1 and self.weights is None


@dataclass
class Report:
    """How a try went on one rank."""

    error: BaseException | None = None
    whole: str | None = None  # where samples proved inseparable
    astray: str | None = None
    missing: set[tuple[int, Any]] = field(default_factory=set)  # stages, each with a source
    pending: str | None = None  # where a total was needed too early
    # Of the last stage, already weighted. On a GPU the number stays there, as a float64 tensor.
    losses: dict[Any, tuple[Any, torch.dtype]] = field(default_factory=dict)
    host_state: bytes | None = None  # after the last forward
    generators: Changes = field(default_factory=dict)  # the states of the modules' own, likewise
    changes: dict[int, Any] = field(default_factory=dict)  # to modules, by stage

    @property
    def halted(self) -> bool:
        return bool(self.error or self.whole or self.astray or self.missing)


class Passes:
    """The work of one try. `last` has each stage's last microbatch, which sees the true totals."""

    def __init__(self, parts: Parts, task: Task, last: Mapping[int, int]) -> None:
        self._parts, self._task, self._last = parts, task, last
        self._final_stage = parts.plan.schedule.stages - 1
        self._keys: dict[tuple[int, int], Callable[[], int]] = {}
        self._terms: list[Any] | None = None  # the keys of the first loss's totals
        self._total_weight: float | None = None
        self._count = 0.0  # of a local step's targets
        self._in_earnest = task.trains  # until it turns out that this try only gathers totals
        self._ends: dict[tuple[int, int], list[Changes]] = {}  # of each forward, once for each half of its backward
        self._splits = any(action.kind == "I" for row in parts.plan.schedule.actions for action in row)
        self._recomputes = any("recompute" in each for each in parts.plan.wrappers.values())
        # A pipeline does better to put its weights' gradients off, which needs PyTorch's own products.
        self._skips_rows = (
            not self._final_stage and parts.state.device.type == "cpu" and share_of_targets(task.batch.tree) < 0.9
        )
        self.report = Report()
        self.repeated: dict[int, set[Slot]] = {}  # of each stage's changes, those that an earlier one has made
        self.output: Any = None

    def forward(self, stage: int, microbatch: int, received: Message | None) -> Message:
        self._keys[stage, microbatch] = self._key_source(microbatch)
        result, was_halted = None, self.report.halted
        if not was_halted and (received is None or received.note is not None):
            with self._catching(stage, decides=self._task.trains or microbatch == self._last[stage]):
                result = self._forward(stage, microbatch, received)
        self._in_earnest &= result is not None
        if stage < self._final_stage or not self._task.gives_loss:
            return _MARKER if result is None else result
        if was_halted or self.report.error:
            return _MARKER
        with self._catching(stage):
            return Message(None, self._roots(microbatch, result))
        return _MARKER

    @contextmanager
    def backward_context(self, stage: int, microbatch: int) -> Iterator[None]:
        """The model's own checkpointing sees the modules as its forward left them, and ours as the step found them."""
        task, ends = self._task, self._ends.get((stage, microbatch))
        is_first = ends is not None and len(ends) == 2
        ended = ends.pop() if ends else {}
        if ends and not self._splits and microbatch != self._last[stage]:
            ends.clear()
        if task.modules is not None and task.weights is None:
            task.modules.resume(ended)
        overlap, is_last = task.overlap, microbatch == self._last[stage] and not self.report.halted
        with (
            self._catching(stage),
            self._surroundings(stage, microbatch, None),
            mixed_precision.without_autocast(self._parts.state.device),
            nullcontext() if overlap is None else overlap.backward(is_last),
        ):
            yield
        if task.modules is not None and is_first and microbatch == self._last[stage] and stage in self.report.changes:
            changes, earlier = task.modules.changes(), self.report.changes[stage]
            earlier = {slot: value for slot, value in earlier.items() if slot in changes or not is_write(value)}
            self.report.changes[stage] = earlier | {slot: value for slot, value in changes.items() if _is_final(value)}

    @contextmanager
    def _catching(self, stage: int, decides: bool = True) -> Iterator[None]:
        report, state = self.report, self._parts.state
        try:
            yield
        except Pending as stop:
            report.pending = report.pending or (stop.args[0] if decides else None)
        except Whole as stop:
            report.whole = report.whole or stop.args[0]
        except Astray as stop:
            report.astray = report.astray or stop.args[0]
        except Missing as stop:
            report.missing |= {(stage, source) for source in stop.args[0]}
        except Exception as error:
            # Peers of this stage may be waiting in a collective, and only the transport can call them out of it.
            if isinstance(error, CollectiveError) or (state.compute.size > 1 and state.device.type == "cpu"):
                raise
            report.error = report.error or error

    @contextmanager
    def _surroundings(self, stage: int, microbatch: int, forward: Forward | None) -> Iterator[None]:
        """Backward needs them too, since it may run parts of forward again."""
        task, batch = self._task, self._task.batch
        alone = task.weights is not None and task.microbatches > 1
        samples = batch.samples_of(task.microbatches, microbatch) if alone else None
        with (
            rng.scope(self._keys[stage, microbatch], samples, batch.size),
            attention_method(self._parts.plan.attention),
            nullcontext() if task.watch is None else task.watch.running(self._mesh(microbatch), forward),
        ):
            yield

    def _mesh(self, microbatch: int) -> DeviceMesh:
        task = self._task
        return TimeMesh(task.batch.mesh, task.microbatches, microbatch) if task.in_time else task.batch.mesh

    def _key_source(self, microbatch: int) -> Callable[[], int]:
        batch, watch = self._task.batch, self._task.watch
        next_key = keys_for(0 if self._task.in_time else microbatch, batch.replicas.index if batch.local else 0)

        def counted() -> int:
            if watch is not None:
                watch.draws += 1
            return next_key()

        return counted

    def _forward(self, stage: int, microbatch: int, received: Message | None) -> Any:
        parts, task, batch = self._parts, self._task, self._task.batch
        mesh, forward, is_last = self._mesh(microbatch), Forward(stage, task.totals), microbatch == self._last[stage]
        if isinstance(mesh, TimeMesh):
            inputs = batch.in_time(mesh)
        elif task.microbatches > 1:
            inputs = batch.alone(task.microbatches, microbatch)
        else:
            inputs = batch.whole(copied=task.modules is not None)
        if task.weights is None:
            set_host_state(task.start.host_state)
            if task.modules is not None:
                task.modules.reset()
        elif task.microbatches > 1:  # each draws its own numbers, and all stages the same ones
            set_host_state(task.start.host_state, skip=microbatch)

        def check(tensor: Tensor) -> None:
            assert task.watch is not None
            task.watch.require(tensor)
            if forward.terms.feed(_shard(tensor)):
                raise Whole("a sum over samples that goes on to the next stage")

        inherited = _Inherited({}, {})

        def caught_up() -> None:
            if is_last and task.modules is not None:
                inherited.edits.update(task.modules.edited())
                inherited.versions.update(task.modules.versions() if stage == self._final_stage else {})

        function = parts.state.model if task.gives_loss else parts.own_forward  # whose hooks have run already
        counting: Any = watching_losses() if batch.local and task.weights is None else nullcontext([])
        meshes = (mesh, batch.mesh, parts.state.compute_mesh)
        call = Call(
            function,
            *batch.passing.arguments(inputs),
            meshes,
            parts.randomness.next_block,
            check,
            task.modules,
            task.gives_loss,
            caught_up,
        )
        if task.calls_model:
            call = call._replace(function=task.loss_fn, args=[inputs], kwargs={})  # type: ignore[arg-type]
        with (
            self._surroundings(stage, microbatch, forward),
            parts.randomness.forward(task.start.seed, 0 if task.in_time else microbatch),
            parts.weights.forward(),
            mixed_precision.autocast(parts.state.device, parts.plan.compute_dtype),
            lazy_heads(parts.plan.heads if task.gives_loss or torch.is_grad_enabled() else (), not task.gives_loss),
            sync_for_targets(task.microbatches == 1 and not task.batch.local),  # a step makes at most two
            skipping_zero_rows(self._skips_rows),
            counting as ops,
        ):
            with own_forward_of(parts.state.model, parts.own_forward):
                result = parts.stages.run(stage, received, call)
            if stage == self._final_stage:
                result = self._loss(result, inputs, forward, is_last, ops) if task.gives_loss else self._output(result)
            if task.modules is not None and (is_last or task.in_time):
                self._keep_changes(stage, microbatch, inherited)
        if is_last and stage == self._final_stage:
            self.report.host_state = host_state()
            if task.modules is not None and stage:
                self.report.generators = task.modules.moved_generators()
        return result

    def _keep_changes(self, stage: int, microbatch: int, inherited: "_Inherited") -> None:
        """Every microbatch adds its part to what the modules keep, and the last one has all of it."""
        watch, modules, is_last = self._task.watch, self._task.modules, microbatch == self._last[stage]
        assert watch is not None and modules is not None

        def kept(_: Path, value: Any) -> Any:
            if type(value) is DTensor and not (is_timed(value) and value.requires_grad):
                return watch.kept(value)
            return value

        changes: Changes = {}
        resumes = self._task.trains and not self._recomputes  # then the last backward tells what was really written
        ended = modules.changes(exact_in=lambda _: is_last and not resumes)
        if resumes:
            self._ends[stage, microbatch] = [ended, ended]
        late = inherited.written_since(modules)
        for slot, value in ended.items():
            value = map_leaves(kept, value) if isinstance(value, Tensor | tuple | list | dict) else value
            tensors = [each for each in leaves(value).values() if isinstance(each, Tensor)] if is_last else []
            levels = {found.level for found in map(taint_of, tensors) if found is not None}
            if Level.MISSING not in levels or slot in late:  # or else the stage that has the real value keeps it
                changes[slot] = value
                for each in tensors:
                    watch.require(each)
        if is_last:
            self.report.changes[stage] = changes | modules.undone(inherited.edits, ended)
            self.repeated[stage] = repeated(inherited.edits, ended)
            modules.keep_generators()

    def _output(self, output: Any) -> Message:
        """Where a loss may yet be computed from it, an output stays sharded, which saves gathering the logits."""

        def for_the_caller(_: Path, value: Any) -> Any:
            if isinstance(value, Tensor) and self._task.watch is not None:
                self._task.watch.require(value)
            if isinstance(value, DTensor) and not (value.ndim and torch.is_grad_enabled()):
                return value.full_tensor()
            return value

        self.output = map_leaves(for_the_caller, output)
        return _MARKER

    def _loss(self, output: Any, inputs: Any, forward: Forward, is_last: bool, ops: list[SeenLoss]) -> "_Loss":
        task, watch = self._task, self._task.watch
        if task.loss_fn is None:
            loss = own_loss(output)
        else:
            loss = output if task.calls_model else task.outer.watch(task.loss_fn, output, inputs, task.in_time)
        named = named_losses(loss, task.loss_fn, task.trains)
        if watch is not None:
            named = {name: watch.kept(value) for name, value in named.items()}
            # The gradient with respect to a known total could depend on one that is not known.
            most = Level.DERIVED if is_last or forward.knew_a_term else Level.LINEAR
            for value in named.values():
                watch.require(value, most if task.trains or is_last else Level.UNKNOWN)
        if task.trains and not named[None].requires_grad:
            raise ValueError(
                "The loss depends on no parameter that requires a gradient. Unfreeze some, and detach no output."
            )
        counts = task.batch.local and task.weights is None and (task.trains or is_last)
        if counts and not self._count:  # it is the whole batch's in every microbatch, and reading it stalls a GPU
            self._count = count_of_targets(task.batch, ops)
        return _Loss({name: _plain(value) for name, value in named.items()}, forward, self._count if counts else 1.0)

    def _roots(self, microbatch: int, loss: "_Loss | None") -> list[Tensor]:
        """The plain tensors to differentiate."""
        task, report = self._task, self.report
        is_last = microbatch == self._last[self._final_stage]
        if not (task.trains or is_last):
            return []
        if task.weights is not None:
            weight, count = task.weights[microbatch], sum(task.weights)
        else:
            weight = count = 1.0 if loss is None else loss.count
        if not self._synchronize(loss is not None and (self._in_earnest or not task.trains), count) or loss is None:
            return []
        total = self._total_weight
        share = weight / total if total else float(task.weights is None and not task.batch.local)
        if task.weights is not None and task.microbatches > 1 and WHOLE_COUNT in task.batch.tree:
            share = float(weight > 0)
        if is_last or task.weights is not None:
            for name, value in loss.values.items():
                # Without any weight, the loss is one of the empty means, which is NaN unless the model guards it.
                number = value.item() if value.is_cpu else value.detach().reshape(()).double()
                term = number * (share or 1) if share or (not total and not report.losses) else 0.0
                report.losses[name] = report.losses.get(name, (0.0,))[0] + term, value.dtype
        if not task.trains or not (share or task.batch.local):
            return []
        root = loss.values[None] if share == 1 else loss.values[None] * share
        if not share:  # the other ranks' backward needs this one's calls
            keep_gradients_finite(root)
        if not task.in_time:
            return [root]
        self._terms = loss.forward.terms.keys if self._terms is None else self._terms
        if loss.forward.terms.keys != self._terms:
            raise Whole("a loss that takes another way in each microbatch")
        with (
            self._surroundings(self._final_stage, microbatch, None),
            mixed_precision.without_autocast(self._parts.state.device),
        ):
            return [root] if is_last else loss.forward.terms.roots(root)

    def _synchronize(self, ready: bool, count: float) -> bool:
        """Whether all ranks of the stage have a loss to go on with. One alone may have read it, as for a log."""
        task, report, compute = self._task, self.report, self._parts.state.compute
        self._total_weight = count
        if compute.size > 1 and (task.in_time or task.batch.local):
            table = torch.tensor(
                [not ready, bool(report.pending), report.halted, count], dtype=torch.float64, device="cpu"
            )
            compute.all_reduce([table], [table])
            unready, pending, halted, counts = table.tolist()
            ready = not unready
            if halted and not report.halted:
                report.whole = "an op on another rank"
            if pending and not report.pending:
                report.pending = "an op on another rank"
            if task.batch.local:
                self._total_weight = counts * task.batch.replicas.size / compute.size
        self._in_earnest &= ready
        return ready


@dataclass
class _Inherited:
    """How the modules stood where the stage before left the forward. No earlier stage knows of what comes later."""

    edits: Changes
    versions: dict[Slot, tuple[Any, int]]

    def written_since(self, modules: ModuleState) -> set[Slot]:
        now = modules.versions() if self.versions else {}
        pairs = ((slot, old, now[slot]) for slot, old in self.versions.items() if slot in now)
        return {slot for slot, (old, writes), (new, count) in pairs if old is not new or writes != count}


@dataclass
class _Loss:
    values: dict[Any, Tensor]
    forward: Forward
    count: float


@contextmanager
def own_forward_of(model: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile calling the model runs its hooks and its own forward, as it did before `parallelize`."""
    outer, vars(model)["forward"] = model.forward, forward
    try:
        yield
    finally:
        vars(model)["forward"] = outer


def _is_final(value: Any) -> bool:
    """Whether a module may keep it as it is."""
    tensors = [each for each in leaves(value).values() if isinstance(each, Tensor)]
    return not any(
        taint_of(each) or (isinstance(each, DTensor) and each._layout.mesh._time is not None) for each in tensors
    )


def _shard(value: Tensor) -> Tensor:
    return value._local if isinstance(value, DTensor) else value


def _plain(value: Tensor) -> Tensor:
    """An ordinary tensor in the value's graph, even for a placeholder."""
    value = value.full_tensor() if isinstance(value, DTensor) else value
    if type(value) is TaintedPlain:
        value = value.clone()
        value.__class__ = Tensor
    return value
