"""The stand-in shows what the other tests rely on it to show."""

import threading

import pytest
import torch

from tests.cuda import stand_in

if not stand_in.GPUS:
    pytest.skip("This is a real GPU.", allow_module_level=True)

from tests.cuda.stand_in import counters


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_kernels_and_syncs_are_counted():
    before = counters.kernels()
    with counters.syncs() as syncs:
        x = torch.arange(3.0).to("cuda", non_blocking=True)
        assert (x * x).view(1, 3).sum().item() == 5
    assert counters.kernels() - before == 3
    assert [sync.cause for sync in syncs] == ["_local_scalar_dense"]


def test_backward_runs_on_a_thread_of_autograd():
    x, threads = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert threads != [threading.get_ident()]
