"""The same script under `torch.distributed` and under `shardwise.compat.torch`: only the imports' prefix differs."""

import importlib

import torch
from timing import alternating, parser, report
from torch import nn
from torch.nn import functional

import shardwise as sw

PREFIXES = {"PyTorch": "torch.distributed", "ours": "shardwise.compat.torch"}
BLOCKS, MICROBATCHES = 4, 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def tensor_parallel(prefix, model, x, rank, sequence=False):
    tensor, styles = (importlib.import_module(f"{prefix}.{name}") for name in ("tensor", "tensor.parallel"))
    between = tensor.Shard(1) if sequence else tensor.Replicate()
    plan = {
        "*.up": styles.ColwiseParallel(input_layouts=between),
        "*.down": styles.RowwiseParallel(output_layouts=between),
    }
    if sequence:
        plan["*.norm"], x = styles.SequenceParallel(), x.chunk(2, 1)[rank]
    styles.parallelize_module(model, tensor.init_device_mesh("cpu", (2,)), plan)
    return model, lambda: model(x).square().mean().backward()


def sequence_parallel(prefix, model, x, rank):
    return tensor_parallel(prefix, model, x, rank, sequence=True)


def pipelined(name, stages_of):
    def build(prefix, model, x, rank):
        pipelining = importlib.import_module(f"{prefix}.pipelining")
        count = 2 * len(stages_of(rank))
        parts = {index: model[index * BLOCKS // count : (index + 1) * BLOCKS // count] for index in stages_of(rank)}
        stages = [pipelining.PipelineStage(part, index, count, x.device) for index, part in parts.items()]
        schedule = getattr(pipelining, name)(stages if count > 2 else stages[0], MICROBATCHES, functional.mse_loss)
        return nn.ModuleList(parts.values()), lambda: schedule.step(*([] if rank else [x]), target=x)

    return build


SCRIPTS = {
    "tensor parallel": tensor_parallel,
    "with sequence parallel": sequence_parallel,
    "Schedule1F1B": pipelined("Schedule1F1B", lambda rank: [rank]),
    "ScheduleZBVZeroBubble": pipelined("ScheduleZBVZeroBubble", lambda rank: [rank, 3 - rank]),
}


def contender(script, prefix, width, rank):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Block(width) for _ in range(BLOCKS))), torch.randn(8, 32, width)
    own, forward_backward = script(prefix, model, x, rank)
    optimizer = torch.optim.SGD(own.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        forward_backward()
        optimizer.step()

    return step


def measure(rank, widths, rounds):
    torch.set_num_threads(1)
    rows = []
    for width in widths:
        for name, script in SCRIPTS.items():
            steps = {who: contender(script, prefix, width, rank) for who, prefix in PREFIXES.items()}
            seconds = alternating(steps, rounds)
            times = {f"{who}, ms": 1000 * each for who, each in seconds.items()}
            rows.append({"script": name, "width": width, **times, "speed-up": seconds["PyTorch"] / seconds["ours"]})
    return rows


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--widths", type=int, nargs="+", default=[128, 512])
    options.add_argument("--rounds", type=int, default=20)
    given = options.parse_args()
    report(sw.launch(measure, (given.widths, given.rounds), ranks=2)[0], given.json)
