"""A run that is saved on one mesh and continued on another is the run that was never broken."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import shardwise as sw
from tests import models
from tests.training.checkpoints.small import Small, assert_equal, on_mesh, placed, save_trained, take_steps, weights_of


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_three_meshes_give_the_unbroken_run(tmp_path, name):
    data = models.batches(name)

    def grouped(model, lr):
        matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == wide] for wide in (True, False))
        return optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=lr, eps=1e-4)

    def leg(rank, model, mesh, step):
        model = sw.parallelize(model, sw.make_mesh(mesh))
        optimizer = grouped(model, lr=9.0 if step else 0.02)
        if step:
            assert sw.load(tmp_path, model, optimizer) == {"step": step}
        model.forward_backward(data[step])
        optimizer.step()
        sw.save(tmp_path, model, optimizer, {"step": step + 1})
        return model.full_state_dict()

    for step, mesh in enumerate(["pp=2,tp=2", "fsdp=3", "pp=2"]):
        results = sw.simulate(leg, (models.build(name, seed=step), mesh, step), ranks=models.ranks_of(mesh))
    plain = models.build(name)
    optimizer = grouped(plain, lr=0.02)
    for batch in data:
        plain(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(results, [plain.state_dict()] * 2, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mesh", [None, "fsdp=2", "pp=2,dp=2"])
def test_resuming_is_exact_with_dropout_on(tmp_path, mesh):
    def run(resume):
        model = placed(Small(seed=resume, dropout=0.5), mesh)
        optimizer = optim.AdamW(model.parameters(), lr=0.1)
        torch.manual_seed(100 * resume + sw.rank())
        random.seed(resume), np.random.seed(resume)
        if resume:
            sw.load(tmp_path, model, optimizer)
        else:
            take_steps(model, optimizer, [0, 1])
            sw.save(tmp_path, model, optimizer)
        take_steps(model, optimizer, [2, 3])
        return weights_of(model), torch.rand(2), random.random(), np.random.randn()

    unbroken = on_mesh(mesh, lambda: run(resume=0))
    assert_equal(on_mesh(mesh, lambda: run(resume=1)), unbroken)


OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True, "betas": (0.8, 0.9), "lr": torch.tensor(0.05)},
    "AdamW": {"fused": True},
    **{name: {} for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"]},
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_stock_optimizers_across_meshes(tmp_path, kind):
    def leg(mesh, steps):
        model = placed(Small(seed=steps[0]), mesh)
        optimizer = getattr(optim, kind)(model.parameters(), **{"lr": 0.05, **OPTIMIZERS[kind]})
        if steps[0]:
            sw.load(tmp_path, model, optimizer)
        take_steps(model, optimizer, steps)
        sw.save(tmp_path, model, optimizer)
        return weights_of(model)

    expected = leg(None, range(4))
    for step, mesh in enumerate([None, "pp=2,fsdp=2", "fsdp=3", None]):
        found = on_mesh(mesh, lambda: leg(mesh, [step]))[0]  # noqa: B023
    torch.testing.assert_close(found, expected)


def test_state_that_is_not_one_tensor_for_each_parameter(tmp_path):
    def run(model, optimizer):
        def loss():
            optimizer.zero_grad()
            value = model(torch.arange(5), torch.arange(5) + 1)
            value.backward()
            return value

        optimizer.step(loss)

    pairs = [(model, optim.LBFGS(model.parameters(), max_iter=3)) for model in (Small(0), Small(1))]
    run(*pairs[0])
    sw.save(tmp_path, *pairs[0])
    sw.load(tmp_path, *pairs[1])
    for pair in pairs:
        run(*pair)
    assert_equal(*(weights_of(model) for model, _ in pairs))


def test_groups_that_some_stages_lack_and_several_optimizers(tmp_path):
    def make(mesh, rates):
        model = placed(Small(), mesh)
        groups = [{"params": list(block.parameters()), "lr": lr} for block, lr in zip(model.blocks, rates, strict=True)]
        rest = [each for name, each in model.named_parameters() if "blocks" not in name]
        return model, [optim.Adam([group for group in groups if group["params"]]), optim.SGD(rest, lr=rates[0])]

    def load(mesh):
        model, optimizers = make(mesh, (1, 1))
        sw.load(tmp_path, model, optimizers)
        return [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]

    on_mesh("pp=2", lambda: sw.save(tmp_path, *make("pp=2", (0.1, 0.2))))
    assert load(None) == [0.1, 0.2, 0.1]
    sw.save(tmp_path, *make(None, (0.3, 0.4)))
    assert on_mesh("pp=2", lambda: load("pp=2")) == [[0.3, 0.3], [0.4, 0.3]]


def test_each_element_is_written_once(tmp_path):
    save_trained(tmp_path, "pp=2,dp=2,fsdp=2")
    stored = [pair for path in tmp_path.glob("*.safetensors") for pair in load_file(path).items()]
    counts = {
        kind: sum(each.numel() for key, each in stored if key.startswith(kind)) for kind in ("model", "optimizer")
    }
    parameters = sum(each.numel() for each in Small().parameters())
    assert counts == {"model": parameters + 5, "optimizer": 2 * (parameters - 1)}  # the scalar's state is in the JSON
    assert sum(key.startswith("random") for key, _ in stored) == 3


def test_extra_comes_back_as_it_was(tmp_path):
    extra = {"best": math.inf, "shape": (1, [2.5, None]), "by_step": {3: "é"}, "$float": True, "big": 2**70}
    sw.save(tmp_path, Small(), extra=extra)
    assert sw.load(tmp_path, Small()) == extra
    with pytest.raises(TypeError, match="extra/loss is a Tensor"):
        sw.save(tmp_path, Small(), extra={"loss": torch.ones(())})
    assert sw.load(tmp_path, Small()) == extra


class Odd(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.wave = nn.Parameter(torch.full((3, 2), value * (1 + 2j), dtype=torch.complex128))
        self.filter = nn.Parameter(torch.arange(24.0).view(2, 3, 2, 2).mul(value).to(memory_format=torch.channels_last))
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("flags", torch.tensor([value == 1, False]))
        self.register_buffer("coarse", torch.full((3,), value, dtype=torch.bfloat16))
        self.notes = {"value": value, "table": torch.arange(3) * value}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_odd_tensors_and_extra_state(tmp_path):
    on_mesh("fsdp=2", lambda: sw.save(tmp_path, placed(Odd(1), "fsdp=2")))
    model = Odd(2)
    assert sw.load(tmp_path, model) is None
    assert_equal(model.state_dict(), Odd(1).state_dict())


def test_a_model_that_was_sharded_by_hand_and_has_another_dtype(tmp_path):
    def sharded(seed, placement, dtype):
        torch.manual_seed(seed)
        layer = nn.Linear(6, 4).to(dtype)
        layer.weight = nn.Parameter(sw.distribute_tensor(layer.weight.detach(), sw.make_mesh(tp=-1), [placement]))
        return layer

    def load():
        layer = sharded(1, sw.Shard(0), torch.float64)
        sw.load(tmp_path, layer)
        return layer.weight.full_tensor(), layer.bias

    on_mesh("tp=2", lambda: sw.save(tmp_path, sharded(0, sw.Shard(1, blocks=3), torch.float32)))
    torch.manual_seed(0)
    assert_equal(on_mesh("tp=3", load)[2], tuple(nn.Linear(6, 4).double().parameters()))


@pytest.mark.parametrize("mesh", [None, "fsdp=3"])
def test_format_version_1_opens(mesh):
    """Every release must open this folder as it is. Never write it again: a new format gets a new folder."""

    def run():
        model = placed(Small(), mesh)
        optimizer = optim.AdamW(model.parameters())
        extra = sw.load(Path(__file__).parent / "version1", model, optimizer)
        assert extra == {"step": 1, "best": math.inf, "position": (2, 3), "seen": {1: "one"}}
        assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (0.25, (0.5, 0.75))
        for name, parameter in model.named_parameters():
            expected = torch.arange(parameter.numel(), dtype=torch.float64).view(parameter.shape) + len(name)
            state = optimizer.state[parameter]
            assert torch.equal(parameter, expected) and state["step"] == 1
            assert torch.equal(state["exp_avg"], -expected) and torch.equal(state["exp_avg_sq"], 2 * expected)
        assert (model.shift.tolist(), model.seed) == ([0, 1, 2, 3], 5)
        assert random.random() == random.Random(11).random()
        assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(11)))

    on_mesh(mesh, run)
