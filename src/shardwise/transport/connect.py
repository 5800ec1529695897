"""The fabric of a job whose ranks are processes."""

import pickle

import torch
import torch.distributed as dist

from shardwise.transport import job as jobs
from shardwise.transport.channel import Channel
from shardwise.transport.gpus import AnyDeviceGroup, Gpus
from shardwise.transport.group import Fabric, Group
from shardwise.transport.job import DEFAULT_TIMEOUT, Job
from shardwise.transport.nccl import Communicators
from shardwise.transport.planned import PlannedGroup
from shardwise.transport.recovery import Members, Notice, Recovery


def connect(timeout: float | None, device: torch.device) -> Fabric:
    """Every rank calls this once torch.distributed is initialised. `timeout` is the longest wait for a peer."""
    job, world = jobs.shared(), dist.group.WORLD
    assert world is not None
    if job is None:
        job = Job(world.get_group_store(), range(dist.get_world_size()), dist.get_rank())
        jobs.share(job, world)
    return ProcessFabric(job, DEFAULT_TIMEOUT if timeout is None else timeout, device)


class ProcessFabric(Fabric):
    def __init__(self, job: Job, timeout: float, device: torch.device) -> None:
        super().__init__(job.rank, len(job.ranks))
        self.logs = job.logs  # the torch.distributed backend's calls are recorded too
        self._job = job
        self._timeout = timeout
        self._name = job.name_for("fabric")
        self._closed = False
        self._cpu_groups: dict[tuple[int, ...], PlannedGroup] = {}
        store = dist.PrefixStore(self._name, job.store)
        self._gpus, self._communicators = Gpus(store, job.rank, device), Communicators(store, job.rank, timeout)
        self.recovery = ProcessRecovery(self, job, self._name)
        job.users += 1

    def _make_group(self, ranks: tuple[int, ...]) -> Group:
        cpu = self._cpu_groups[ranks] = PlannedGroup(self, self.channel(ranks))
        checks = self._job.checks(ranks)
        group = AnyDeviceGroup(cpu, self._gpus, self._communicators, checks) if torch.cuda.is_available() else cpu
        group.compares_calls = checks
        return group

    def channel(self, ranks: tuple[int, ...], epoch: int | None = None) -> Channel:
        """A new end of the channel that the group of `ranks` has in `epoch`, by default the present one."""
        return self._job.channel(
            ranks, (self._name, self.recovery.epoch(ranks) if epoch is None else epoch), self._timeout
        )

    def can_use_nccl(self, ranks: tuple[int, ...]) -> bool:
        return self._gpus.are_distinct(ranks)

    def renew(self, members: Members) -> list[Channel]:
        """Gives the groups among `members` new channels, and returns the old ones."""
        old = []
        for ranks, cpu in list(self._cpu_groups.items()):
            if set(ranks).issubset(members):
                old.append(cpu.channel)
                cpu.channel.retire()
                cpu.use(self.channel(ranks))
        return old

    def leave(self, fate: str) -> None:
        self._job.leave(fate)
        self._communicators.close(lambda ranks, epoch: False)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            failed = jobs.uncaught_error() is not None
            try:
                self._job.release()  # first, so that no peer waits for this rank while it waits for its GPU
            finally:
                self._communicators.close(lambda ranks, epoch: not failed and epoch == self.recovery.epoch(ranks))


class ProcessRecovery(Recovery):
    """Notices are posted on the board that all of a block's members can read."""

    def __init__(self, fabric: ProcessFabric, job: Job, name: str) -> None:
        super().__init__(job.rank)
        self._fabric, self._job, self._name = fabric, job, name
        self._retired: dict[Members, dict[tuple[tuple[int, ...], int], Channel]] = {}  # by their ranks and epoch
        for ranks in ([job.rank], job.ranks):
            job.link(ranks).watch.interruption = self.interruption

    def post(self, members: Members, notice: Notice) -> None:
        self._job.link(members).watch.notify((self._name, members), notice)

    def notices(self, members: Members, fresh: bool) -> list[Notice]:
        board, peers = self._job.link(members).watch.board, [rank for rank in members if rank != self.rank]
        if fresh:
            board.refresh(peers)
        return [notice for rank in peers if (notice := board.read(rank).notices.get((self._name, members)))]

    def renew(self, members: Members) -> None:
        old = self._fabric.renew(members)
        self._retired[members] = {(each.route.ranks, self.epoch(each.route.ranks) - 1): each for each in old}

    def sweep(self, members: Members) -> None:
        retired = self._retired[members]
        own = {key: channel.leftovers() for key, channel in retired.items()}
        answers = self._fabric.group(members).exchange(pickle.dumps(own), "recovery from a failed step")
        told = dict(zip(members, map(pickle.loads, answers), strict=True))
        # A peer may have made calls on a group that this rank had not come to use.
        for key in {key for each in told.values() for key in each if self.rank in key[0]}:
            channel = retired.get(key) or self._fabric.channel(*key)
            channel.sweep({rank: each[key] for rank, each in told.items() if key in each})
        del self._retired[members]
