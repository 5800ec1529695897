"""Each pipeline schedule's step time, and its measured bubble beside the predicted one, on 2 ranks."""

import statistics
import time

import torch
import workloads
from timing import alternating, parser, report

import shardwise as sw
from shardwise.pipelining import make_schedule

NAMES = [
    "gpipe",
    "1f1b",
    "interleaved-1f1b",
    "looped-bfs",
    "zero-bubble",
    "interleaved-zero-bubble",
    "zbv",
    "dualpipe-v",
]


def watched(trainer, shares):
    """Notes the share of each forward_backward that this rank spent in communication calls."""
    inner = trainer.forward_backward

    def forward_backward(ids):
        start = time.perf_counter()
        with sw.record() as log:
            loss = inner(ids)
        shares.append(sum(call.seconds for call in log) / (time.perf_counter() - start))
        return loss

    trainer.forward_backward, trainer.batches = forward_backward, workloads.batches([64])
    return trainer


def measure(rank):
    torch.set_num_threads(1)
    shares = {name: [] for name in NAMES}
    trainers = {
        name: watched(workloads.ours(workloads.llama(8), "pp=2", schedule=name, microbatches=4), shares[name])
        for name in NAMES
    }
    seconds = alternating(trainers, rounds=9)
    for trainer in trainers.values():
        torch.testing.assert_close(trainer.losses, trainers["1f1b"].losses, rtol=1e-3, atol=0)
    return [
        {
            "schedule": name,
            "step, ms": seconds[name] * 1e3,
            "bubble, measured": statistics.mean(sw.collectives.all_gather_object(statistics.median(shares[name]))),
            "predicted": make_schedule(name, 2, 4).idle_fraction,
        }
        for name in NAMES
    ]


if __name__ == "__main__":
    report(sw.launch(measure, ranks=2)[0], parser(__doc__).parse_args().json)
