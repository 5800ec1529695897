"""The two calls of a model on a mesh: a forward on the whole batch, and a training step in microbatches."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise import collectives
from shardwise.errors import ShardwiseError
from shardwise.pipelining.executor import Executor, Weights, with_early_last_gradients
from shardwise.pipelining.schedule import Schedule
from shardwise.tensor.grad_reduction import deferred
from shardwise.training import gradients
from shardwise.training.batch import Batch, Passing
from shardwise.training.fsdp.hooks import ShardedWeights
from shardwise.training.loss import Outcome, WeightFn
from shardwise.training.models.signature import Signature, keep_padding
from shardwise.training.passes import Evaluation, LossFn, Training
from shardwise.training.pipeline.split import Division
from shardwise.training.rng import Randomness
from shardwise.training.state import State
from shardwise.trees import Path, map_leaves

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Steps:
    """What lasts from one call to the next."""

    def __init__(
        self,
        state: State,
        schedule: Schedule,
        division: Division,
        weights: ShardedWeights,
        seq_dims: Mapping[str, int] | None,
        attention: str,
        may_run_plain: bool,
    ) -> None:
        self.state, self.schedule, self.division, self.weights = state, schedule, division, weights
        self.seq_dims, self.attention, self.may_run_plain = seq_dims, attention, may_run_plain
        keep_padding(state.model)
        self.signature = Signature(state.model)
        self.randomness = Randomness(state.device)
        self.own_forward = state.model.forward
        self.running = False
        self._executors: dict[tuple[int, bool], Executor] = {}
        self._batch_norms = {name: each for name, each in state.model.named_modules() if isinstance(each, _BATCH_NORMS)}
        for block in dict.fromkeys(state.blocks.values()):
            block.register_forward_hook(self.randomness.next_block)
        self._warn_of_batch_statistics(schedule.microbatches)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward on the whole batch, as one microbatch."""
        if self.running:
            return self.own_forward(*args, **kwargs)
        state, pipelined = self.state, self.schedule.stages > 1
        names = self.signature.positional
        positional = [names[place] if place < len(names) else f"args[{place}]" for place in range(len(args))]
        if twice := kwargs.keys() & positional:
            raise TypeError(f"The model got {', '.join(sorted(twice))} both by position and by keyword.")
        declared = {name: kwargs[name] for name in self.signature.names if name in kwargs}  # the main input first
        tree = dict(zip(positional, args, strict=True)) | declared | kwargs
        cache_off = {key: off for key, off in self.signature.cache_off().items() if pipelined and not tree.get(key)}
        work = Evaluation(self, Batch(state, tree, 1, self.seq_dims, Passing(positional, (), cache_off, False)))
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
            batch: The model's keyword arguments: the whole batch on every rank, or DTensors that are cut by rows.
            loss_fn: Gives a microbatch's mean loss from the model's output and the microbatch; by default `.loss`.
            weight_fn: Gives the count that a microbatch's mean is over; by default, what its loss divided by.
        """
        state = self.state
        rows = self._training_batch(batch, loss_fn)
        self._warn_of_batch_statistics(rows.microbatches)
        work = Training(self, rows, loss_fn, weight_fn)
        held = state.parameters()
        parameters = [parameter for _, parameter in held]
        in_one_go = rows.microbatches == self.schedule.stages == 1
        tied = {id(parameter._local) for entry, parameter in held if len(entry.names) > 1}
        shards = Weights({id(parameter._local) for parameter in parameters}, tied)
        with torch.enable_grad(), nullcontext() if in_one_go else gradients.earlier_gradients_aside(state):
            with deferred(parameters), self.weights.step():
                work.run(self._executor(rows.microbatches), shards)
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
        passing = Passing((), withheld, self.signature.cache_off(), shares_single_rows=True)
        rows = Batch(self.state, batch, self.schedule.microbatches, self.seq_dims, passing)
        rows.check_trainable()
        return rows

    def _finish(self, work: Training) -> Outcome:
        """Only the last stage knows the loss and what was wrong with it, and all ranks must hear of both."""
        state, last = self.state, self.schedule.rank_of(self.schedule.stages - 1)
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
        pipeline, last = self.state.pipeline, self.schedule.rank_of(self.schedule.stages - 1)
        if pipeline.index != last:
            return collectives.recv(last, group=pipeline)
        for other in range(pipeline.size):
            if other != last:
                collectives.send(output, other, group=pipeline)
        return output

    def _executor(self, microbatches: int, forward_only: bool = False) -> Executor:
        key = (microbatches, forward_only)
        if key not in self._executors:
            schedule = self.schedule.first(microbatches)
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


def _without_backward(_: Path, value: Any) -> Any:
    """A pipeline's forward keeps no graph. Backward from its result then says so, and does not quietly do nothing."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    value = value.detach().requires_grad_().clone()
    value.register_hook(_refuse_backward)
    return value


def _refuse_backward(_: Tensor) -> NoReturn:
    raise ShardwiseError("On a pipeline, model(...) only evaluates. Train with model.forward_backward(batch).")
