import math

import pytest
import torch
from torch import nn
from torch.nn.utils import get_total_norm

import shardwise as sw
from tests import models
from tests.training import small
from tests.training.test_live import BATCH, Headed, assert_as_on_one_device


def test_norms_of_one_stage_are_refused_unless_they_are_meant():
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(pp=2)).forward_backward(BATCH, loss_fn=small.cross_entropy)
        with pytest.raises(sw.ShardwiseError, match=r"Use model\.clip_grad_norm_"):
            get_total_norm(each.grad for each in model.parameters())
        with pytest.raises(sw.ShardwiseError, match=r"Use model\.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(list(model.parameters()), 1)
        with pytest.raises(sw.ShardwiseError, match="LBFGS takes dot products"):
            torch.optim.LBFGS(model.parameters()).step(lambda: 0)
        nn.utils.clip_grad_norm_(model.layers[2 * rank].parameters(), math.inf)
        return {name: get_total_norm([each.grad]).item() for name, each in model.named_parameters()}

    model = small.seeded(Headed)
    first, last = sw.simulate(run, (model,), ranks=2)
    expected = small.plain_step(model, BATCH, small.cross_entropy)[1]
    assert first | last == pytest.approx({name: each.norm().item() for name, each in expected.items()})


@pytest.mark.parametrize("mesh", ["pp=2", "fsdp=2"])
@pytest.mark.parametrize("fused", [None, True])
def test_all_ranks_skip_a_step_that_overflows_on_one(mesh, fused):
    def program(model, place, rank):
        spoil = model.embedding.weight.register_hook(lambda grad: grad * math.inf)
        model, scaler = place(model), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, fused=fused)

        def loss_fn(output, batch):
            return scaler.scale(small.cross_entropy(output, batch))

        for _ in range(2):
            if hasattr(model, "forward_backward"):
                model.forward_backward(BATCH, loss_fn=loss_fn)
            else:
                loss_fn(model(BATCH["tokens"]), BATCH).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            spoil.remove()
        return scaler.get_scale(), getattr(model, "full_state_dict", model.state_dict)()

    assert_as_on_one_device(program, small.seeded(Headed).float(), mesh, {})


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters, norms):
        super().__init__(parameters, {})
        self.norms = norms

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        for parameter, norm in zip(parameters, self.norms([each.grad for each in parameters]), strict=True):
            parameter.sub_(parameter.grad / norm)


@pytest.mark.parametrize("mesh", ["pp=2", "fsdp=2,pp=2"])
def test_an_optimizer_that_relates_parameters_is_found_out(mesh):
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(mesh)).forward_backward(BATCH, loss_fn=small.cross_entropy)
        Normalised(model.parameters(), lambda grads: [each.norm().item() + 1 for each in grads]).step()
        Normalised(model.parameters(), lambda grads: torch.stack([each.norm() for each in grads])).step()
        for total in (
            lambda grads: torch.stack([each.norm() for each in grads]).norm(),
            lambda grads: sum(each.norm().item() ** 2 for each in grads),
        ):
            with pytest.raises(sw.ShardwiseError, match="Normalised takes dot products or norms across"):
                Normalised(model.parameters(), lambda grads: [total(grads)] * len(grads)).step()  # noqa: B023

    sw.simulate(run, (small.seeded(Headed),), ranks=models.ranks_of(mesh))
