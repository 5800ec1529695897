"""Dropout on a GPU is one kernel, with the bits that the CPU gives."""

import pytest
import torch
from torch.nn import functional

import shardwise as sw
from shardwise.tensor import rng
from tests.cuda.on_device.counting import counters, needs_counters

pytest.importorskip("triton")


def dropout_on(device, dtype, placement):
    def run(rank):
        torch.manual_seed(0)
        x = torch.randn(7, 300).to(dtype)
        x[0, :9] = torch.inf
        x = sw.distribute_tensor(x, sw.DeviceMesh(device, [0, 1, 2]), [placement]).requires_grad_()
        y = functional.dropout(x, 0.3)
        y.backward(torch.full_like(y, 3))
        return y.full_tensor().cpu(), x.grad.full_tensor().cpu()

    return sw.simulate(run, ranks=3)[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("placement", [sw.Shard(0, [3, 0, 4]), sw.Shard(1, blocks=2), sw.Partial()], ids=str)
def test_values_and_gradients_have_the_cpus_bits(dtype, placement):
    assert rng.fuses_dropout(torch.empty(1, dtype=dtype, device="cuda"), 0.3)
    found, expected = (dropout_on(device, dtype, placement) for device in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("key", [1, 0xFEDCBA9876543210])
def test_indices_beyond_32_bits(key):
    places = [torch.tensor([0, 5]), torch.arange((1 << 32) - 50, (1 << 32) + 50)]
    found, expected = (rng.keep_mask_at(key, (6, 1 << 33), places, 0.9, torch.float32, on) for on in ("cuda", "cpu"))
    assert torch.equal(found.cpu(), expected)


@needs_counters
def test_it_is_one_kernel_and_no_sync():
    def run(rank):
        x = sw.distribute_tensor(torch.ones(4, 5), sw.make_mesh(dp=1), [sw.Shard(1)])
        functional.dropout(x)
        before = counters.kernels()
        with counters.syncs() as syncs:
            functional.dropout(x)
        return counters.kernels() - before, syncs

    assert sw.simulate(run, ranks=1) == [(1, [])]
