import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from shardwise.pipelining.split_backward import input_pass, whole_backward

calls = []


class Noted(torch.autograd.Function):
    """Stands for a collective: notes each run."""

    @staticmethod
    def forward(ctx, name, *tensors):
        calls.append(f"forward {name}")
        ctx.name = name
        return tuple(2 * tensor for tensor in tensors)

    @staticmethod
    def backward(ctx, *gradients):
        calls.append(f"backward {ctx.name}")
        return None, *(2 * gradient for gradient in gradients)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, frozen=False):
        ctx.save_for_backward(x, weight)
        ctx.frozen = frozen
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        calls.append("backward product")
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient if ctx.needs_input_grad[1] and not ctx.frozen else None, None


def layers(x, a, b, bias):
    return F.linear(F.layer_norm(F.linear(x, a, bias), (4,), bias, bias).tanh(), b) + bias


def reused(x, a, b, bias):
    shared = a.sin()
    for _ in range(3):
        x = (x @ shared @ b).tanh()
    return x


def gathered(x, a, b, bias):
    a, b = Noted.apply("gather", a, b)
    (x,) = Noted.apply("reduce", x @ a)
    return (x @ b + bias) @ a


def custom(x, a, b, bias):
    return Product.apply(Product.apply(x @ a, a).tanh(), b)


def no_gradient_for_gather(x, a, b, bias):
    return Product.apply(Product.apply(x, Noted.apply("gather", a)[0], True), b.sin(), True)


def checkpointed(x, *weights):
    return checkpoint(gathered, checkpoint(layers, x, *weights, use_reentrant=False), *weights, use_reentrant=False)


def checkpointed_custom(x, *weights):
    return checkpoint(custom, x, *weights, use_reentrant=False)


def reentrant(x, *weights):
    return checkpoint(layers, x, *weights, use_reentrant=True)


def written_view(x, a, b, bias):
    y = x @ a
    y[1:].mul_(bias)
    return y @ b


def mixed_types(x, a, b, bias):
    return (x.float() * bias).sum(0) + F.conv1d(x[None, :, :], a[:, :3, None]).sum()


def several(x, a, b, bias):
    y = x @ a
    return x, y, y, y @ b, a @ b, bias, x.detach()


def run(stage, backward, first=False):
    torch.manual_seed(0)
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=not first)
    weights = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 4), (4, 4), (4,))]
    hooks = []
    for index, weight in enumerate(weights):
        weight.register_hook(lambda gradient: None if gradient is None else 3 * gradient)
        weight.register_post_accumulate_grad_hook(lambda w, i=index: None if w.grad is None else hooks.append(i))
    calls.clear()
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            outputs = stage(x, *weights)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            found = backward(outputs, [torch.randn_like(output) for output in outputs], [x])
    return [found, [weight.grad for weight in weights]], (sorted(hooks), sorted(calls), counter.get_total_flops())


def plain(outputs, gradients, inputs):
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    inputs[0].grad = None
    torch.autograd.backward(*zip(*pairs, strict=True))
    return [inputs[0].grad]


def split(outputs, gradients, inputs):
    found, weight_pass = input_pass(outputs, gradients, inputs)
    weight_pass()
    return found


STAGES = [layers, reused, gathered, custom, no_gradient_for_gather, checkpointed, checkpointed_custom, reentrant]


@pytest.mark.parametrize("stage", [*STAGES, written_view, mixed_types, several])
@pytest.mark.parametrize("first", [False, True])
def test_same_gradients_hooks_calls_and_work_as_one_backward(stage, first):
    wanted, wanted_effects = run(stage, plain, first)
    for backward in (split, whole_backward):
        found, effects = run(stage, backward, first)
        torch.testing.assert_close(found, wanted)
        assert effects == wanted_effects


def test_checkpointed_write_to_a_view():
    def stage(*tensors):
        return checkpoint(written_view, *tensors, use_reentrant=False)

    torch.testing.assert_close(run(stage, split)[0], run(stage, plain)[0])


@pytest.mark.parametrize("recompute", [False, True])
def test_weight_work_waits_for_the_weight_pass_which_frees_the_graph(recompute):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    stored = []
    model[1].register_forward_hook(lambda _, __, output: stored.append(weakref.ref(output.untyped_storage())))
    x = torch.randn(5, 8, requires_grad=True)
    output = checkpoint(model, x, use_reentrant=False) if recompute else model(x)
    gc.disable()
    try:
        _, weight_pass = input_pass([output], [torch.ones(5, 8)], [x])
        del output
        assert x.grad is None and all(parameter.grad is None for parameter in model.parameters())
        assert stored[-1]() is not None
        with FlopCounterMode(display=False) as counter:
            weight_pass()
        assert counter.get_total_flops() == 2 * (2 * 5 * 8 * 8)
        assert all(storage() is None for storage in stored)
    finally:
        gc.enable()


def test_unused_values_have_no_gradient():
    x, unused, weight = (torch.ones(2, requires_grad=True) for _ in range(3))
    found, weight_pass = input_pass([x * 2, unused * weight], [torch.ones(2), None], [x, unused, torch.arange(2)])
    weight_pass()
    assert found[0].tolist() == [2, 2] and found[1:] == [None, None] and weight.grad is None


def test_inputs_must_be_leaves():
    x = torch.ones(2, requires_grad=True) * 2
    with pytest.raises(ValueError, match="Detach them"):
        input_pass([x * 2], [torch.ones(2)], [x])
