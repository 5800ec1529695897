"""A training step on each axis beside PyTorch's own tool for it, on 2 ranks with one thread each."""

import gc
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
    losses = [sw.collectives.all_reduce(torch.stack(each.losses))[:same_steps] for each in trainers.values()]
    for other in losses[1:]:
        torch.testing.assert_close(other, losses[0], rtol=1e-3, atol=0)
    gc.collect()
    return seconds


def measure(rank, work, meshes, cores):
    torch.set_num_threads(1)
    build, lengths, rounds, peer_runs = WORK[work]
    rows = []
    for mesh in meshes:
        options = {"microbatches": workloads.MICROBATCHES} if mesh == "pp=2" else {}
        plain, one_thread = alone(build(), 1, cores)
        trainers = {"one thread": plain, "ours": workloads.ours(build(), mesh, **options)}
        peer = PEERS[mesh][0] if mesh in peer_runs else "one thread"
        if peer != "one thread":
            trainers[peer] = PEERS[mesh][1](build())
        if work == "llama":
            trainers["fused"] = (
                alone(build(), 1, cores)[0] if peer == "one thread" else PEERS[mesh][1](build())
            ).fused()
        if (work, mesh) == ("llama", "dp=2"):
            trainers["bare"] = workloads.bare_data_parallel(build())
        untied = peer == "Schedule1F1B" and work == "distilgpt2"  # so only its first loss can be the same
        seconds = race(trainers, {"one thread": one_thread}, lengths, rounds, 1 if untied else None)
        if "bare" in seconds and rank == 0:
            print(f"{work}: bare data parallelism is {seconds[peer] / seconds['bare']:.2f}x {peer}", flush=True)
        times = {"ours, ms": seconds["ours"] * 1e3, "peer": peer, "peer, ms": seconds[peer] * 1e3}
        ratios = {
            "peer / ours": seconds[peer] / seconds["ours"],
            "with fused=True": seconds["fused"] / seconds["ours"] if "fused" in seconds else None,
            "half of one thread, ms": seconds["one thread"] * 500,
        }
        rows.append({"work": work, "mesh": mesh, **times, **ratios})
    plain, two_threads = alone(build(), 2, cores)
    return rows, race({"two threads": plain}, {"two threads": two_threads}, lengths, rounds)["two threads"]


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    options.add_argument("--mesh", nargs="+", choices=MESHES, default=MESHES)
    chosen, found = options.parse_args(), []
    for work in chosen.work:
        rows, two_threads = sw.launch(measure, (work, chosen.mesh, os.sched_getaffinity(0)), ranks=2)[0]
        print(f"{work}: one process with two threads takes {two_threads * 1e3:.0f} ms", flush=True)
        found += rows
    report(found, chosen.json)
