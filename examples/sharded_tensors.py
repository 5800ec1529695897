"""Sharded tensors by hand: a two-layer network that is data parallel on one axis and tensor parallel on the other."""

import torch

import shardwise as sw
from shardwise import Replicate, Shard


def loss_of(x, up, down):
    return ((x @ up).relu() @ down - x).square().mean()


def main(rank):
    torch.manual_seed(0)
    x, up, down = torch.randn(7, 4), torch.randn(4, 9, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    loss_of(x, up, down).backward()

    mesh = sw.make_mesh(dp=2, tp=2)
    cut_x = sw.distribute_tensor(x, mesh, [Shard(0), Replicate()])
    cut_up = sw.distribute_tensor(up, mesh, [Replicate(), Shard(1)])
    cut_down = sw.distribute_tensor(down, mesh, [Replicate(), Shard(0)])
    with sw.record() as log:
        loss_of(cut_x, cut_up, cut_down).backward()

    torch.testing.assert_close(cut_up.grad.full_tensor(), up.grad)
    if rank == 0:
        print(cut_up.grad)
        print("calls:", ", ".join(f"{call.op} of {call.nbytes} bytes" for call in log))
        print("One device gives the same.")


if __name__ == "__main__":
    sw.simulate(main, ranks=4)
