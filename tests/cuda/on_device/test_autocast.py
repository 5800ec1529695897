"""Under CUDA's autocast, an op on sharded tensors has the dtype that it has on one device."""

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from tests.training.small import whole

OPS = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "softmax with a dtype": lambda x: x.softmax(1, torch.bfloat16),
    "special.softmax": lambda x: torch.special.softmax(x, 1),
    "softmin": lambda x: F.softmin(x, 1),
    "layer_norm": lambda x: F.layer_norm(x, [6]),
    "rms_norm": lambda x: F.rms_norm(x, [6]),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "instance_norm": lambda x: F.instance_norm(x[None]),
    "normalize": lambda x: F.normalize(x),
    "sum": lambda x: x.sum(1),
    "sum of all": lambda x: x.sum(),
    "sum_to_size": lambda x: x.sum_to_size(4, 1),
    "nansum": lambda x: x.nansum(1),
    "mean": lambda x: x.mean(1),
    "nanmean": lambda x: x.nanmean(1),
    "prod": lambda x: x.prod(1),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(1),
    "cumsum_": lambda x: x.clone().cumsum_(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "var": lambda x: x.var(1),
    "std": lambda x: x.std(1),
    "norm": lambda x: x.norm(dim=1),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, 3, 1),
    "max norm": lambda x: torch.linalg.vector_norm(x, torch.inf, 1),
    "linalg.norm": lambda x: torch.linalg.norm(x),
    "dist": lambda x: torch.dist(x, x / 2),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x + 1),
    "pairwise_distance": lambda x: F.pairwise_distance(x, x / 2),
    "trace": lambda x: x.trace(),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.arange(4, device="cuda")),
    "soft cross_entropy": lambda x: F.cross_entropy(x, x / 6),
    "nll_loss": lambda x: F.nll_loss(x, torch.arange(4, device="cuda")),
    "mse_loss": lambda x: F.mse_loss(x, x / 2),
    "kl_div": lambda x: F.kl_div(x, x, reduction="batchmean"),
    "matmul": lambda x: x.float() @ x.float().T,
    "linear": lambda x: F.linear(x.float(), x.float(), x.float()[:, 0]),
    "addmm": lambda x: torch.addmm(x.float()[:, 0], x.float(), x.float().T),
    "einsum": lambda x: torch.einsum("ij,kj->ik", x.float(), x.float()),
    "vecdot": lambda x: torch.linalg.vecdot(x, x),
    "dot": lambda x: torch.dot(x[0], x[1].float()),
    "conv1d": lambda x: F.conv1d(x.float()[None], torch.ones(2, 4, 3, device="cuda"), torch.ones(2, device="cuda")),
    "interpolate": lambda x: F.interpolate(x[None], scale_factor=2),
    "exp": lambda x: x.exp(),
    "addcmul": lambda x: torch.addcmul(x, x.float(), x),
    "index_put": lambda x: x.index_put((torch.arange(2, device="cuda"),), x[2:].float()),
    "scatter_add": lambda x: x.scatter_add(1, torch.zeros(4, 6, dtype=torch.long, device="cuda"), x.float()),
}


@pytest.mark.filterwarnings("ignore::shardwise.errors.FallbackWarning")
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", OPS)
def test_dtype_and_value(name, dim):
    x = torch.rand(4, 6, generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)
    op = torch.autocast("cuda", torch.bfloat16)(OPS[name])

    def run(rank):
        return whole(op(sw.distribute_tensor(x, sw.DeviceMesh("cuda", [0, 1, 2]), [sw.Shard(dim)])))

    expected = op(x)
    # In some float32 results, one device has rounded a step to bfloat16.
    loose = expected.dtype == torch.bfloat16 or "cross_entropy" in name
    tolerance = 2e-2 if loose else 1e-5
    torch.testing.assert_close(sw.simulate(run, ranks=3), [expected] * 3, rtol=tolerance, atol=tolerance)
