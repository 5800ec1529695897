"""The fabric of a job whose ranks are processes."""

import torch
import torch.distributed as dist

from shardwise.transport import job as jobs
from shardwise.transport.group import Fabric, Group
from shardwise.transport.job import DEFAULT_TIMEOUT, Job
from shardwise.transport.planned import PlannedGroup


def connect(timeout: float | None) -> Fabric:
    """Every rank calls this once torch.distributed is initialised. `timeout` is the longest wait for a peer."""
    job, world = jobs.shared(), dist.group.WORLD
    assert world is not None
    if job is None:
        job = Job(world.get_group_store(), range(dist.get_world_size()), dist.get_rank())
        jobs.share(job, world)
    return ProcessFabric(job, DEFAULT_TIMEOUT if timeout is None else timeout)


class ProcessFabric(Fabric):
    def __init__(self, job: Job, timeout: float) -> None:
        super().__init__(job.rank, len(job.ranks))
        self.logs = job.logs  # the torch.distributed backend's calls are recorded too
        self._job = job
        self._timeout = timeout
        self._name = job.name_for("fabric")
        self._closed = False
        job.users += 1

    def _make_group(self, ranks: tuple[int, ...]) -> Group:
        group = PlannedGroup(self, self._job.channel(ranks, self._name, self._timeout))
        if not torch.cuda.is_available():
            return group
        from shardwise.transport.nccl import AnyDeviceGroup, nccl_maker

        maker = nccl_maker(self._job.store, self._name, ranks, self.rank, self._timeout)
        return AnyDeviceGroup(group, maker, self._job.checks(ranks))

    def leave(self, fate: str) -> None:
        self._job.leave(fate)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._job.release()
