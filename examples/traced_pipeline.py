"""Split a model in the middle of its forward, and train it over two ranks.

Run it with `python examples/traced_pipeline.py`.
"""

import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from shardwise.pipelining import pipe_split, pipeline


class Net(nn.Module):
    """Not a list of repeated blocks, and its input skips the first stage."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.GELU())
        self.gate = nn.Linear(8, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(x)
        pipe_split()
        return self.head(hidden * self.gate(x).sigmoid())


def squared_error(output: tuple[torch.Tensor], batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return F.mse_loss(output[0], batch["target"])


def train(rank: int) -> None:
    torch.manual_seed(0)  # the same weights and batches on every rank
    pipe = pipeline(Net(), (torch.randn(4, 8),))
    model = sw.parallelize(pipe, sw.make_mesh(pp=pipe.num_stages), microbatches=4, schedule="zero-bubble")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(1, 61):
        x = torch.randn(30, 8)  # microbatches of 8, 8, 7 and 7 samples, though 4 were traced
        loss = model.forward_backward({"x": x, "target": x[:, :1] * x[:, 1:2]}, loss_fn=squared_error)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    sw.launch(train, ranks=2)
