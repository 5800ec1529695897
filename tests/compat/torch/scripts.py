"""Scripts in PyTorch's spelling. Each takes the prefix of its imports, and returns this rank's values and gradients."""

import importlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

THEIRS, OURS = "torch.distributed", "shardwise.compat.torch"
SINGLE = ["ScheduleGPipe", "Schedule1F1B"]
LOOPED = ["ScheduleInterleaved1F1B", "ScheduleLoopedBFS", "ScheduleInterleavedZeroBubble"]
FOLDED = ["ScheduleZBVZeroBubble", "ScheduleDualPipeV"]


def imports(prefix):
    names = ("device_mesh", "tensor", "tensor.parallel", "tensor.debug", "pipelining")
    modules = [importlib.import_module(f"{prefix}.{name}") for name in names]
    return SimpleNamespace(**{name: getattr(module, name) for module in modules for name in module.__all__})


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gradients(module):
    return {name: whole(parameter.grad) for name, parameter in module.named_parameters()}


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.up, self.down = Attention(width), nn.Linear(width, 24), nn.Linear(24, width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.up(self.norm2(x)).tanh())


def language_model():
    torch.manual_seed(0)
    parts = nn.Embedding(18, 12), nn.Sequential(Block(12), Block(12)), nn.LayerNorm(12), nn.Linear(12, 18)
    return nn.Sequential(*parts).double(), torch.randint(18, (2, 6)), torch.randint(18, (12,))


def tensor_parallel(prefix, ranks):
    d = imports(prefix)
    model, tokens, labels = language_model()
    tokenwise = d.Shard(1)
    plan = {
        "0": d.RowwiseParallel(input_layouts=d.Replicate(), output_layouts=tokenwise),
        "1.*.norm?": d.SequenceParallel(),
        "1.*.attention": d.PrepareModuleInput(input_layouts=(tokenwise,), desired_input_layouts=(d.Replicate(),)),
        "1.*.attention.[qkv]": d.ColwiseParallel(),
        "1.*.attention.out": d.RowwiseParallel(output_layouts=tokenwise),
        "1.*.up": d.ColwiseParallel(input_layouts=tokenwise),
        "1.*.down": d.RowwiseParallel(output_layouts=tokenwise),
        "2": d.SequenceParallel(),
        "3": d.ColwiseParallel(input_layouts=tokenwise, use_local_output=False),
    }
    d.parallelize_module(model, d.init_device_mesh("cpu", (ranks,)), plan)
    with d.loss_parallel():
        return trained(model, tokens, labels)


def trained(model, tokens, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), labels)
        loss.backward()
        optimizer.step()
        losses.append(whole(loss))
    return losses, gradients(model)


def layers(count):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(count)))
    return model.double(), torch.randn(12, 6).double(), torch.randn(12, 6).double()


def stage_indices(name, rank, ranks):
    return [rank] if name in SINGLE else [rank, rank + ranks] if name in LOOPED else [rank, 2 * ranks - 1 - rank]


def hand_made_stages(prefix, name, rank, ranks):
    d = imports(prefix)
    own = stage_indices(name, rank, ranks)
    model, x, target = layers(len(own) * ranks)
    stages = [d.PipelineStage(model[index], index, len(model), torch.device("cpu")) for index in own]
    schedule = getattr(d, name)(stages[0] if name in SINGLE else stages, 6, loss_fn=functional.mse_loss)
    losses = []
    output = schedule.step(*([x] if rank == 0 else []), target=target, losses=losses)
    scores = [] if output is None else [whole(output), whole(torch.stack(losses))]
    return scores, {index: gradients(model[index]) for index in own}


def two_axes(prefix):
    """Tensor parallelism on one axis, and gradients averaged by hand on the other."""
    d = imports(prefix)
    mesh = d.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model, x, target = layers(2)
    d.parallelize_module(model, mesh["tp"], {"*.0": d.ColwiseParallel(), "*.2": d.RowwiseParallel()})
    group = mesh.get_group("dp")
    part = dist.get_rank(group)
    functional.mse_loss(model(x.chunk(2)[part]), target.chunk(2)[part]).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.to_local(), group=group)
            parameter.grad /= dist.get_world_size(group)
    ranks = [torch.zeros(1) for _ in range(2)]
    dist.all_gather(ranks, torch.tensor([float(mesh.get_rank())]), group=mesh["tp"].get_group())
    return gradients(model), ranks, [dist.get_process_group_ranks(each) for each in mesh.get_all_groups()]
