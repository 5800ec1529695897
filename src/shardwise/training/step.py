"""The two calls of a model on a mesh: a forward on the whole batch, and a training step in microbatches."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise import collectives
from shardwise.errors import ShardwiseError
from shardwise.pipelining.executor import Executor, Message, Weights, with_early_last_gradients
from shardwise.pipelining.pipe import Pipe
from shardwise.sequence.context_parallel import attention_method
from shardwise.tensor import rng
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.grad_reduction import deferred
from shardwise.tensor.rules.loss import SeenLoss, watching_losses
from shardwise.training import gradients, mixed_precision
from shardwise.training.batch import Batch, Passing
from shardwise.training.fsdp.hooks import GatheredWeights
from shardwise.training.loss import LossWeights, Outcome, WeightFn, Weighting
from shardwise.training.models.signature import Signature, keep_padding, own_loss
from shardwise.training.pipeline.stages import Call, Stages
from shardwise.training.plan import ParallelPlan
from shardwise.training.rng import Randomness, keys_for
from shardwise.training.state import State
from shardwise.trees import Path, map_leaves

LossFn = Callable[[Any, Mapping[str, Any]], Tensor]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Steps:
    """What lasts from one call to the next."""

    def __init__(self, state: State, plan: ParallelPlan, stages: Stages, weights: GatheredWeights) -> None:
        self.state, self.plan, self.stages, self.weights = state, plan, stages, weights
        self.may_run_plain = state.compute.size == 1 and plan.compute_dtype is None and not any(plan.wrappers.values())
        keep_padding(state.model)
        self.signature = Signature(state.model)
        self.randomness = Randomness(state.device)
        self.own_forward = state.model.forward
        self._executors: dict[tuple[int, bool], Executor] = {}
        self._batch_norms = {name: each for name, each in state.model.named_modules() if isinstance(each, _BATCH_NORMS)}
        mine = (
            name for name, stage in plan.split.stage_of.items() if plan.schedule.rank_of(stage) == state.pipeline.index
        )
        for block in () if isinstance(state.model, Pipe) else dict.fromkeys(map(state.model.get_submodule, mine)):
            block.register_forward_hook(self.randomness.next_block)
        self._warn_of_batch_statistics(plan.schedule.microbatches)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward on the whole batch, as one microbatch."""
        state, pipelined = self.state, self.plan.schedule.stages > 1
        names = self.signature.positional
        positional = [names[place] if place < len(names) else f"args[{place}]" for place in range(len(args))]
        if twice := kwargs.keys() & positional:
            raise TypeError(f"The model got {', '.join(sorted(twice))} both by position and by keyword.")
        declared = {name: kwargs[name] for name in self.signature.names if name in kwargs}  # the main input first
        tree = dict(zip(positional, args, strict=True)) | declared | kwargs
        cache_off = {key: off for key, off in self.signature.cache_off().items() if pipelined and not tree.get(key)}
        work = Evaluation(self, Batch(state, tree, 1, self.plan.seq_dims, Passing(positional, (), cache_off, False)))
        training = torch.is_grad_enabled()
        with torch.set_grad_enabled(training and not pipelined):
            work.run(self._executor(1, forward_only=True))
        output, drew = work.output, self.randomness.drew
        if state.pipeline.size > 1:
            output, drew = self._from_last_stage(output), any(collectives.all_gather_object(drew, group=state.pipeline))
        self.randomness.end_step(drew)
        return map_leaves(_without_backward, output) if training and pipelined else output

    def forward_backward(
        self, batch: Mapping[str, Any], *, loss_fn: LossFn | None = None, weight_fn: WeightFn | None = None
    ) -> Tensor:
        """Adds the whole batch's gradient to `.grad`, and gives its loss as a plain tensor on every rank.

        Args:
            batch: The model's keyword arguments: the whole batch on every rank, or DTensors sharded by samples.
            loss_fn: Gives a microbatch's mean loss from the model's output and the microbatch; by default `.loss`.
            weight_fn: Gives the count that a microbatch's mean is over; by default, what its loss divided by.
        """
        state = self.state
        parts = self._training_batch(batch, loss_fn)
        self._warn_of_batch_statistics(parts.microbatches)
        work = Training(self, parts, loss_fn, weight_fn)
        held = state.parameters()
        parameters = [parameter for _, parameter in held]
        in_one_go = parts.microbatches == self.plan.schedule.stages == 1
        tied = {id(parameter._local) for info, parameter in held if len(info.names) > 1}
        shards = Weights({id(parameter._local) for parameter in parameters}, tied)
        with torch.enable_grad(), nullcontext() if in_one_go else gradients.earlier_gradients_aside(state):
            with deferred(parameters), self.weights.step():
                work.run(self._executor(parts.microbatches), shards)
            outcome = self._finish(work)
            if outcome.correction != 1:
                for parameter in parameters:
                    if parameter.grad is not None:
                        parameter.grad._local.mul_(outcome.correction)
                work.loss_weights.rescale(outcome.correction)
        if outcome.warning is not None:
            warnings.warn(outcome.warning, stacklevel=2)
        return torch.tensor(outcome.loss, dtype=outcome.dtype, device=state.device)

    def _training_batch(self, batch: Mapping[str, Any], loss_fn: LossFn | None) -> Batch:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"forward_backward takes a mapping of the model's keyword arguments, not {type(batch).__name__}. "
                f"Pass one like {{{(self.signature.names or ['x'])[0]!r}: ..., 'labels': ...}}."
            )
        withheld = [key for key in batch if not self.signature.takes(key)]
        if missing := [name for name in self.signature.required if name not in batch]:
            raise ValueError(f"The model's forward needs {', '.join(missing)}, but the batch has {list(batch)}.")
        if withheld and loss_fn is None:
            raise ValueError(
                f"The model's forward does not take {', '.join(map(str, withheld))}. Leave that out of the batch, or "
                "give a loss_fn, which alone would receive it."
            )
        passing = Passing((), withheld, self.signature.cache_off(), broadcasts_ones=True)
        parts = Batch(self.state, batch, self.plan.schedule.microbatches, self.plan.seq_dims, passing)
        parts.check_trainable()
        return parts

    def _finish(self, work: "Training") -> Outcome:
        """Only the last stage knows the loss and what was wrong with it, and all ranks must hear of both."""
        state, last = self.state, self.plan.schedule.rank_of(self.plan.schedule.stages - 1)
        outcome = work.weighting.outcome() if state.pipeline.index == last else Outcome()
        outcome = outcome._replace(warning=outcome.warning or work.loss_weights.warning)
        reports = [(outcome, self.randomness.drew, gradients.tied_with_gradients(state))]
        if state.pipeline.size > 1:
            reports = collectives.all_gather_object(reports[0], group=state.pipeline)
        outcome = reports[last][0]
        if outcome.error is not None:
            raise ValueError(outcome.error)
        self.randomness.end_step(any(drew for _, drew, _ in reports))
        if reached := {name for _, _, names in reports for name in names}:
            gradients.sum_tied(state, reached)
        return outcome

    def _from_last_stage(self, output: Any) -> Any:
        pipeline, last = self.state.pipeline, self.plan.schedule.rank_of(self.plan.schedule.stages - 1)
        if pipeline.index != last:
            return collectives.recv(last, group=pipeline)
        for other in range(pipeline.size):
            if other != last:
                collectives.send(output, other, group=pipeline)
        return output

    def _executor(self, microbatches: int, forward_only: bool = False) -> Executor:
        key = (microbatches, forward_only)
        if key not in self._executors:
            schedule = self.plan.schedule.first(microbatches)
            self._executors[key] = Executor(
                # Sharded or converted weights would have to be fetched for both halves of a split backward.
                with_early_last_gradients(schedule) if self.may_run_plain else schedule,
                self.state.pipeline,
                sends_block=self.state.device.type != "cpu",
                forward_only=forward_only,
                alone=self.state.compute.size == 1,
            )
        return self._executors[key]

    def _warn_of_batch_statistics(self, microbatches: int) -> None:
        using = (name for name, norm in self._batch_norms.items() if norm.training or not norm.track_running_stats)
        if microbatches > 1 and (name := next(using, None)) is not None:
            warnings.warn(
                f"Batch norm ({name}) takes its batch statistics from each microbatch, so the result differs from the "
                "whole batch's. Use microbatches=1, put the norm in eval mode, or use a norm within each sample.",
                stacklevel=1,
            )


