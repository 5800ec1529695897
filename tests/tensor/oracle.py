"""Compares a function of sharded tensors with the same function on one device, for values and gradients."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwise as sw


def values(*shape, seed=0, dtype=torch.float64):
    """Distinct values that are the same on every rank."""
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed + 7 * len(shape) + sum(shape)))


class Boxed:
    """No tensor, but it handles PyTorch's ops. Like a lazy operator, it takes the other operands for whole ones."""

    def __init__(self, value):
        self.value = value

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.value, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result * result.numel()


def grid(*shape):
    """A mesh of this shape over the whole world."""
    return sw.DeviceMesh("cpu", torch.arange(math.prod(shape)).view(shape))


def whole(value):
    return value.full_tensor() if isinstance(value, sw.DTensor) else value


def placed(tensor, mesh, placements):
    """A leaf with the value of `tensor`; plain if `placements` is None. A pending sum gets terms that all differ."""
    tensor = tensor.detach().clone()
    if placements is not None:
        tensor = sw.distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        for axis, placement in enumerate(placements):
            if placement.is_partial() and tensor.dtype != torch.bool:
                ranks, place = mesh.size(axis), mesh.get_local_rank(axis)
                tensor.to_local().add_(2 * place - (ranks - 1))
    return tensor.requires_grad_(tensor.is_floating_point())


def _outcome(function, inputs):
    outputs = [whole(each) for each in tree_leaves(function(*inputs))]
    tracked = [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]
    if tracked:
        sum((each * values(*each.shape, seed=seed)).sum().real for seed, each in enumerate(tracked)).backward()
    return outputs, [whole(each.grad) for each in inputs]


def compare(function, inputs, mesh, placements):
    """To be called on every rank. Gives the calls that `function` itself made."""
    calls = []

    def recorded(*sharded):
        with sw.record() as log:
            result = function(*sharded)
        calls.extend(log)
        return result

    expected = _outcome(function, [placed(each, None, None) for each in inputs])
    actual = _outcome(recorded, [placed(each, mesh, where) for each, where in zip(inputs, placements, strict=True)])
    torch.testing.assert_close(actual, expected, equal_nan=True)
    return calls


def assert_matches(function, inputs, placements, mesh=(3,), ops=None):
    """Simulates `compare`. A lone placement stands for a list of it. `ops` are the calls that `function` must make."""
    placements = [[each] if isinstance(each, sw.Shard | sw.Replicate | sw.Partial) else each for each in placements]
    logs = sw.simulate(lambda rank: compare(function, inputs, grid(*mesh), placements), ranks=math.prod(mesh))
    if ops is not None:
        assert [call.op for call in logs[0]] == ops
    return logs[0]


def random_placements(random, shape, mesh_shape, partial=True):
    """Any placements: unequal and empty pieces, blocks, two axes on one dim, and pending sums."""
    placements, used = [], {}
    for ranks in mesh_shape:
        kind = random.choice(["shard"] * 4 * bool(shape) + ["replicate"] + ["partial"] * partial)
        if kind != "shard":
            placements.append(sw.Replicate() if kind == "replicate" else sw.Partial())
            continue
        dim = random.randrange(len(shape))
        if dim in used:
            placements.append(sw.Shard(dim, blocks=used[dim]))
            continue
        blocks = used[dim] = random.choice([1, 1, *(count for count in (2, 3) if shape[dim] % count == 0)])
        edges = [0, *sorted(random.randint(0, shape[dim] // blocks) for _ in range(ranks - 1)), shape[dim] // blocks]
        sizes = [edges[rank + 1] - edges[rank] for rank in range(ranks)]
        placements.append(sw.Shard(dim, random.choice([None, sizes]), blocks=blocks))
    return placements
