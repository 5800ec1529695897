"""A DTensor does what users expect of a tensor, or says why it cannot."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.tensor.oracle import assert_matches, grid, placed, values, whole

OPTIMIZERS = [
    (name, options)
    for name, kind in sorted(vars(torch.optim).items())
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
    for options in ({}, {"foreach": True}, {"fused": True})
    if options.keys() <= set(kind.__init__.__code__.co_varnames)
]


def layers(sharded, bias=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5, bias), nn.Tanh(), nn.Linear(5, 2, bias)).double()
    cuts = {"0.weight": Shard(0), "0.bias": Shard(0), "2.weight": Shard(0), "2.bias": Replicate()}
    for name, parameter in list(model.named_parameters()) if sharded else ():
        setattr(model[int(name[0])], name[2:], nn.Parameter(sw.distribute_tensor(parameter, grid(3), [cuts[name]])))
    return model


def on_three_ranks(program, **tolerance):
    """`program(sharded)` must give the same with DTensors as without."""
    results = sw.simulate(lambda rank: [whole(each) for each in program(True)], ranks=3)
    torch.testing.assert_close(results, [list(program(False))] * 3, **tolerance)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers_and_clipping(name, options):
    def program(sharded):
        model = layers(sharded, bias=name != "Muon")
        optimizer, norms = getattr(torch.optim, name)(model.parameters(), lr=0.05, **options), []

        def closure():
            optimizer.zero_grad()
            loss = (model(values(7, 4)) - values(7, 2)).square().mean()
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3, foreach=options.get("foreach")))
            nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=options.get("foreach"))
            return loss

        for _ in range(2):
            optimizer.step(closure)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return *norms, *model.parameters()

    # Muon orthogonalises in bfloat16, where the order of a sum shows.
    on_three_ranks(program, **{"rtol": 0, "atol": 2e-3} if name == "Muon" else {})


def test_modules_move_copy_and_load():
    def program(sharded):
        model = layers(sharded)
        model(values(7, 4)).sum().backward()
        weight, twin = model[0].weight, copy.deepcopy(model)
        model.to(torch.float32)
        assert model[0].weight is weight and isinstance(twin[0].weight, nn.Parameter)
        assert weight.dtype == weight.grad.dtype == torch.result_type(weight, 1.0) == torch.float32
        model.load_state_dict({name: values(*each.shape) for name, each in model.state_dict().items()})
        for each in (model, twin):
            each(values(7, 4).to(each[0].weight.dtype)).square().sum().backward()
        plain = layers(False)
        plain.load_state_dict(twin.state_dict())
        return *model.parameters(), *plain.parameters(), weight.grad, twin[2].bias.grad

    on_three_ranks(program)


def test_parametrizations_come_and_go():
    def program(sharded):
        model = layers(sharded)
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        nn.utils.parametrize.remove_parametrizations(model[0], "weight")
        model(values(7, 4)).sum().backward()
        return model[0].weight, model[0].weight.grad

    on_three_ranks(program)


def test_shallow_copies_deleted_gradients_and_lists_of_scalars():
    def program(sharded):
        weight = layers(sharded)[0].weight
        twin = copy.copy(weight)
        assert isinstance(twin, nn.Parameter)
        weight.sum().backward()
        del weight.grad
        assert weight.grad is None
        twin.detach().mul_(2)
        return weight, torch.tensor([weight.detach().sum(), weight.detach().max()])

    on_three_ranks(program)


def test_autocast():
    def program(sharded):
        model = layers(False).float()
        x = values(7, 4, dtype=torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(placed(x, grid(3), [Shard(0)]) if sharded else x)
            loss = F.cross_entropy(scores, torch.arange(7) % 2)
        assert (scores.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
        return scores, loss

    on_three_ranks(program)


def compiled(rank):
    def function(x, w):
        return (x @ w).relu().view(-1).mean() + x.shape[0]

    x, w = values(5, 4).requires_grad_(), values(4, 3).requires_grad_()
    function(x, w).backward()
    for backend in ("eager", "aot_eager"):
        torch.compiler.reset()
        sharded = placed(x, grid(2), [Shard(0)]), placed(w, grid(2), [Replicate()])
        result = torch.compile(function, backend=backend)(*sharded)
        result.backward()
        torch.testing.assert_close([whole(result), whole(sharded[1].grad)], [function(x, w), w.grad])
    return True


def test_compile():
    assert sw.launch(compiled, ranks=2) == [True, True]


def test_python_values_are_global():
    def body(rank):
        x = sw.distribute_tensor(torch.arange(10), grid(2), [Shard(0)])
        total = x.sum()
        with sw.record() as log:
            assert (total.item(), int(total + 10), f"{total.float():.1f}", len(x)) == (45, 55, "45.0", 10)
            assert repr(x).startswith("DTensor(int64[10/axis0], placements=[Shard(0)]")
        assert log == []
        assert x.tolist() == [each.item() for each in x] == x.numpy().tolist() == list(range(10))
        assert torch.arange(x[3]).tolist() == [0, 1, 2] and torch.zeros(x[2], 1).shape == (2, 1)
        assert 9 in x and (x == None) is False  # noqa: E711

    sw.simulate(body, ranks=2)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda x: torch.tensor(x), "full_tensor"),
        (lambda x: torch.vmap(torch.sin)(x), "full_tensor"),
        (lambda x: torch.func.grad(torch.sum)(x), "full_tensor"),
        (lambda x: torch.save(x, io.BytesIO()), "sw.save"),
        (lambda x: x.data_ptr(), "to_local"),
        (lambda x: x.resize_(3), "out-of-place"),
        (lambda x: x + x[1:], r"do not fit(.|\n)*float64\[5/axis0\(3,2\), 4\], float64\[4/axis0, 4\]"),
        (lambda x: x.view(7, -1), r"invalid for input of size 20\n  in view\(float64\[5/axis0\(3,2\), 4\], 7, -1\)"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_work_says_why(misuse, words):
    def body(rank):
        with pytest.raises((RuntimeError, TypeError), match=words):
            misuse(placed(values(5, 4), grid(2), [Shard(0)]).detach())

    sw.simulate(body, ranks=2)


@torch.library.custom_op("shardwise_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    return x @ weight.T * scale


@torch.library.custom_op("shardwise_tests::rotate", mutates_args=["x"])
def rotate(x: torch.Tensor) -> None:
    x.copy_(x.roll(1, 0))


def test_an_op_without_a_rule_is_right_and_warns_once():
    def body(rank):
        x = placed(values(5, 4), grid(1, 2), [Replicate(), Shard(0)]).detach()
        rotate(x)
        rotate(x)
        return x.full_tensor()

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.testing.assert_close(sw.simulate(body, ranks=2), [values(5, 4).roll(2, 0)] * 2)
    assert [(each.category, each.filename) for each in seen] == [(sw.FallbackWarning, __file__)] * 2  # one per rank
    with pytest.raises(sw.RankError, match="rotate"):
        sw.simulate(body, ranks=2)


@pytest.mark.parametrize("placements", [[Shard(0), None], [Replicate(), Shard(0)], [Shard(1), Shard(1)]], ids=str)
def test_register_rule(placements):
    sw.register_rule(project, "b i, o i -> b o")
    assert_matches(lambda x, w: project(x.detach(), w.detach(), 2.0), [values(5, 4), values(2, 4)], placements, ops=[])


def test_local_map_sums_the_gradients_of_a_parameter_that_one_rank_alone_reaches():
    def only_large(x, w):
        return x * w if len(x) > 1 else x

    def program(x, w):
        if isinstance(x, sw.DTensor):
            return sw.local_map(only_large, [Shard(0)])(x, w)
        return torch.cat([x[:3] * w, x[3:]])

    for weight in (Replicate(), None):
        assert_matches(program, [values(4, 2), values(2)], [Shard(0, (3, 1, 0)), weight])


def test_local_map_with_several_outputs():
    def program(x):
        outputs = sw.local_map(lambda x: (x.sum(0), x * 2, "name"), ([Partial()], [Shard(0)], None))(x)
        assert outputs[2] == "name"
        return outputs[:2]

    assert_matches(program, [values(5, 2)], [Shard(0)])


def test_a_piece_may_be_written_to_under_autograd():
    def body(rank):
        x = sw.ones(5, device_mesh=grid(2), placements=[Shard(0)], requires_grad=True)
        y = x * 2
        y.to_local().mul_(3)
        y.sum().backward()
        assert y.tolist() == x.grad.tolist() == [6] * 5

    sw.simulate(body, ranks=2)


def test_a_pending_sum_follows_its_pieces():
    def body(rank):
        piece = torch.ones(3)
        total = sw.DTensor.from_local(piece, grid(2), [Partial()])
        assert total.tolist() == [2] * 3
        if rank == 0:
            piece.add_(1)
        assert total.tolist() == [3] * 3
        leaf = sw.ones(3, device_mesh=grid(2), placements=[Partial()], requires_grad=True)
        assert leaf.sin().requires_grad and not leaf.requires_grad_(False).sin().requires_grad

    sw.simulate(body, ranks=2)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, grad * x


def test_a_rank_outside_the_mesh_runs_along():
    def body(rank):
        mesh = sw.DeviceMesh("cpu", [2, 0])
        sw.DTensor.from_local(torch.empty(0) if rank == 1 else torch.ones(2, 3), mesh, [Shard(1)])
        weight = torch.ones(3, requires_grad=True)
        Product.apply(sw.ones(5, 3, device_mesh=mesh, placements=[Shard(0)]), weight=weight).sum().backward()
        return None if weight.grad is None else weight.grad.tolist()

    assert sw.simulate(body, ranks=3) == [[5] * 3, None, [5] * 3]


@pytest.mark.filterwarnings("ignore")  # of the gather, and that PyTorch deprecates such tensors
def test_a_quantized_tensor_says_so():
    def run(rank):
        x = sw.distribute_tensor(torch.arange(4.0), grid(2), [Shard(0)])
        return x.is_quantized, torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).is_quantized

    assert sw.simulate(run, ranks=2) == [(False, True)] * 2


@pytest.mark.parametrize("op", ["addmm", "cat"])
def test_a_second_derivative_through_an_empty_vector(op):
    def run(rank):
        tensors = [values(3, 4), values(4, 1), values(1)]
        if rank is not None:
            cuts = Replicate(), Shard(1), Shard(0)
            tensors = [sw.distribute_tensor(each, grid(2), [cut]) for each, cut in zip(tensors, cuts, strict=True)]
        x, weight, bias = (each.requires_grad_() for each in tensors)
        output = torch.addmm(bias, x, weight) if op == "addmm" else torch.cat([bias, bias]) * (x @ weight)
        first = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        sum(each.square().sum() for each in first).backward()
        return [whole(each.grad) for each in tensors]

    torch.testing.assert_close(sw.simulate(run, ranks=2), [run(None)] * 2)