class _Passes(ABC):
    def __init__(self, steps: Steps, batch: Batch, function: Callable[..., Any]) -> None:
        self._steps, self._batch, self._function = steps, batch, function
        self._seed = batch.agree(steps.randomness.begin_step())
        self._run_stage, may_draw = steps.stages.prepare(batch, steps.randomness.next_block)
        # Where a stage has one rank, DTensors would only add their overhead, unless dropout needs sample indices.
        self._plain = steps.may_run_plain and not may_draw
        self._keys: dict[tuple[int, int], Callable[[], int]] = {}

    def run(self, executor: Executor, weights: Weights | None = None) -> None:
        with _plain_parameters(self._steps.state) if self._plain else nullcontext():
            executor.run(self, weights)

    def forward(self, stage: int, microbatch: int, received: Message | None) -> Message:
        steps = self._steps
        self._keys[stage, microbatch] = keys_for(microbatch)
        part = self._batch.microbatch(microbatch)

        def run() -> Any:
            given = map_leaves(_shard, part) if self._plain else part
            with _own_forward(steps.state.model, steps.own_forward):
                return self._run_stage(stage, received, Call(self._function, *self._batch.passing.arguments(given)))

        with (
            self.backward_context(stage, microbatch),
            steps.randomness.forward(self._seed, microbatch),
            steps.weights.forward(),
            mixed_precision.autocast(steps.state.device, steps.plan.compute_dtype),
        ):
            return run() if stage + 1 < steps.plan.schedule.stages else Message(None, self._end(microbatch, part, run))

    @contextmanager
    def backward_context(self, stage: int, microbatch: int) -> Iterator[None]:
        """Forward needs it too. Backward does because it may run parts of forward again."""
        batch = self._batch
        samples = None if batch.microbatches == 1 else batch.samples_of(microbatch)
        with (
            rng.scope(self._keys[stage, microbatch], samples, batch.size),
            attention_method(self._steps.plan.attention),
        ):
            yield

    @abstractmethod
    def _end(self, microbatch: int, part: Mapping[str, Any], run: Callable[[], Any]) -> list[Tensor]:
        """Runs the last stage, and gives what is to be differentiated."""


