import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.tensor import grad_reduction
from tests.tensor.oracle import assert_matches, grid, placed, values, whole

LAYOUTS = [
    [Shard(0), Replicate()],
    [Replicate(), Shard(1)],
    [Shard(1), Shard(0)],
    [Partial(), None],
    [None, Replicate()],
    [Replicate(), Replicate()],
]
layouts = pytest.mark.parametrize("placements", LAYOUTS, ids=str)
X, W = values(5, 4), values(4, 4)


def assert_same(program, placements):
    """`program(x, w)` gives anything made of tensors, and runs backward itself."""

    def outcome(mesh, where):
        result = program(*(placed(each, mesh, place and [place]) for each, place in zip((X, W), where, strict=True)))
        return torch.utils._pytree.tree_map(whole, result)

    expected = outcome(None, [None, None])
    torch.testing.assert_close(sw.simulate(lambda rank: outcome(grid(3), placements), ranks=3), [expected] * 3)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, scale):
        ctx.save_for_backward(x, w)
        ctx.scale = scale
        order = x.argmax(1)
        ctx.mark_non_differentiable(order)
        return (x @ w) ** 3 * scale, order

    @staticmethod
    def backward(ctx, grad, _):
        (x, w), (_, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        inner = (3 * (x @ w) ** 2 * grad * ctx.scale).clamp(-1, 1)  # not linear, so it must see the true gradient
        return inner @ w.T, x.T @ inner, None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


cube = Cube.apply  # bound before the first DTensor exists


@layouts
def test_custom_functions(placements):
    assert_matches(lambda x, w: cube(DoubleInPlace.apply(x @ w), w, 0.5), [X, W], placements)


@layouts
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(placements, reentrant):
    def program(x, w):
        return checkpoint(lambda x: ((x @ w).tanh() @ w).softmax(0), x * 2, use_reentrant=reentrant)

    assert_matches(program, [X, W], placements)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_mask(reentrant):
    def body(rank):
        torch.manual_seed(rank)
        x = sw.ones(9, 9, requires_grad=True, device_mesh=grid(2), placements=[Shard(0)])
        y = checkpoint(nn.Dropout(), x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y)

    sw.simulate(body, ranks=2)


def test_a_function_whose_gradient_would_be_lost_is_refused():
    w = sw.ones(4, device_mesh=grid(1))

    class Hidden(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * w)

    with pytest.raises(sw.ShardwiseError, match="as arguments"):
        Hidden.apply(torch.ones(4, requires_grad=True))


@layouts
def test_accumulation_and_zeroing(placements):
    def program(x, w):
        seen = []
        for step in range(4):
            (x @ w).sin().sum().backward()
            seen.append(w.grad.clone())
            if step == 1:
                w.grad.zero_()
            if step == 2:
                w.grad = torch.ones_like(W)
        return seen, x.grad

    assert_same(program, placements)


@layouts
def test_hooks_see_and_change_the_true_gradient(placements):
    def program(x, w):
        seen = []
        w.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        w.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
        hidden = x @ w
        hidden.register_hook(lambda grad: seen.append(grad.square()))
        hidden.retain_grad()
        hidden.sin().backward(values(5, 4, seed=3))
        return seen, hidden.grad, w.grad

    assert_same(program, placements)


@layouts
def test_module_backward_hooks(placements):
    class Layer(nn.Module):
        def forward(self, x, w):
            return (x @ w).sin()

    def program(x, w):
        seen, layer = [], Layer()
        layer.register_full_backward_pre_hook(lambda _, outs: (outs[0].abs(),))
        layer.register_full_backward_hook(lambda _, ins, outs: seen.append((ins, outs)) or (ins[0] ** 2, ins[1]))
        layer(x, w).square().sum().backward()
        return seen, x.grad, w.grad

    assert_same(program, placements)


@layouts
def test_autograd_grad_and_second_derivatives(placements):
    def program(x, w):
        first = torch.autograd.grad((x @ w).sin().mean(), (x, w), create_graph=True)
        assert x.grad is None
        through_plain = torch.autograd.grad(whole(x @ w).cos().sum(), w, create_graph=True)
        sum(each.square().sum() for each in (*first, *through_plain)).backward()
        return first, x.grad, w.grad

    assert_same(program, placements)


def test_an_infinite_derivative_stays_infinite():
    assert_matches(lambda x: x.sqrt(), [torch.tensor([0.0, 4.0], dtype=torch.float64)], [Replicate()])


def test_leaves_are_summed_in_one_call_and_only_once_when_deferred():
    def body(rank):
        x = placed(X, grid(2), [Shard(0)]).detach()
        weights = [placed(W, grid(2), [Replicate()]) for _ in range(3)]
        with sw.record() as log, grad_reduction.deferred(weights):
            for _ in range(2):
                (x @ weights[0] @ weights[1] @ weights[2]).backward(torch.ones_like(x))
            assert weights[0].grad.placements == (Partial(),)
        assert [(call.op, call.nbytes) for call in log] == [("all_reduce", 3 * W.nbytes)]
        assert weights[2].grad.placements == (Replicate(),)
        torch.testing.assert_close(weights[2].grad.to_local(), 2 * (X @ W @ W).T @ torch.ones_like(X))

    sw.simulate(body, ranks=2)


def test_plain_tensors_enter_and_leave_with_the_true_gradient():
    def body(rank):
        local = W.clone().requires_grad_()
        w = sw.DTensor.from_local(local, grid(3), [Replicate()])
        (placed(X, grid(3), [Shard(0)]) @ w).sum().to_local().backward()
        torch.testing.assert_close(local.grad, X.T @ torch.ones_like(X))
        leaf = placed(W, grid(3), [Replicate()])
        sw.distribute_tensor(leaf.to_local() * 2, grid(3), [Shard(1)]).sum().backward()
        assert torch.equal(leaf.grad, torch.full_like(W, 2))

    sw.simulate(body, ranks=3)


def test_a_pending_sum_is_reduced_once_until_it_changes():
    def program(x, w):
        pending = (x @ w) * 2 - x @ w
        results = [pending.relu(), pending + 1, pending + x @ w]
        pending.mul_(3)
        with torch.no_grad():
            results.append(pending.exp())
        return *results, pending.sin()

    assert_matches(program, [X, W], [Shard(1), Shard(0)], ops=["all_reduce"] * 4)


def test_an_empty_piece_does_not_make_a_gradient_that_the_other_ranks_lack():
    assert_matches(lambda x, w: torch.linalg.vector_norm(x * w, 0, 1), [X[:2], W[0]], [Shard(0), Replicate()])


def test_an_apply_that_was_stored_before_the_first_dtensor_never_loses_its_gradient():
    program = """
import functools, types, torch, shardwise as sw

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)

def closure(apply):
    return lambda x: apply(x)

double, closed, holder = Double.apply, closure(Double.apply), types.SimpleNamespace(apply=Double.apply)
hidden = functools.partial(Double.apply)
x = sw.ones(3, requires_grad=True, device_mesh=sw.make_mesh(dp=1))
for function in (double, closed, holder.apply, Double.apply):
    assert torch.autograd.grad((function(x) + x).sum(), x)[0].tolist() == [3, 3, 3]
try:
    assert torch.autograd.grad((hidden(x) + x).sum(), x)[0].tolist() == [3, 3, 3]
except sw.ShardwiseError as error:
    assert "where it is called" in str(error)
assert hidden(torch.ones(1)).item() == 2
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
