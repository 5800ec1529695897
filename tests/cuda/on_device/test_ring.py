"""Ring attention runs on CUDA's fused kernels."""

import pytest
import torch
from torch.nn import functional

import shardwise as sw
from shardwise._torch import attention
from shardwise.sequence import ring
from shardwise.sequence.context_parallel import attention_method
from tests.cuda.on_device.counting import counters, needs_counters


def operands(length, dtype, width=16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, length, width, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]


def attend(query, key, value, grad, **options):
    leaves = [each.requires_grad_() for each in (query, key, value)]
    output = functional.scaled_dot_product_attention(*leaves, enable_gqa=True, **options)
    output.backward(grad)
    return [output.detach(), *(each.grad for each in leaves)]


def on_ring(tensors, ranks, **options):
    mesh = sw.DeviceMesh("cuda", list(range(ranks)))
    with attention_method("ring"):
        return attend(*(sw.distribute_tensor(each, mesh, [sw.Shard(2)]) for each in tensors), **options)


@pytest.mark.parametrize("hiding", ["none", "causal", "padding", "rows"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_values_and_gradients(monkeypatch, dtype, tolerance, hiding):
    def recorded(*args):
        kernels.add(kernel := attention.kernel_for(*args))
        return kernel

    kernels = set()
    monkeypatch.setattr("shardwise.sequence.blocks.kernel_for", recorded)
    monkeypatch.setattr(ring, "_FUSED_TILE", 3)
    tensors = operands(41, dtype)
    mask = {
        "padding": torch.arange(41) < torch.tensor([41, 5]).view(2, 1, 1, 1),
        "rows": torch.ones(41, 41, dtype=torch.bool).tril(-3),  # the first rows see nothing
    }.get(hiding)

    def run(rank):
        found = on_ring(tensors, 3, is_causal=hiding == "causal", attn_mask=None if mask is None else mask.cuda())
        return [each.full_tensor().cpu().double() for each in found]

    expected = attend(*(each.double() for each in tensors), is_causal=hiding == "causal", attn_mask=mask)
    torch.testing.assert_close(sw.simulate(run, ranks=3)[0], expected, rtol=tolerance, atol=tolerance)
    assert kernels and None not in kernels


@needs_counters
def test_a_tile_takes_few_kernels(monkeypatch):
    def kernels_with(tile):
        monkeypatch.setattr(ring, "_FUSED_TILE", tile // ring._GPU_TILES)
        before = counters.kernels()
        sw.simulate(lambda rank: on_ring(operands(64, torch.bfloat16), 2), ranks=2)
        return counters.kernels() - before

    assert (kernels_with(16) - kernels_with(32)) / (16 - 4) <= 25  # forward and backward
