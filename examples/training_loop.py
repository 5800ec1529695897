"""Your own training loop, on any mesh. Try `python training_loop.py pp=2` or `dp=2,tp=2`."""

import math
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw


def train(rank, mesh):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes))
    model = sw.parallelize(model, sw.make_mesh(mesh))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    losses = []
    for step in range(10):
        tokens = (torch.arange(7)[:, None] + torch.arange(10 + step)) % 100  # the whole batch, on every rank
        loss = model.forward_backward({"input_ids": tokens, "labels": tokens})
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    mesh = sys.argv[1] if len(sys.argv) > 1 else "dp=2"
    ranks = math.prod(int(axis.partition("=")[2]) for axis in mesh.split(","))
    losses = sw.launch(train, (mesh,), ranks=ranks)[0]
    print(f"The loss on {mesh} went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    torch.testing.assert_close(losses, train(0, "dp=1"), rtol=0, atol=1e-3)
    print("One device gives the same.")
