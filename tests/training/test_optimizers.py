"""Adam takes the fused kernel where the user leaves the choice open, and gives the one-device weights."""

import copy

import pytest
import torch
from torch.optim import Adam, AdamW

import shardwise as sw
from tests.models import ranks_of
from tests.training.small import EXACT, mlp, regression, seeded, squared_error, whole


def watched(optimizer):
    """Lists what each step was told about fusing."""
    told = []
    optimizer.register_step_pre_hook(lambda *_: told.append(optimizer.param_groups[0]["fused"]))
    return told


def trained(model, kind, options, between=lambda model: None):
    optimizer = kind(model.parameters(), **options)
    told = watched(optimizer)
    for seed in range(3):
        batch = regression(width=2, seed=seed)
        if hasattr(model, "forward_backward"):
            model.forward_backward(batch, loss_fn=squared_error)
        else:
            squared_error(model(batch["input"]), batch).backward()
        between(model)
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: whole(parameter.detach()) for name, parameter in model.named_parameters()}
    return weights, told, optimizer.state_dict()["param_groups"][0]["fused"]


def assert_trains_as_one_device(mesh, kind, options, fuses, between=lambda model: None):
    def run(rank, model):
        return trained(sw.parallelize(model, sw.make_mesh(mesh)), kind, options, between)

    model = seeded(mlp, width=2)
    expected, told, setting = trained(copy.deepcopy(model), kind, options, between)
    assert told == [setting] * 3  # a plain model's optimizer is left alone
    for weights, found_told, found_setting in sw.simulate(run, (model,), ranks=ranks_of(mesh)):
        torch.testing.assert_close(weights, {name: expected[name] for name in weights}, **EXACT)
        assert (found_told, found_setting) == ([True] * 3 if fuses else told, setting)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=3", "pp=2"])  # on 3 ranks, a width of 2 leaves empty pieces
@pytest.mark.parametrize("kind", [Adam, AdamW])
@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True, "maximize": True}])
def test_adam_is_fused_and_gives_the_one_device_weights(mesh, kind, options):
    assert_trains_as_one_device(mesh, kind, options, fuses=True)


class OwnAdam(AdamW):
    pass


@pytest.mark.parametrize(
    ("kind", "options"),
    [(AdamW, {"fused": False}), (AdamW, {"foreach": False}), (AdamW, {"lr": torch.tensor(0.5)}), (OwnAdam, {})],
)
def test_the_users_choice_stands(kind, options):
    assert_trains_as_one_device("dp=2", kind, options, fuses=False)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_stepped_as_on_one_device():
    assert_trains_as_one_device("dp=2", lambda parameters: AdamW(list(parameters) * 2), {}, fuses=False)


def test_a_gradient_in_another_memory_order_meets_the_right_weights():
    def transpose_in_memory(model):
        model[0].weight.grad = model[0].weight.grad.T.contiguous().T

    assert_trains_as_one_device("dp=2", AdamW, {"lr": 0.1}, fuses=True, between=transpose_in_memory)


def on_two_ranks(check, dtype=torch.float64):
    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(dp=2))
        batch = {key: value.to(dtype) for key, value in regression().items()}
        model.forward_backward(batch, loss_fn=squared_error)
        return check(model, AdamW(model.parameters(), lr=0.1), batch)

    return sw.simulate(run, (seeded(mlp).to(dtype),), ranks=2)


def test_half_types_keep_the_bits_of_the_default_kernel():
    def check(model, optimizer, batch):
        weight = model[0].weight
        plain = weight.detach().full_tensor().requires_grad_()
        plain.grad = weight.grad.full_tensor()
        optimizer.step()
        AdamW([plain], lr=0.1).step()
        return torch.equal(weight.full_tensor(), plain)

    assert all(on_two_ranks(check, torch.bfloat16))


def test_a_step_between_forward_and_backward_is_refused_as_on_one_device():
    def check(model, optimizer, batch):
        loss = model(batch["input"]).sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    on_two_ranks(check)


def test_a_step_that_raised_does_not_fix_the_choice():
    def check(model, optimizer, batch):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        assert optimizer.state_dict()["param_groups"][0]["fused"] is None
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        told = watched(optimizer)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
        optimizer.step()
        return told

    assert on_two_ranks(check) == [[None]] * 2


def test_whole_state_from_one_device_is_stepped_as_it_is():
    def check(model, optimizer, batch):
        plain = [parameter.detach().full_tensor().requires_grad_() for parameter in model.parameters()]
        for each, parameter in zip(plain, model.parameters(), strict=True):
            each.grad = parameter.grad.full_tensor()
        other = AdamW(plain, lr=0.1)
        other.step()
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(other.state_dict()))
        other.step()
        optimizer.step()
        torch.testing.assert_close([each.full_tensor() for each in model.parameters()], plain, **EXACT)

    on_two_ranks(check)
