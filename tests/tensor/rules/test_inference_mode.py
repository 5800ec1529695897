"""In inference mode PyTorch hands even its composite ops to a subclass, so no rule may call one on a wrapper."""

import pytest
import torch

import shardwise as sw
from tests import models
from tests.tensor.oracle import grid, values, whole
from tests.tensor.rules.test_loss import LOSSES


@pytest.mark.filterwarnings("ignore::shardwise.FallbackWarning")
@pytest.mark.parametrize("placement", [sw.Shard(0), sw.Shard(1), sw.Partial()], ids=str)
def test_every_loss(placement):
    def losses(x, y):
        with torch.inference_mode():
            found = {name: whole(loss(x * 1, y * 1)) for name, (loss, _) in LOSSES.items()}
            return found, whole(x.logsumexp(1)), torch.result_type(x, 1), x.is_same_size(y)

    inputs = values(7, 4), values(7, 4, seed=1)
    results = sw.simulate(
        lambda rank: losses(*(sw.distribute_tensor(x, grid(3), [placement]) for x in inputs)), ranks=3
    )
    expected = losses(*inputs)
    for result in results:
        torch.testing.assert_close(result[:2], expected[:2])
        assert result[2:] == expected[2:]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tp=2", "sp=2", "dp=3", "dp=2,tp=2"])
def test_a_models_own_loss(mesh):
    model, batch = models.build("llama", layers=1).eval(), models.batch("llama")

    def evaluate(model):
        with torch.inference_mode():
            output = model(**batch)
            return whole(output.loss), whole(output.logits)

    results = sw.simulate(
        lambda rank, model: evaluate(sw.parallelize(model, sw.make_mesh(mesh))), (model,), ranks=models.ranks_of(mesh)
    )
    torch.testing.assert_close(results, [evaluate(model)] * len(results), **models.TOLERANCE)
