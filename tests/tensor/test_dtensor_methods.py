import pytest
import torch
from torch.testing import assert_close

import shardwise as sw
from shardwise import DTensor, Partial, Replicate, Shard

WHOLE = torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def local(y):
    return y.to_local() if isinstance(y, DTensor) else y


def rows(y):
    return sw.distribute_tensor(WHOLE, y.device_mesh, [Shard(0)] * y.device_mesh.ndim) if type(y) is DTensor else WHOLE


def doubled_by_a_hook(y):
    y.register_hook(lambda grad: grad.mul_(2))
    y.backward(WHOLE.clone())


BACKWARDS = {  # each with whether the gradient is known to be replicated
    "given": (lambda y: y.backward(torch.ones_like(y) * WHOLE), True),
    "to_local": (lambda y: local(y).square().sum().backward(), True),
    "view": (lambda y: local(y.t()[None]).sin().sum().backward(), True),
    "sum": (lambda y: y.sum().backward(), True),
    "sharded": (lambda y: (y * rows(y)).square().sum().backward(), False),
    "both": (lambda y: (local((y * rows(y)).sum()) + local(y).square().sum()).backward(), False),
    "both, reversed": (lambda y: (local(y).square().sum() + local((y * rows(y)).sum())).backward(), False),
    "hook": (doubled_by_a_hook, False),
    "twice": (lambda y: torch.autograd.grad(local(y).pow(3).sum(), y, create_graph=True)[0].sum().backward(), False),
}


@pytest.mark.parametrize("placements", [[Shard(0)], [Partial()], [Shard(1), Partial()]], ids=str)
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_replicated_gradient_is_not_sent(name, placements):
    backward, is_silent = BACKWARDS[name]
    plain = WHOLE.clone().requires_grad_()
    backward(plain * 1)

    def body(rank):
        mesh = sw.make_mesh(a=3) if len(placements) == 1 else sw.make_mesh(a=3, b=2)
        x = sw.distribute_tensor(WHOLE.clone().requires_grad_(), mesh, placements)
        y = x.redistribute(mesh, [Replicate()] * mesh.ndim)
        with sw.record() as log:
            backward(y)
        assert not (is_silent and log)
        assert_close(x.grad.full_tensor(), plain.grad)

    sw.simulate(body, ranks=3 * len(placements))


@pytest.mark.parametrize("placement", [Shard(0), Shard(0, (2, 1, 1)), Shard(1), Replicate(), Partial()], ids=str)
@pytest.mark.parametrize("take", [lambda x: x.t().contiguous().t(), lambda x: x.repeat(1, 2)[:, : x.shape[1]]])
def test_contiguous_packs_a_shard_of_any_strides(placement, take):
    def body(rank):
        mesh = sw.make_mesh(a=3)
        own = sw.distribute_tensor(WHOLE.t(), mesh, [placement]).to_local().requires_grad_()
        piece = take(own)
        x = DTensor.from_local(piece, mesh, [placement])
        assert_close(x.contiguous().to_local().view(-1), own.flatten())
        x.contiguous().view(-1).square().sum().backward()
        expected = sw.distribute_tensor(2 * WHOLE.t(), mesh, [Replicate() if placement.is_partial() else placement])
        assert_close(own.grad, expected.to_local())
        return x.stride()

    assert len(set(sw.simulate(body, ranks=3))) == 1


def test_from_local_keeps_the_order_of_the_dims():
    def body(rank):
        x = DTensor.from_local(WHOLE.split([1, 3, 1])[rank].t(), sw.make_mesh(a=3), [Shard(1)])
        return x.stride(), x.is_contiguous()

    assert sw.simulate(body, ranks=3) == [(WHOLE.t().stride(), False)] * 3


@pytest.mark.parametrize(
    "draw", [torch.bernoulli, lambda p: torch.empty_like(p).bernoulli_(p), lambda p: torch.normal(p, p)]
)
def test_a_sample_gives_its_parameters_a_gradient_of_zero(draw):
    def body(rank):
        p = sw.distribute_tensor(WHOLE.sigmoid().requires_grad_(), sw.make_mesh(a=3), [Shard(1)])
        draw(p).sum().backward()
        assert_close(p.grad.full_tensor(), torch.zeros_like(WHOLE))

    sw.simulate(body, ranks=3)


def test_is_same_size_and_new_empty_strided():
    def body(rank):
        x = sw.distribute_tensor(WHOLE, sw.make_mesh(a=2), [Shard(0)])
        assert x.is_same_size(x) and torch.is_same_size(WHOLE, x) and torch.ops.aten.is_same_size(x, WHOLE)
        assert not x.is_same_size(x.to_local())
        assert (x.dense_dim(), x.sparse_dim()) == (2, 0)
        made = x.new_empty_strided((5, 4), (1, 5), requires_grad=True)
        made.sum().backward()
        assert (made.placements, made.stride(), made.grad.tolist()) == ((Shard(0),), (1, 5), [[1] * 4] * 5)

    sw.simulate(body, ranks=2)
