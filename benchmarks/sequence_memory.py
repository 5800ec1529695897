"""Activation memory per rank for one unpadded sequence on sp=4, beside that of one rank alone. Needs Linux."""

import os
import re
from pathlib import Path

import torch
import workloads
from timing import parser, report

import shardwise as sw

RANKS = 4


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def measure(rank, method, length, layers):
    """The loss, and by how much a forward and backward raise the process's resident memory at their peak."""
    torch.set_num_threads(1)
    model = workloads.llama(layers)
    if method is not None:
        model = sw.parallelize(model, sw.make_mesh(sp=RANKS), attention=method)
    tokens = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))

    def step(ids):
        loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        loss.backward()
        return loss.item()

    step(tokens[:, :256])  # makes the gradients and loads the kernels, which are no activations
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident_mib("VmRSS")
    return step(tokens), resident_mib("VmHWM") - before


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--length", type=int, default=8192)
    options.add_argument("--layers", type=int, default=4)
    chosen = options.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed tensors go back to the system, so live ones are counted
    [(expected, alone)] = sw.launch(measure, (None, chosen.length, chosen.layers), ranks=1)
    rows = []
    for method in ("ulysses", "ring"):
        losses, peaks = zip(*sw.launch(measure, (method, chosen.length, chosen.layers), ranks=RANKS), strict=True)
        torch.testing.assert_close(losses[0], expected, rtol=1e-4, atol=0)
        sizes = {"one rank, MiB": alone, f"largest of sp={RANKS}, MiB": max(peaks), "ratio": max(peaks) / alone}
        rows.append({"tokens": chosen.length, "attention": method, **sizes})
    report(rows, chosen.json)
