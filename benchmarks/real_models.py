"""A step of a pretrained model on 2 ranks of one thread, beside PyTorch's tools. Both sides have fused AdamW.

Each side has processes of its own, and the peer's are started by PyTorch. The sides take turns, a job at a time. Where
we use oneDNN's products, a third side is ours with PyTorch's own, as on other processors.
"""

import os
import resource
import statistics
import tempfile
import time
from collections import defaultdict

import torch
import torch.distributed as dist
import transformers as hf
import workloads
from timing import parser, report
from torch.distributed import device_mesh, fsdp

import shardwise as sw
from shardwise._torch import onednn
from shardwise.training.multiplications import counting

SAMPLES, LENGTH = 8, 128
CHAT_LENGTHS = [128, 52, 96, 70, 110, 44, 82, 100]  # two thirds of the batch
MODELS = {"SmolLM2-135M": workloads.smollm2, "distilgpt2": workloads.distilgpt2, "mixture": workloads.mixture}
CASES = {  # the model, the batch, the mesh and the peer
    "text": ("SmolLM2-135M", "text", "dp=2", "DDP"),
    "chat": ("SmolLM2-135M", "chat", "dp=2", "DDP"),
    "distilgpt2": ("distilgpt2", "chat", "dp=2", "DDP"),
    "fsdp": ("SmolLM2-135M", "chat", "fsdp=2", "fully_shard"),
    "experts": ("mixture", "text", "ep=2", "fsdp=2"),
}


def batch_of(kind, words):
    """In a chat, the second half of each sample is the targets."""
    ids = torch.randint(words, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(0))
    if kind == "text":
        return {"input_ids": ids, "labels": ids}
    places, lengths = torch.arange(LENGTH), torch.tensor(CHAT_LENGTHS)[:, None]
    labels = ids.masked_fill((places < lengths // 2) | (places >= lengths), -100)
    return {"input_ids": ids, "attention_mask": (places < lengths).long(), "labels": labels}


def timed_steps(model, forward_backward, steps):
    """The losses, and each step's seconds and page faults. The first two warm up."""
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), []
    for _ in range(2 + steps):
        start, faults = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        loss = float(forward_backward())
        optimizer.step()
        optimizer.zero_grad()
        found.append((loss, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults))
    losses, seconds, faults = zip(*found, strict=True)
    return losses, seconds[2:], faults[2:]


def best_rate():
    """Multiplications a second in large square products, while the other core does the same."""
    left, seconds = torch.randn(1536, 1536), []
    for product in [torch.mm, onednn.linear] * 8:
        start = time.perf_counter()
        product(left, left)
        seconds.append(time.perf_counter() - start)
    return 1536**3 / min(seconds)


def ours(rank, name, kind, mesh, steps, with_onednn=True):
    torch.set_num_threads(1)
    onednn.IS_QUICKER &= with_onednn
    model = sw.parallelize(MODELS[name](), sw.make_mesh(mesh))
    batch = batch_of(kind, model.config.vocab_size)
    found = timed_steps(model, lambda: model.forward_backward(batch), steps)
    if not with_onednn:
        return found
    with counting() as count:
        model.forward_backward(batch)
    return *found, count.total / best_rate()


def peer(rank, name, kind, tool, steps, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = MODELS[name]()
    batch = batch_of(kind, model.config.vocab_size)
    if tool == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        for module in (*workloads.blocks_of(model), model):
            fsdp.fully_shard(module, mesh=device_mesh.init_device_mesh("cpu", (2,)))
    own = {key: value.chunk(2)[rank] for key, value in batch.items()}
    targets = (batch["labels"][:, 1:] != -100).sum()

    def forward_backward():
        loss = model(**own, num_items_in_batch=targets / 2).loss
        loss.backward()
        return loss.detach()

    torch.save(timed_steps(model, forward_backward, steps), f"{folder}/{rank}")
    dist.destroy_process_group()


def run_peer(name, kind, tool, steps):
    if "=" in tool:
        return sw.launch(ours, (name, kind, tool, steps), ranks=2)[0][:3]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(peer, (name, kind, tool, steps, folder), nprocs=2)
        (first, seconds, faults), (second, _, _) = (torch.load(f"{folder}/{rank}") for rank in range(2))
    return [(one + other) / 2 for one, other in zip(first, second, strict=True)], seconds, faults


def compare(case, jobs, steps):
    name, kind, mesh, tool = CASES[case]
    seconds, faults, limits = defaultdict(list), defaultdict(list), []
    for _ in range(jobs):
        own, other = sw.launch(ours, (name, kind, mesh, steps), ranks=2)
        found = {"ours": own, "peer": run_peer(name, kind, tool, steps)}
        if onednn.IS_QUICKER and "=" not in tool:
            found["without"] = sw.launch(ours, (name, kind, mesh, steps, False), ranks=2)[0]
        limits.append((own[3] + other[3]) / 2)
        for side, each in found.items():
            torch.testing.assert_close(list(each[0]), list(found["peer"][0]), rtol=1e-4, atol=0)
            seconds[side] += each[1]
            faults[side] += each[2]
    own, other, *without = map(statistics.median, seconds.values())
    return {
        "model": name,
        "batch": kind,
        "mesh": mesh,
        "ours, s": own,
        "peer": tool,
        "peer, s": other,
        "peer / ours": other / own,
        "without oneDNN": other / without[0] if without else None,
        "limit / ours": min(limits) / own,
        "page faults, ours": statistics.median_low(faults["ours"]),
        "peer's": statistics.median_low(faults["peer"]),
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--case", nargs="+", choices=list(CASES), default=list(CASES))
    options.add_argument("--jobs", type=int, default=2, help="of each side")
    options.add_argument("--steps", type=int, default=4, help="that are timed in each job")
    chosen = options.parse_args()
    hf.logging.disable_progress_bar()
    report([compare(case, chosen.jobs, chosen.steps) for case in chosen.case], chosen.json)
