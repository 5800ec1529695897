"""The time that sharding adds to a small op, beside PyTorch's DTensor, on 2 ranks with one thread each."""

import functools
import itertools
import math

import torch
from timing import alternating, parser, report
from torch.distributed import device_mesh
from torch.distributed import tensor as peer
from torch.nn import functional as F

import shardwise as sw

OPS = {
    "add": lambda x, y, weight: x + y,
    "linear": lambda x, y, weight: F.linear(x, weight),
    "relu": lambda x, y, weight: torch.relu(x),
}
WIDTH, ROUNDS, CALLS = 16, 31, 100


def makers():
    """For each contender, how to make an operand from the whole tensor, sharded on dim 0 or replicated."""
    ours, theirs = sw.make_mesh(dp=2), device_mesh.init_device_mesh("cpu", (2,))

    def distributing(library, mesh):
        def make(whole, sharded):
            placement = library.Shard(0) if sharded else library.Replicate()
            return library.distribute_tensor(whole, mesh, [placement], src_data_rank=None)

        return make

    return {
        "plain": lambda whole, sharded: (whole.chunk(2)[sw.rank()] if sharded else whole).clone(),
        "ours": distributing(sw, ours),
        "peer": distributing(peer, theirs),
    }


def operands(make, rows, requires_grad=False):
    generator = torch.Generator().manual_seed(rows)
    x, y, weight = (torch.randn(length, WIDTH, generator=generator) for length in (rows, rows, WIDTH))
    return [make(whole, whole is not weight).requires_grad_(requires_grad) for whole in (x, y, weight)]


def with_backward(op, inputs, seed):
    for each in inputs:
        each.grad = None
    op(*inputs).backward(seed)


def row(op, kind, seconds):
    ours, theirs = ((seconds[name] - seconds["plain"]) * 1e6 for name in ("ours", "peer"))
    added = {"we add, µs": ours, "DTensor adds, µs": theirs, "DTensor / ours": theirs / ours if ours > 0 else math.inf}
    return {"op": op, "pass": kind, "plain, µs": seconds["plain"] * 1e6, **added}


def measure(rank):
    torch.set_num_threads(1)
    contenders, rows = makers(), []
    for name, op in OPS.items():
        inputs = {who: operands(make, 8) for who, make in contenders.items()}
        torch.testing.assert_close(*(op(*inputs[who]).full_tensor() for who in ("ours", "peer")))
        forward = {who: functools.partial(op, *each) for who, each in inputs.items()}
        rows.append(row(name, "forward", alternating(forward, ROUNDS, CALLS)))

        tracked = {who: operands(make, 8, True) for who, make in contenders.items()}
        both = {who: functools.partial(with_backward, op, tracked[who], inputs[who][1]) for who in contenders}
        rows.append(row(name, "forward and backward", alternating(both, ROUNDS, CALLS)))
        for ours, theirs in zip(tracked["ours"], tracked["peer"], strict=True):
            if ours.grad is not None:
                torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad.full_tensor())

        fresh = {who: [operands(make, 10 + 2 * step) for step in range(10 * 12)] for who, make in contenders.items()}
        unseen = {who: itertools.starmap(op, each).__next__ for who, each in fresh.items()}
        rows.append(row(name, "forward, new shape", alternating(unseen, rounds=10, calls=10)))
        torch.testing.assert_close(*(op(*fresh[who][-1]).full_tensor() for who in ("ours", "peer")))

    whole = torch.randn(8, 128, 3072)
    inputs = {who: contenders[who](whole, True) for who in ("plain", "ours")}
    seconds = alternating({who: functools.partial(F.dropout, x, 0.1) for who, x in inputs.items()}, 15)
    plain, ours = (seconds[who] * 1e3 for who in inputs)
    return rows, {"dropout of 4 x 128 x 3072, ms": ours, "PyTorch's, ms": plain, "PyTorch / ours": plain / ours}


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    rows, dropout = sw.launch(measure, ranks=2)[0]
    report(rows, options.json)
    report([dropout])
