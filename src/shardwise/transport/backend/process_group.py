"""The process group behind `init_process_group("shardwise")`. Its method names are PyTorch's."""

# PyTorch declares each method as several overloads, which one Python method serves.
# mypy: disable-error-code="override, assignment"

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import ProcessGroupBase
from shardwise._torch.patches import admit_to_monitored_barrier
from shardwise.transport import BACKEND_NAME, plans
from shardwise.transport import job as jobs
from shardwise.transport.backend import plans as list_plans
from shardwise.transport.backend.operands import op_of, overwrite, pack_sparse, single, stage, sum_sparse
from shardwise.transport.backend.work import Done, Work
from shardwise.transport.group import Event
from shardwise.transport.job import Job
from shardwise.transport.plans import Plan, specs

Tensors = Sequence[Tensor]


def create(options: Any) -> "ProcessGroup":
    """Only the members call it. They synchronize here only if no job spans them yet."""
    admit_to_monitored_barrier(ProcessGroupBase)
    is_world = not options.global_ranks_in_group
    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    job = (None if is_world else jobs.shared()) or Job(options.store, ranks, ranks[options.group_rank])
    group = ProcessGroup(job, options.store, ranks, options.group_id, options.timeout)
    if is_world:
        jobs.share(job, group)
    return group