class Evaluation(_Passes):
    """A forward whose result is the model's output."""

    def __init__(self, steps: Steps, batch: Batch) -> None:
        super().__init__(steps, batch, steps.own_forward)  # the model's hooks have run already
        self.output: Any = None

    def _end(self, microbatch: int, part: Mapping[str, Any], run: Callable[[], Any]) -> list[Tensor]:
        self.output = map_leaves(_for_the_caller, run())
        return []


class Training(_Passes):
    """Forwards that end in a weighted loss."""

    def __init__(self, steps: Steps, batch: Batch, loss_fn: LossFn | None, weight_fn: WeightFn | None) -> None:
        super().__init__(steps, batch, steps.state.model)
        self._loss_fn = loss_fn
        self.weighting = Weighting(batch, weight_fn)
        self.loss_weights = LossWeights(steps.state)

    def _end(self, microbatch: int, part: Mapping[str, Any], run: Callable[[], Any]) -> list[Tensor]:
        watching: AbstractContextManager[list[SeenLoss]] = (
            watching_losses() if self.weighting.watches else nullcontext([])
        )
        with watching as ops:
            output = run()
            if self._plain and self._loss_fn is not None:  # the dry run did not see whether that draws
                output = map_leaves(lambda _, leaf: self._batch.lifted(leaf, microbatch), output)
            loss = own_loss(output) if self._loss_fn is None else self.loss_weights.watch(self._loss_fn, output, part)
        # The other stages wait for gradients, so the step goes on, and all ranks raise at its end.
        if error := _fault_of(loss, self._loss_fn):
            self.weighting.error = error
            return []
        return self.weighting.weighted(microbatch, loss if not loss.ndim else loss.reshape(()), ops)


@contextmanager
def _own_forward(model: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile calling the model runs its hooks and its own forward, as it did before `parallelize`."""
    outer, vars(model)["forward"] = model.forward, forward
    try:
        yield
    finally:
        vars(model)["forward"] = outer


@contextmanager
def _plain_parameters(state: State) -> Iterator[None]:
    """Meanwhile the modules hold their parameters' shards, which collect the gradients as they always do."""
    held = [(*slot, parameter) for info, parameter in state.parameters() for slot in info.slots]
    for module, attribute, parameter in held:
        module._parameters[attribute] = parameter._local
    try:
        yield
    finally:
        for module, attribute, parameter in held:
            module._parameters[attribute] = parameter


def _shard(_: Path, value: Any) -> Any:
    return value._local if isinstance(value, DTensor) else value


def _for_the_caller(_: Path, value: Any) -> Any:
    """Where a loss may yet be computed from it, an output stays sharded, which saves gathering the logits."""
    if isinstance(value, DTensor) and not (value.ndim and torch.is_grad_enabled()):
        return value.full_tensor()
    return value


def _fault_of(loss: Any, loss_fn: LossFn | None) -> str | None:
    if loss is None and loss_fn is None:
        return "The model's output has no loss. Put labels in the batch, or give forward_backward a loss_fn."
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        return f"The loss must be a tensor with one number, the mean over the batch, but it is {found}."
    if not loss.requires_grad:
        return "The loss depends on no parameter that requires a gradient. Unfreeze some, and do not detach the output."
    return None


def _without_backward(_: Path, value: Any) -> Any:
    """A pipeline's forward keeps no graph. Backward from its result then says so, and does not quietly do nothing."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    value = value.detach().requires_grad_().clone()
    value.register_hook(_refuse_backward)
    return value


def _refuse_backward(_: Tensor) -> NoReturn:
    raise ShardwiseError("On a pipeline, model(...) only evaluates. Train with model.forward_backward(batch).")
