"""Random chains of ops over random layouts, against one device."""

import math
import os
import random

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from tests.tensor.oracle import compare, grid, random_placements, values

MESHES = [(2,), (3,), (2, 2), (2, 3), (1, 2)]
CHAINS = int(os.environ.get("CHAINS", 60))


def factored(pick, count):
    shape = []
    for _ in range(pick.randint(0, 3)):
        shape.append(pick.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return [*shape, count]


def step(pick, x, other):
    """One op on `x`. `other(shape)` gives a second operand, plain or in a layout of its own."""
    if x.ndim == 0:
        return pick.choice([lambda: x.expand(3, 2), lambda: x + other([4]), lambda: x[None]])()
    dim, second = pick.randrange(x.ndim), pick.randrange(x.ndim)
    length, keep = x.shape[dim], pick.random() < 0.5
    start = pick.randrange(length)
    stop = pick.randint(start + 1, length)
    before = (slice(None),) * dim
    thinner = [size if pick.random() < 0.7 else 1 for size in x.shape][pick.randrange(x.ndim) :]

    def written(change):
        copy = x.clone()
        change(copy)
        return copy

    def seen_by_a_view():
        copy = x.clone(memory_format=torch.contiguous_format)
        view = copy.view(factored(pick, x.numel()))
        copy.mul_(3)
        view.tanh_()
        return view.flatten() + copy.flatten()

    return pick.choice(
        [
            lambda: x.tanh(),
            lambda: x * 2 + 1,
            lambda: -x / 4,
            lambda: x + other(thinner),
            lambda: other(x.shape) * x,
            lambda: torch.where(x > 0, x, other(thinner)),
            lambda: x.reshape(factored(pick, x.numel())),
            lambda: x.flatten(min(dim, second), max(dim, second)),
            lambda: x.transpose(dim, second),
            lambda: x.unsqueeze(dim),
            lambda: x.squeeze(),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
            lambda: x[(*before, slice(start, stop, pick.randint(1, 3)))],
            lambda: x[(*before, start - length * keep)],
            lambda: x[(*before, [start, stop - 1, 0])],
            lambda: x[(*before, torch.arange(length))],
            lambda: x[x >= x.amax() - 1],
            lambda: pick.choice(x.chunk(pick.randint(1, 3), dim)),
            lambda: pick.choice(x.unbind(dim)),
            lambda: torch.cat([x, x.sin()], dim),
            lambda: torch.cat([other([*x.shape[:dim], 2, *x.shape[dim + 1 :]]), x], dim),
            lambda: torch.stack([x, other(x.shape)], dim),
            lambda: F.pad(x, (pick.randint(0, 2), pick.randint(1 - x.shape[-1], 2)), value=0.5),
            lambda: x.sum(dim, keep),
            lambda: x.mean(list({dim, second}), keep),
            lambda: x.amax(dim, keep),
            lambda: x.min(dim, keep).values,
            lambda: x.logsumexp(dim, keep),
            lambda: x.var(dim, correction=0, keepdim=keep),
            lambda: (x.cos() + 2).norm(dim=dim, keepdim=keep),
            lambda: x.cos().prod(dim, keep),
            lambda: x.softmax(dim),
            lambda: F.layer_norm(x, x.shape[-1:], other(x.shape[-1:]), other(x.shape[-1:]), eps=0.1),
            lambda: x @ other([x.shape[-1], 3]),
            lambda: F.linear(x, other([4, x.shape[-1]]), other([4])),
            lambda: written(lambda copy: copy.add_(other(thinner))),
            lambda: written(lambda copy: copy[(*before, start)].sin_()),
            lambda: written(lambda copy: copy.__setitem__((*before, slice(start, stop)), other([]))),
            lambda: written(lambda copy: copy.__setitem__(copy > 0.3, 2.0)),
            seen_by_a_view,
        ]
    )()


def check_chain(seed, mesh):
    pick = random.Random(seed)
    shapes = [[pick.choice([1, 2, 3, 4, 5, 6]) for _ in range(pick.randint(1, 3))], [60]]
    placements = [random_placements(pick, shape, mesh.shape) for shape in shapes]

    def chain(x, pool):
        steps = random.Random(seed)

        def other(shape):
            result = pool[torch.arange(math.prod(shape)) * 7 % 60].reshape(shape)
            placements, plain = random_placements(steps, shape, mesh.shape), steps.random() < 0.2
            if isinstance(result, sw.DTensor):
                return result.full_tensor() if plain else result.redistribute(placements=placements)
            return result

        for _ in range(5):
            x = step(steps, x, other) if x.numel() < 500 else x.sum(0)
            if isinstance(x, sw.DTensor):
                x = sw.DTensor.from_local(x.to_local(), mesh, x.placements) if seed % 4 == 0 else x
        return x

    compare(chain, [values(*shape, seed=seed) for shape in shapes], mesh, placements)


@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_chains_match_one_device(shape):
    def chains(rank):
        for seed in range(CHAINS):
            try:
                check_chain(seed + 10_000 * MESHES.index(shape), grid(*shape))
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise

    sw.simulate(chains, ranks=math.prod(shape))
