"""A training step on each axis beside PyTorch's own tool for it, on 2 ranks with one thread each."""

import itertools
import os

import torch
import workloads
from timing import alternating, parser, report

import shardwise as sw

PEERS = {
    "dp=2": ("DistributedDataParallel", workloads.ddp),
    "fsdp=2": ("fully_shard", workloads.fully_shard),
    "tp=2": ("parallelize_module", workloads.parallelize_module),
    "pp=2": ("Schedule1F1B", workloads.schedule_1f1b),
}
# The model, the lengths of its batches, the rounds, and the meshes on which the peer can run it.
WORK = {
    "llama": (workloads.llama, [64], 41, ["dp=2", "fsdp=2", "tp=2", "pp=2"]),
    "llama-changing": (workloads.llama, range(54, 76), 20, ["dp=2", "fsdp=2", "tp=2"]),
    "distilgpt2": (workloads.distilgpt2, [128], 5, ["dp=2", "fsdp=2", "pp=2"]),
}
MESHES = ["dp=2", "fsdp=2", "tp=2", "pp=2", "sp=2"]


def alone(model, threads, cores):
    """A plain model that only the first rank trains, while the other sleeps."""
    trainer = workloads.ordinary(model, ranks=1)
    step = trainer.forward_backward
    trainer.forward_backward = lambda ids: step(ids) if sw.rank() == 0 else torch.zeros(())

    def with_threads():
        own = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores if threads > 1 else own)
        torch.set_num_threads(threads)
        trainer()
        torch.set_num_threads(1)
        os.sched_setaffinity(0, own)

    return trainer, with_threads


def race(trainers, calls, lengths, rounds, same_steps=None):
    """Times the trainers in turn, and checks that they computed the same losses."""
    for trainer in trainers.values():
        trainer.batches = workloads.batches(lengths)
    seconds = alternating(trainers | calls, rounds, warmup=1 if rounds < 10 else 2)
    losses = {name: sw.collectives.all_reduce(torch.stack(each.losses)) for name, each in trainers.items()}
    for name, found in losses.items():
        steps = slice(None if name == "ours" else same_steps)
        torch.testing.assert_close(found[steps], losses["one thread"][steps], rtol=1e-4, atol=0)
    return seconds


def check_weights(ours, plain, initial):
    """Adam makes much of the rounding in a gradient near zero, so this compares the whole model's change."""
    found, expected, before = ours.full_state_dict(), plain.state_dict(), initial.state_dict()
    if sw.rank() == 0:
        error, change = (sum((each[key] - expected[key]).square().sum() for key in found) for each in (found, before))
        assert error <= 1e-4 * change, f"the weights are off by {(error / change).sqrt():.1e} of their change"


def measure(rank, work, mesh, cores):
    torch.set_num_threads(1)
    build, lengths, rounds, peer_runs = WORK[work]
    options = {"microbatches": workloads.MICROBATCHES} if mesh == "pp=2" else {}
    models, trainers, calls = {"one thread": build(), "ours": build()}, {}, {}
    trainers["one thread"], calls["one thread"] = alone(models["one thread"], 1, cores)
    trainers["ours"] = workloads.ours(models["ours"], mesh, **options)
    peer, make_peer = PEERS[mesh] if mesh in peer_runs else ("one thread", lambda model: alone(model, 1, cores)[0])
    if mesh in peer_runs:
        trainers[peer] = make_peer(build())
    if work == "llama":
        trainers["fused"] = make_peer(build()).fused()
    if (work, mesh) == ("llama", "dp=2"):
        trainers["bare"] = workloads.bare_data_parallel(build())
    if mesh == "sp=2":  # which has the fewest contenders
        trainers["two threads"], calls["two threads"] = alone(build(), 2, cores)
    untied = peer == "Schedule1F1B" and work == "distilgpt2"  # so only its first loss can be the same
    seconds = race(trainers, calls, lengths, rounds, 1 if untied else None)
    check_weights(models["ours"], models["one thread"], build())
    return {
        "work": work,
        "mesh": mesh,
        "ours, ms": seconds["ours"] * 1e3,
        "peer": peer,
        "peer, ms": seconds[peer] * 1e3,
        "peer / ours": seconds[peer] / seconds["ours"],
        "fused peer / ours": seconds["fused"] / seconds["ours"] if "fused" in seconds else None,
        "half of one thread, ms": seconds["one thread"] * 500,
        "two threads, ms": seconds["two threads"] * 1e3 if "two threads" in seconds else None,
        "peer / bare": seconds[peer] / seconds["bare"] if "bare" in seconds else None,
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    options.add_argument("--mesh", nargs="+", choices=MESHES, default=MESHES)
    chosen, cores = options.parse_args(), os.sched_getaffinity(0)
    cases = itertools.product(chosen.work, chosen.mesh)
    report([sw.launch(measure, (*case, cores), ranks=2)[0] for case in cases], chosen.json)
