"""How set-up and planning grow with the layers and the ranks. All ranks are simulated, so their CPU times add up."""

import statistics
import time

import torch
import workloads
from timing import parser, report

import shardwise as sw

ROUNDS = 3


def seconds(mesh, ranks, layers):
    """Of `parallelize`, and of the first step, in which every op is planned, over all ranks."""
    models = [workloads.llama(layers, width=32) for _ in range(ranks)]
    ids = torch.randint(2048, (32, 4), generator=torch.Generator().manual_seed(0))

    def body(rank):
        marks = []

        def mark():
            sw.collectives.barrier()
            marks.append(time.process_time())

        mark()
        model = sw.parallelize(models[rank], sw.make_mesh(mesh))
        mark()
        model.forward_backward({"input_ids": ids, "labels": ids})
        mark()
        return marks[1] - marks[0], marks[2] - marks[1]

    return sw.simulate(body, ranks=ranks)[0]


def row(grown, factor, small, large):
    rounds = [(*seconds(*small), *seconds(*large)) for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    before, after = medians[:2], medians[2:]
    return {
        "grown": grown,
        "by": factor,
        "set-up, s": f"{before[0]:.2f} to {after[0]:.2f}",
        "set-up grew by": after[0] / before[0],
        "first step, s": f"{before[1]:.2f} to {after[1]:.2f}",
        "first step grew by": after[1] / before[1],
    }


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    torch.set_num_threads(1)
    every = "pp=2,fsdp=2,tp=2"
    seconds(every, 8, 2)  # imports
    rows = [
        row(f"layers, 4 to 40, on {every}", 10, (every, 8, 4), (every, 8, 40)),
        row("ranks, 8 to 64, adding dp=8", 8, (every, 8, 4), (f"{every},dp=8", 64, 4)),
    ]
    report(rows, options.json)
