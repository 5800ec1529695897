"""The probes pass on this PyTorch when it poses as an untested release, and raise when a patch has no effect."""

import functools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise._torch import export, patches
from shardwise.errors import ShardwiseError
from shardwise.tensor import custom_functions

UNTESTED = type(torch.__version__)("2.99.0")


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(torch, "__version__", UNTESTED)
    monkeypatch.setattr(patches, "_passed", set())


def refused(patch):
    return pytest.raises(
        ShardwiseError, match=f"patch of {patch} does not work on PyTorch 2.99.0, so .*Install PyTorch"
    )


class Doubling(torch.nn.Module):
    def forward(self, *tensors):
        return tensors[0] * 2


def trace():
    return export.trace(Doubling(), [torch.ones(3)])


def test_a_fresh_process_passes_every_probe():
    program = """
import torch
torch.__version__ = type(torch.__version__)("2.99.0")
import shardwise as sw
from shardwise._torch import patches

class Triple(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * 3)

with torch.inference_mode():
    sw.ones(1, device_mesh=sw.make_mesh(dp=1))
x = sw.ones(2, device_mesh=sw.make_mesh(dp=1), requires_grad=True)
Triple.apply(x).sum().backward()
assert x.grad.full_tensor().tolist() == [3, 3]
torch.distributed.init_process_group("shardwise", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.distributed.monitored_barrier()
torch.distributed.destroy_process_group()
patches.route_norms(print, print)
patches.share_overflows(print, print)
with patches.while_tracing() as branches:
    assert branches == []
assert len(patches._passed) == 9, patches._passed
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


@pytest.mark.parametrize(
    ("step", "patch"),
    [
        ("_route_apply", "autograd.Function"),
        ("extend_context", "autograd.Function"),
        ("_list_for_foreach", "the foreach type lists"),
    ],
)
def test_the_patches_of_the_first_dtensor(step, patch):
    with mock.patch.object(patches, step):
        for _ in range(2):  # a failure is not forgotten
            with refused(patch):
                custom_functions.install()


@pytest.mark.parametrize("release", ["2.13.0+cpu", "2.14.1"])
def test_a_tested_release_is_not_probed(release, monkeypatch):
    monkeypatch.setattr(torch, "__version__", release)
    with mock.patch.object(patches, "extend_context") as probing:
        custom_functions.install()
    probing.assert_not_called()


def test_a_private_name_that_is_gone(monkeypatch):
    monkeypatch.delattr(sys.modules["torch.optim.optimizer"], "_foreach_supported_types")
    with refused("the foreach type lists"):
        custom_functions.install()


def test_backends_that_are_kept_elsewhere(monkeypatch):
    monkeypatch.setattr(dist.Backend, "_plugins", {})
    monkeypatch.setattr(dist.Backend, "register_backend", lambda *args, **kwargs: None)
    with refused("Backend._plugins"):
        patches.register_backend("other", print)


def test_a_barrier_with_other_arguments(monkeypatch):
    for module in (dist, dist.distributed_c10d):
        monkeypatch.setattr(module, "monitored_barrier", lambda timeout, group: None)
    with refused("monitored_barrier"):
        patches.admit_to_monitored_barrier(int)


@pytest.mark.parametrize("target", ["set_grad_with_hop_pass", "autocast_with_hop_pass", "len", "__bool__", "_hook"])
def test_a_tracing_patch_without_effect(target, monkeypatch):
    def skipping(stock, *args):
        return mock.MagicMock() if args[-2].endswith(target) else stock(*args)

    patch = functools.partial(skipping, mock.patch)
    patch.object = functools.partial(skipping, mock.patch.object)
    with monkeypatch.context() as inside, refused("torch.export"):
        inside.setattr(mock, "patch", patch)
        trace()
    assert trace().guards == []


@pytest.mark.slow
def test_builtins_still_compile_after_a_trace():
    program = """
import torch
from shardwise._torch import export
class Doubling(torch.nn.Module):
    def forward(self, *tensors):
        return tensors[0] * 2
export.trace(Doubling(), [torch.ones(3)])
scaled = torch.compile(lambda x: x * min(max(len(x), 2), 9), backend="eager", fullgraph=True)
assert scaled(torch.ones(3)).tolist() == [3, 3, 3]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
