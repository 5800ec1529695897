"""What an op without a rule may do to its operands, and give back."""

import pytest
import torch

import shardwise as sw
from tests.tensor.oracle import Boxed, assert_matches, grid, values

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.errors.FallbackWarning")
ROWS = sw.Shard(0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_without_a_new_version_reaches_the_operand(mode):
    def statistics(place):
        with mode():
            x, mean, var = map(place, (values(5, 4), values(4), values(4).exp()))
            torch.native_batch_norm(x, None, None, mean, var, True, 0.5, 1e-5)
            return mean.tolist(), var.tolist()

    results = sw.simulate(lambda rank: statistics(lambda x: sw.distribute_tensor(x, grid(3), [ROWS])), ranks=3)
    assert results == [statistics(lambda x: x)] * 3


def test_a_plain_target_counts_its_gradient_once():
    def put(x):
        return torch.zeros(6, dtype=x.dtype).put_(torch.tensor([4, 0, 1, 2]), x)

    assert_matches(put, [values(4)], [ROWS])


def test_a_plain_out_is_resized():
    def into_empty(x):
        out = torch.empty(0, dtype=x.dtype)
        torch.kron(x.detach(), x.detach(), out=out)
        return out

    assert_matches(into_empty, [values(4, 2)], [ROWS])


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_result_counts_its_gradient_once(convert):
    assert_matches(lambda x: convert(x).to_dense(), [values(4, 3)], [ROWS])


@pytest.mark.parametrize("multiply", [torch.matmul, torch.sparse.mm])
def test_a_sparse_operand(multiply):
    assert_matches(lambda x: multiply(values(2, 4).relu().to_sparse(), x), [values(4, 3)], [ROWS])


def test_an_op_without_a_gradient_gets_none_on_a_rank_with_an_empty_piece():
    assert_matches(torch.special.hermite_polynomial_h, [values(2, 3), torch.tensor(2.0).double()], [ROWS, None])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, other: x * other,
        lambda x, other: x.mul(other=other),
        lambda x, other: torch.mul(x, other),
        lambda x, other: torch.cat([x, other]),
        lambda x, other: x @ other,
        lambda x, other: x.clone().add_(other),
        lambda x, other: torch.nn.functional.mse_loss(x, other),
        lambda x, other: torch.kron(x, other),
    ],
)
def test_an_operand_that_handles_ops_itself_gets_the_whole_tensor(function):
    assert_matches(lambda x: function(x, Boxed(values(4, 4, seed=1))), [values(4, 4)], [ROWS])
