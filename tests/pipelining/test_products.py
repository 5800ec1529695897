"""Gradients that are added in place, now or later, are those of autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from shardwise.pipelining.split_backward import products_in, whole_backward

IDS = torch.tensor([[0, 3, 3], [1, 0, 2]])


def linear(x, w, b):
    return F.linear(x.sin(), w, b)


def with_penalty(x, w, b):
    y = linear(x, w, b).tanh()
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square()


def hooked_transpose(x, w, b):
    transposed = w.t()
    transposed.register_hook(lambda gradient: gradient.triu())
    return x.sin() @ transposed


def hooked_node(x, w, b):
    y = x.sin().flatten(0, 1) @ w
    y.grad_fn.register_hook(lambda made, _: (made[0], made[1] * 2))
    return y


def hooked_transposing_node(x, w, b):
    transposed = w.t()
    transposed.grad_fn.register_hook(lambda made, _: (made[0].triu(),))
    return x.sin() @ transposed


def hooked_accumulator(x, w, b):
    y = linear(x, w, b)
    get_gradient_edge(w).node.register_prehook(lambda given: (given[0].triu(),))
    return y


def frozen_after_use(x, w, b):
    y = linear(x, w.requires_grad_(), b.requires_grad_())
    w.requires_grad_(False)
    return y


def bias_frozen_after_use(x, w, b):
    y = linear(x, w, b.requires_grad_())
    b.requires_grad_(False)
    return y


def hooked_result(x, w, b):
    y = x.sin().flatten(0, 1) @ w
    y.register_hook(lambda gradient: gradient * 3)
    return y


class Rerunning(torch.autograd.Function):
    """Checks, as other libraries' checkpoints do, that the running backward wants all gradients."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        assert torch.autograd._is_checkpoint_valid()
        return gradient * 2


# Each with whether its matrix is found.
CASES = {
    "linear": (linear, True),
    "no bias": (lambda x, w, b: F.linear(x.sin(), w), True),
    "untransposed": (lambda x, w, b: torch.addmm(b, x.sin().flatten(0, 1), w, beta=3), True),
    "used twice": (lambda x, w, b: linear(linear(x, w, b), w, b), True),
    "on the input itself": (lambda x, w, b: F.linear(x, w), True),
    "on a constant": (lambda x, w, b: x + x.detach() @ w, True),
    "no rows": (lambda x, w, b: linear(x[:0], w, b), True),
    "table": (lambda x, w, b: x * F.embedding(IDS, w), True),
    "table with padding": (lambda x, w, b: x * F.embedding(IDS.int(), w, padding_idx=-1), True),
    "tied": (lambda x, w, b: linear(x * F.embedding(IDS, w), w, b), True),
    "a hook on the result": (hooked_result, True),
    "a gradient of zeros": (lambda x, w, b: x + F.linear(x.sin(), w).sgn(), True),
    "the bias frozen after use": (bias_frozen_after_use, True),
    "frozen after use": (frozen_after_use, False),
    "a hook on the transposing node": (hooked_transposing_node, False),
    "a hook on the accumulator": (hooked_accumulator, False),
    "second derivative": (with_penalty, False),
    "table by frequency": (lambda x, w, b: x * F.embedding(IDS, w, scale_grad_by_freq=True), False),
    "scaled": (lambda x, w, b: torch.addmm(b, x.sin().flatten(0, 1), w, alpha=3), False),
    "used by another op too": (lambda x, w, b: linear(x, w, b) * w[0], False),
    "a hook on the transpose": (hooked_transpose, False),
    "a hook on the node": (hooked_node, False),
    "checkpointed": (lambda x, w, b: checkpoint(linear, x, w, b, use_reentrant=False), False),
    "reentrant": (lambda x, w, b: linear(checkpoint(linear, x, w, b, use_reentrant=True), w, b), False),
    "another's Function": (lambda x, w, b: linear(Rerunning.apply(x), w, b), False),
}


def three_microbatches(function, way, prepare=lambda w: None, bias_shape=(4,), dtype=torch.float64):
    """All the gradients, and whether products were found."""
    torch.manual_seed(0)
    w, b = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4, 4), bias_shape))
    prepare(w)
    gradients, waiting, found = [], [], []
    for _ in range(3):
        x = torch.randn(2, 3, 4, dtype=dtype, requires_grad=True)
        outputs = [function(x, w, b).cos()]
        given = [torch.randn_like(outputs[0])]
        waiting.append(products_in(outputs, given, set() if way == "autograd" else {id(w)}))
        found.append(bool(waiting[-1]))
        gradients += whole_backward(outputs, given, [x], waiting[-1], defer=way == "later")
    for products in waiting:
        products.finish()
    return [*gradients, w.grad, b.grad], any(found)


@pytest.mark.parametrize("way", ["now", "later"])
@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_autograds(name, way):
    function, expected_found = CASES[name]
    gradients, found = three_microbatches(function, way)
    torch.testing.assert_close(gradients, three_microbatches(function, "autograd")[0], rtol=1e-12, atol=1e-12)
    assert found == expected_found
    assert gradients[-2] is None or not gradients[-2].requires_grad


@pytest.mark.parametrize(
    "options",
    [
        {"prepare": lambda w: w.register_hook(torch.triu)},
        {"prepare": lambda w: setattr(w, "grad_dtype", torch.float32)},
        {"prepare": lambda w: setattr(w, "data", w.data.T)},
        {"dtype": torch.complex128},
    ],
)
def test_unusual_weights_are_left_to_autograd(options):
    gradients, found = three_microbatches(linear, "now", **options)
    torch.testing.assert_close(gradients, three_microbatches(linear, "autograd", **options)[0], rtol=0, atol=0)
    assert not found


def test_a_waiting_gradient_that_a_leaf_took_as_its_own_is_kept():
    def with_positions(x, w, b):
        return F.linear(x.sin(), w) + b.view(x.shape)

    later, plain = (three_microbatches(with_positions, way, bias_shape=(6, 4)) for way in ("later", "autograd"))
    torch.testing.assert_close(later, (plain[0], True), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_buffer_may_be_refilled_while_products_wait(tracked):
    buffer = torch.zeros(2, 3, 4, dtype=torch.float64)

    def through_buffer(x, w, b):
        return x + buffer.data.copy_(x if tracked else x.detach()) @ w

    later, plain = (three_microbatches(through_buffer, way) for way in ("later", "autograd"))
    torch.testing.assert_close(later, (plain[0], True), rtol=1e-12, atol=1e-12)


def test_products_wait_for_finish_and_refuse_a_changed_operand():
    w, x = torch.ones(2, 2, requires_grad=True), torch.ones(3, 2, requires_grad=True)
    hidden = x * 2
    outputs, given = [F.linear(hidden, w)], [torch.ones(3, 2)]
    products = products_in(outputs, given, {id(w)})
    assert whole_backward(outputs, given, [x], products, defer=True)[0].tolist() == [[4, 4]] * 3
    assert w.grad is None
    hidden.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        products.finish()
