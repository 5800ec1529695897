"""How long a checkpoint holds training up, in the foreground and in the background, on fsdp=2."""

import statistics
import tempfile
import time

import torch
from timing import parser, report
from torch import nn

import shardwise as sw

LAYERS, WIDTH, ROUNDS = 10, 2048, 5


def measure(rank, folder):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = sw.parallelize(model, sw.make_mesh(fsdp=2))
    optimizer = torch.optim.AdamW(model.parameters())
    model.forward_backward({"input": torch.ones(2, WIDTH)}, loss_fn=lambda output, _: output.square().mean())
    optimizer.step()
    seconds = {False: [], True: []}
    for _ in range(ROUNDS):
        for background, found in seconds.items():
            sw.collectives.barrier()
            start = time.perf_counter()
            saving = sw.save(folder, model, optimizer, background=background)
            found.append(time.perf_counter() - start)
            if background:
                saving.wait()
    return [statistics.median(found) for found in seconds.values()]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ordinary, background = map(max, zip(*sw.launch(measure, (folder,), ranks=2), strict=True))
    megabytes = 3 * 4 * LAYERS * WIDTH * (WIDTH + 1) // 10**6
    row = {"MB": megabytes, "ordinary, s": ordinary, "background, s": background, "ratio": background / ordinary}
    report([row], options.json)
