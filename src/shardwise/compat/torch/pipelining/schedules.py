"""Stands for `torch.distributed.pipelining.schedules`. Each class names a schedule for the one executor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardwise.collectives.objects import exchange_values
from shardwise.compat.torch.pipelining.gradients import needs_whole_backward, reduced_once
from shardwise.compat.torch.pipelining.stage import PipelineStage
from shardwise.compat.torch.pipelining.work import Step, in_order
from shardwise.pipelining import Schedule, make_schedule
from shardwise.pipelining.executor import Executor
from shardwise.runtime.world import current

__all__ = [
    "PipelineScheduleMulti",
    "PipelineScheduleSingle",
    "Schedule1F1B",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "get_schedule_class",
]

LossFn = Callable[..., Tensor] | None


class _PipelineSchedule:
    """`pipeline_order` has each rank's actions. It is read at the first step, so a subclass may write its own."""

    _name: ClassVar[str | None] = None

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFn,
        specs: tuple[Any, Any, Any],
        scale_grads: bool,
    ) -> None:
        if not isinstance(stages, Sequence) or not stages or not all(isinstance(s, PipelineStage) for s in stages):
            wanted = "one" if isinstance(self, PipelineScheduleSingle) else "a list of this rank's"
            raise TypeError(f"{type(self).__name__} takes {wanted} PipelineStage of {__package__}.")
        if hasattr(self, "_step_microbatches"):
            raise NotImplementedError("Nothing calls _step_microbatches. Write the schedule's pipeline_order instead.")
        self._stages, self._n_microbatches, self._loss_fn, self._specs = list(stages), n_microbatches, loss_fn, specs
        self._num_stages, self.pp_group_size = stages[0].num_stages, stages[0].group_size
        self.rank, self.scale_grads = stages[0].group_rank, scale_grads
        self.pipeline_order: dict[int, list[Any]] = {}
        self._executors: dict[bool, Executor] = {}
        if self._name is not None:
            schedule = make_schedule(self._name, self.pp_group_size, n_microbatches, len(stages))
            self._check_stages(schedule)
            self.pipeline_order = dict(enumerate(map(list, schedule.actions)))

    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Any] | None = None,
        return_outputs: bool = True,
        loss_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs a batch in microbatches, and with a `loss_fn` also backward. Every rank of the group calls it.

        The first stage takes `args`, and every stage `kwargs`. The last calls `loss_fn(output, target, **loss_kwargs)`
        on each microbatch, puts the results in `losses`, and returns the merged outputs. Other ranks return None.
        """
        if self._loss_fn is not None and not torch.is_grad_enabled():
            raise RuntimeError("A schedule with a loss_fn runs backward in step(), but gradients are off. Use eval().")
        return self._run(self._loss_fn is not None, args, target, losses, return_outputs, loss_kwargs, kwargs)

    def eval(
        self,
        *args: Any,
        target: Any = None,
        losses: list[Any] | None = None,
        return_outputs: bool = True,
        loss_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """`step` without backward."""
        return self._run(False, args, target, losses, return_outputs, loss_kwargs, kwargs)

    def _run(
        self,
        backward: bool,
        args: Sequence[Any],
        target: Any,
        losses: list[Any] | None,
        return_outputs: bool,
        loss_kwargs: Mapping[str, Any] | None,
        kwargs: Mapping[str, Any],
    ) -> Any:
        if losses is not None and not isinstance(losses, list):
            raise TypeError(f"losses is a list to fill, not a {type(losses).__name__}.")
        executor = self._executor(backward)
        for stage in self._stages:
            stage.clear_runtime_states()
            stage.has_backward = backward
        stages = {stage.stage_index: stage for stage in self._stages}
        loss_fn = None if self._loss_fn is None else functools.partial(self._loss_fn, **loss_kwargs or {})
        # Scaling the loss, and not `.grad`, leaves the gradients of earlier steps as they are.
        scale = (1 / self._n_microbatches if self.scale_grads else 1) if backward else None
        step = Step(stages, self._n_microbatches, args, kwargs, target, self._specs[:2], loss_fn, scale, return_outputs)
        if backward:
            with reduced_once(self._stages, executor.schedule) as weights:
                executor.run(step, weights)
        else:
            executor.run(step)
        last = stages.get(self._num_stages - 1)
        if last is None:
            return None
        if losses is not None:
            losses[:] = in_order(step.losses)
        last.output_chunks += in_order(step.outputs)
        return step.merged_outputs(self._specs[2]) if return_outputs else None

    def _executor(self, backward: bool) -> Executor:
        if backward not in self._executors:
            members = self._stages[0]._members
            self._executors[backward] = Executor(
                self._agreed_schedule(backward),
                members,
                sends_block=torch.device(self._stages[0].device).type != "cpu",
                forward_only=not backward,
                alone=members.size == current().size,
            )
        return self._executors[backward]

    def _agreed_schedule(self, backward: bool) -> Schedule:
        rows = [" ".join(map(str, filter(None, row))) for _, row in sorted(self.pipeline_order.items())]
        if not rows:
            raise NotImplementedError(f"{type(self).__name__} has no actions. Fill pipeline_order, or use a subclass.")
        schedule = Schedule.parse("\n".join(rows))
        self._check_stages(schedule)
        own = (type(self).__name__, self._n_microbatches, "backward" if backward else "no backward")
        whole = any(map(needs_whole_backward, self._stages))
        answers = exchange_values(self._stages[0]._members, (own, rows, whole), "schedule")
        if any(answer[:2] != (own, rows) for answer in answers):
            raise ValueError(
                f"The ranks' schedules differ: {[answer[0] for answer in answers]}. Give every rank the same actions, "
                "n_microbatches and loss_fn, and call step() or eval() on all."
            )
        if not any(answer[2] for answer in answers):
            return schedule
        return Schedule(
            [each._replace(kind=each.kind.replace("I", "B")) for each in row if each.kind != "W"]
            for row in schedule.actions
        )

    def _check_stages(self, schedule: Schedule) -> None:
        has = (schedule.ranks, schedule.stages, schedule.microbatches, list(schedule.stages_of(self.rank)))
        given = (
            self.pp_group_size,
            self._num_stages,
            self._n_microbatches,
            sorted(s.stage_index for s in self._stages),
        )
        if has != given:
            text = "{} ranks, {} stages and {} microbatches, with the stages {} here"
            raise ValueError(
                f"This {type(self).__name__} runs {text.format(*has)}, but is given {text.format(*given)}."
            )
        self.stage_index_to_group_rank = {stage: schedule.rank_of(stage) for stage in range(schedule.stages)}
        for stage in self._stages:
            stage.stage_index_to_group_rank = self.stage_index_to_group_rank

    def _load_csv(self, filename: str) -> None:
        """Takes the actions from a file with a line for each rank. PyTorch has no public way to do that."""
        self.pipeline_order = dict(enumerate(map(list, Schedule.parse(Path(filename).read_text()).actions)))
        self._executors.clear()


class PipelineScheduleSingle(_PipelineSchedule):
    """The base of the schedules with one stage on each rank. `scale_grads` averages over the microbatches."""

    def __init__(
        self,
        stage: PipelineStage,
        n_microbatches: int,
        loss_fn: LossFn = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
    ) -> None:
        specs = (args_chunk_spec, kwargs_chunk_spec, output_merge_spec)
        super().__init__([stage], n_microbatches, loss_fn, specs, scale_grads)
        self._stage = stage


class PipelineScheduleMulti(_PipelineSchedule):
    """The base of the schedules with a list of stages on each rank. `scale_grads` averages over the microbatches."""

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFn = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        use_full_backward: bool | None = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
    ) -> None:
        specs = (args_chunk_spec, kwargs_chunk_spec, output_merge_spec)
        super().__init__(stages, n_microbatches, loss_fn, specs, scale_grads)


class _NamedMulti(PipelineScheduleMulti):
    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFn = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
    ) -> None:
        specs = (args_chunk_spec, kwargs_chunk_spec, output_merge_spec)
        super().__init__(stages, n_microbatches, loss_fn, *specs, scale_grads=scale_grads)


class ScheduleGPipe(PipelineScheduleSingle):
    """Every forward, and then every backward."""

    _name = "gpipe"


class Schedule1F1B(PipelineScheduleSingle):
    """One forward and one backward in turn, once the pipeline is full."""

    _name = "1f1b"


class ScheduleLoopedBFS(PipelineScheduleMulti):
    """GPipe in which rank r has the stages r, r + ranks, and so on."""

    _name = "looped-bfs"

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFn = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
    ) -> None:
        super().__init__(stages, n_microbatches, loss_fn, output_merge_spec=output_merge_spec, scale_grads=scale_grads)


class ScheduleInterleaved1F1B(_NamedMulti):
    """1F1B in which rank r has the stages r, r + ranks, and so on."""

    _name = "interleaved-1f1b"


class ScheduleInterleavedZeroBubble(_NamedMulti):
    """Interleaved 1F1B in which weight gradients fill the bubble."""

    _name = "interleaved-zero-bubble"


class ScheduleZBVZeroBubble(_NamedMulti):
    """ZB-V: rank r has the stages r and 2 * ranks - 1 - r."""

    _name = "zbv"


class ScheduleDualPipeV(_NamedMulti):
    """DualPipeV: rank r has the stages r and 2 * ranks - 1 - r."""

    _name = "dualpipe-v"


def get_schedule_class(schedule_name: str) -> type[_PipelineSchedule]:
    """The class of a name such as "1F1B" or "PipelineScheduleMulti", in any case."""
    known = {name.removeprefix("Schedule"): globals()[name] for name in __all__ if "Schedule" in name}
    for name, cls in known.items():
        if name.lower() == schedule_name.lower():
            return cls
    raise ValueError(f"There is no schedule called {schedule_name!r}. Choose one of {', '.join(known)}.")
