import pytest

from tests.training.experts import mixtures


@pytest.mark.parametrize("mesh", ["dp=2", "ep=3", "tp=2", "pp=2"])
def test_a_mixture_trains_as_on_one_device(mesh):
    mixtures.assert_trains_alike(mixtures.build("gpt_oss", output_router_logits=False), mesh, mixtures.batches()[:1])
