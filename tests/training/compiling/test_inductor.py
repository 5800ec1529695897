"""The same graphs as kernels. Each takes many seconds to compile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.training import small
from tests.training.compiling.steps import assert_as_eager, tagger

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def with_kernels(without_kernels, monkeypatch):
    monkeypatch.setattr("shardwise.training.compiling.local_graph.BACKEND", "inductor")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).relu(), 0.25)) / len(x)


def test_on_processes():
    batches = [small.tagging(rows=4, seed=seed) for seed in (1, 2)]
    options = {"microbatches": 2, "recompute": True, "plan": {"*.up.*": sw.Shard(0), "*.down.weight": sw.Shard(1)}}
    assert_as_eager(tagger(Block), "tp=2", batches, small.cross_entropy, run=sw.launch, **options)


def test_an_empty_shard_in_mixed_precision():
    batches, rounding = [small.tagging(rows=1)] * 2, {"rtol": 0.02, "atol": 0.002}
    model = tagger(Block).float()
    assert_as_eager(model, "fsdp=2", batches, small.cross_entropy, tolerance=rounding, compute_dtype=torch.bfloat16)


def test_large_products_keep_their_kernel(onednn_calls):
    batch, model = small.tagging(), tagger(Block).float()
    assert_as_eager(model, "fsdp=2", [batch], small.cross_entropy, tolerance={"rtol": 1e-5, "atol": 1e-5})
    counts = []
    for compiles in (False, True):
        onednn_calls.clear()
        small.step_on_mesh(model, batch, "fsdp=2", small.cross_entropy, compile=compiles)
        counts.append(len(onednn_calls))
    assert counts[0] == counts[1] > 0