class ProcessGroup(ProcessGroupBase):
    """A call with `opts.asyncOp` set never waits for a peer. Without it, most calls end before they return."""

    def __init__(self, job: Job, store: dist.Store, ranks: tuple[int, ...], name: str, timeout: timedelta) -> None:
        super().__init__(store, ranks.index(job.rank), len(ranks))
        self._job: Job | None = job
        self._logs = job.logs if len(ranks) > 1 else []
        self._channel = job.channel(ranks, job.name_for(f"backend/{name}"), timeout.total_seconds())
        self._route, self._repeat_on_channel = self._channel.route, self._channel.repeat
        job.users += 1

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._channel.timeout = timeout.total_seconds()

    def calls_made(self) -> int:
        return self._channel.calls

    def shutdown(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.release()

    def abort(self) -> None:
        self._channel.abort()
        self.shutdown()

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor, opts = single(tensors), op if opts is None else opts
        key = ("all_reduce", op_of(opts))
        if work := self._repeat(key, tensor, tensor, opts):
            return work
        if tensor.is_sparse:
            return self._sparse_allreduce(tensor, key[1])
        return self.allreduce_coalesced([tensor], opts, key)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None, key: object = None) -> Work:
        op, then = self._op(opts, tensors)
        operands = specs(tensors)
        plan = plans.all_reduce(self._route, operands, operands, op, 1.0, None)
        return self._launch(plan, (*tensors, *tensors), tensors, opts, then, key=key)

    def _sparse_allreduce(self, tensor: Tensor, op: str) -> Work:
        if op != "sum":
            raise ValueError(f"Sparse tensors can only be summed, so all_reduce cannot take their {op}.")
        start, data, index = time.perf_counter(), pack_sparse(tensor), self._route.index
        note = f"a sparse {tensor.dtype}{list(tensor.shape)} of {tensor.sparse_dim()} sparse dims"
        plan = plans.exchange(self._route, len(data), "all_reduce", note)
        pending = self._channel.start(plan, (data,))
        self._log(plan, start)

        def finish() -> None:
            assert pending is not None
            overwrite(tensor, sum_sparse(tensor, [*pending.received[:index], data, *pending.received[index:]]))

        return Work(pending, [tensor], finish)

    def reduce(self, tensors: Any, opts: Any) -> Work:
        tensor, root = single(tensors), self._root(opts)
        outputs = [tensor] if root == self._route.index else []
        op, then = self._op(opts, outputs, [tensor])
        return self._launch(list_plans.reduce(self._route, *specs([tensor]), op, root), [tensor], outputs, opts, then)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        out, xs = single(outputs), inputs if isinstance(outputs, Tensor) else single(inputs)
        op, then = self._op(opts, [out])
        plan = list_plans.reduce_scatter(self._route, specs(xs), *specs([out]), op)
        return self._launch(plan, (*xs, out), [out], opts, then)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        key = ("reduce_scatter", op_of(opts))
        work = self._repeat(key, input, output, opts)
        return work or self.reduce_scatter_single_coalesced([output], [input], opts, key)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None, key: object = None
    ) -> Work:
        op, then = self._op(opts, outputs)
        counts = tuple([(out.numel(),) * self._route.size for out in outputs])
        plan = plans.reduce_scatter(self._route, specs(inputs), specs(outputs), counts, op, 1.0, None)
        return self._launch(plan, (*inputs, *outputs), outputs, opts, then, key=key)

    def _op(self, opts: Any, outputs: Tensors, inputs: Tensors = ()) -> tuple[str, Callable[[], None] | None]:
        """The op to plan for, and what is left to do afterwards: an average of integers is rounded towards zero."""
        op = op_of(opts)
        if op != "avg" or all(x.is_floating_point() or x.is_complex() for x in (*outputs, *inputs)):
            return op, None

        def divide() -> None:
            for out in outputs:
                rounding = None if out.is_floating_point() or out.is_complex() else "trunc"
                overwrite(out, out.detach().div(self._route.size, rounding_mode=rounding))

        return "sum", divide

    # Moves

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensor, root = single(tensors), self._root(root if opts is None else opts)
        plan = plans.broadcast(self._route, specs([tensor]), root, None)
        return self._launch(plan, [tensor], [] if root == self._route.index else [tensor], opts, results=[tensor])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outs = outputs if isinstance(inputs, Tensor) else single(outputs)
        return self.allgather_coalesced([[out] for out in outs], [single(inputs)], opts)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        if any(len(outs) != len(input_list) for outs in output_lists):
            raise ValueError(
                f"Each rank's list of outputs must hold {len(input_list)} tensors, as the input list does."
            )
        outs = [out for each in output_lists for out in each]
        plan = list_plans.all_gather(self._route, specs(input_list), specs(outs))
        return self._launch(plan, (*input_list, *outs), outs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        work = self._repeat("all_gather", input, output, opts)
        return work or self.all_gather_single_coalesced([output], [input], opts, "all_gather")

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None, key: object = None
    ) -> Work:
        plan = list_plans.all_gather_single(self._route, specs(inputs), specs(outputs))
        return self._launch(plan, (*inputs, *outputs), outputs, opts, key=key)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        outs = outputs if isinstance(inputs, Tensor) or not outputs else single(outputs)
        return self._deal("gather", [single(inputs)], outs, opts, self._root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        xs = inputs if isinstance(outputs, Tensor) or not inputs else single(inputs)
        return self._deal("scatter", xs, [single(outputs)], opts, self._root(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._deal("all_to_all", inputs, outputs, opts, None)

    def _deal(self, name: str, xs: Tensors, outs: Tensors, opts: Any, root: int | None) -> Work:
        plan = list_plans.deal(self._route, name, specs(xs), specs(outs), root)
        return self._launch(plan, (*xs, *outs), outs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int], opts: Any = None
    ) -> Work:
        sent = tuple(map(int, input_sizes)) if len(input_sizes) else ()
        due = tuple(map(int, output_sizes)) if len(output_sizes) else ()
        key = ("all_to_all", sent, due)
        if work := self._repeat(key, input, output, opts):
            return work
        plan = list_plans.all_to_all_single(self._route, *specs((input, output)), sent, due)
        if sent != due and input.data_ptr() == output.data_ptr():  # a share would be overwritten before it is sent
            input = input.detach().clone()
        return self._launch(plan, (input, output), [output], opts, key=key)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        work = self._launch(plans.barrier(self._route, None), (), (), None)
        timeout = getattr(opts, "timeout", opts)
        if timeout is not None and timeout > timedelta(0):
            work.timeout = timeout.total_seconds()
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every call here names the ranks that it waits for, so this is a barrier with a timeout."""
        self.barrier().wait(None if timeout is None else max(timeout, timedelta(microseconds=1)))

    # Messages

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message("send", single(tensors), self._member(dstRank, "destination"), tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message("recv", single(tensors), self._member(srcRank, "source"), tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message("recv", single(tensors), None, tag)

    def _message(self, kind: Any, tensor: Tensor, peer: int | None, tag: int) -> Work:
        [spec] = operand = specs([tensor])
        plan = plans.message(self._route, kind, operand, peer, repr(list_plans.outline(spec)))
        outputs = [tensor] if kind == "recv" else []
        return self._launch(plan, [tensor], outputs, None, results=[tensor], tag=tag)

    # What all calls share

    def _root(self, opts: Any) -> int:
        return self._member(getattr(opts, "rootRank", opts), "root")

    def _member(self, index: int, role: str) -> int:
        if not 0 <= index < self._route.size:
            raise ValueError(f"The {role} is {index}, but this group's ranks count from 0 to {self._route.size - 1}.")
        return index

    def _log(self, plan: Plan, start: float) -> None:
        for events in self._logs:
            name = plan.call.name if plan.kind == "collective" else plan.kind
            events.append(Event(name, plan.nbytes, self._channel.transport, time.perf_counter() - start, start))

    def _repeat(self, key: object, x: Tensor, out: Tensor, opts: Any) -> Work | None:
        """The short way, for a call like one that `_launch` has made under `key`."""
        if self._job is None or getattr(opts, "asyncOp", True) or not self._repeat_on_channel(key, x, out):
            return None
        work = Done()
        work._results = (out,)
        return work

    def _launch(
        self,
        plan: Plan,
        tensors: Tensors,
        outputs: Tensors,
        opts: Any,
        then: Callable[[], None] | None = None,
        *,
        results: Tensors | None = None,
        tag: int = 0,
        key: object = None,
    ) -> Work:
        """`tensors` are the plan's operands, and `outputs` those among them that it writes."""
        if self._job is None:
            raise ValueError("This process group has been destroyed.")
        start = time.perf_counter()
        operands, write_back = stage(tensors, outputs)
        begin = self._channel.start if getattr(opts, "asyncOp", True) else self._channel.run
        pending = begin(plan, operands, tag)
        if key is not None and then is None:
            self._channel.remember(key, operands[0], operands[1], plan)
        self._log(plan, start)

        def finish() -> None:
            for step in filter(None, (write_back, then)):
                step()

        source = plan.phases[0].receives[0][0] if plan.kind == "recv" else None
        work = Work(pending, results or outputs or tensors, (write_back or then) and finish, source)
        if self.batch is not None:
            self.batch.append(work)
        return work
