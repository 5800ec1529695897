"""The passes of one call, which the executor puts in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise.pipelining.executor import Executor, Message, Weights
from shardwise.sequence.context_parallel import attention_method
from shardwise.tensor import rng
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.rules.loss import SeenLoss, watching_losses
from shardwise.training.batch import Batch
from shardwise.training.distribute import plain_parameters
from shardwise.training.loss import LossWeights, WeightFn, Weighting
from shardwise.training.models.signature import own_loss
from shardwise.training.pipeline.split import Call
from shardwise.training.rng import keys_for
from shardwise.trees import Path, map_leaves

if TYPE_CHECKING:
    from shardwise.training.step import Steps

LossFn = Callable[[Any, Mapping[str, Any]], Tensor]


class _Passes(ABC):
    def __init__(self, steps: "Steps", batch: Batch, function: Callable[..., Any]) -> None:
        self._steps, self._batch, self._function = steps, batch, function
        self._seed = batch.agree(steps.randomness.begin_step())
        self._run_stage, may_draw = steps.division.prepare(batch, steps.randomness.next_block)
        # Where a stage has one rank, DTensors would only add their overhead, unless dropout needs their row numbers.
        self._plain = steps.may_run_plain and not may_draw
        self._keys: dict[tuple[int, int], Callable[[], int]] = {}

    def run(self, executor: Executor, weights: Weights | None = None) -> None:
        with plain_parameters(self._steps.state) if self._plain else nullcontext():
            executor.run(self, weights)

    def forward(self, stage: int, microbatch: int, received: Message | None) -> Message:
        steps = self._steps
        self._keys[stage, microbatch] = keys_for(microbatch)
        part = self._batch.microbatch(microbatch)

        def run() -> Any:
            given = map_leaves(_shard, part) if self._plain else part
            steps.running = True
            try:
                return self._run_stage(stage, received, Call(self._function, *self._batch.passing.arguments(given)))
            finally:
                steps.running = False

        with (
            self.backward_context(stage, microbatch),
            steps.randomness.forward(self._seed, microbatch),
            steps.weights.forward(),
        ):
            return run() if stage + 1 < steps.schedule.stages else Message(None, self._end(microbatch, part, run))

    @contextmanager
    def backward_context(self, stage: int, microbatch: int) -> Iterator[None]:
        """Forward needs it too. Backward does because it may run parts of forward again."""
        batch = self._batch
        rows = None if batch.microbatches == 1 else batch.rows_of(microbatch)
        with rng.scope(self._keys[stage, microbatch], rows, batch.rows), attention_method(self._steps.attention):
            yield

    @abstractmethod
    def _end(self, microbatch: int, part: Mapping[str, Any], run: Callable[[], Any]) -> list[Tensor]:
        """Runs the last stage, and gives what is to be differentiated."""


class Evaluation(_Passes):
    """A forward whose result is the model's output."""

    def __init__(self, steps: "Steps", batch: Batch) -> None:
        super().__init__(steps, batch, steps.own_forward)  # the model's hooks have run already
        self.output: Any = None

    def _end(self, microbatch: int, part: Mapping[str, Any], run: Callable[[], Any]) -> list[Tensor]:
        self.output = map_leaves(_for_the_caller, run())
        return []


class Training(_Passes):
    """Forwards that end in a weighted loss."""

    def __init__(self, steps: "Steps", batch: Batch, loss_fn: LossFn | None, weight_fn: WeightFn | None) -> None:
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


def _shard(_: Path, value: Any) -> Any:
    return value._local if isinstance(value, DTensor) else value


def _for_the_caller(_: Path, value: Any) -> Any:
    """Where a loss may yet be computed from it, an output stays cut, which saves gathering the logits."""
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
