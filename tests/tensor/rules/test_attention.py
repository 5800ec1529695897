import pytest
import torch
from torch.nn import functional

import shardwise as sw
from tests.tensor.oracle import assert_matches, grid, placed, values

HEADS, TOKENS = sw.Shard(1), sw.Shard(2)
sdpa = functional.scaled_dot_product_attention


def grouped(q, k, v, mask=None):
    return sdpa(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def operands(*shapes):
    return [values(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def heads(queries, keys, rows=2):
    return operands((rows, queries, 5, 4), (rows, keys, 5, 4), (rows, keys, 5, 4))


@pytest.mark.parametrize("placement", [sw.Shard(0), HEADS])
def test_rows_or_heads_cut_with_an_empty_piece_and_a_learned_bias(placement):
    assert_matches(grouped, [*heads(2, 2), values(1, 2, 5, 5)], [placement] * 3 + [sw.Replicate()], ops=[])


@pytest.mark.parametrize("ranks", [2, 4])
def test_groups_of_heads_need_no_traffic(ranks):
    assert_matches(grouped, heads(9, 3), [sw.Shard(1, unit=3), HEADS, HEADS], (ranks,), ops=[])


@pytest.mark.parametrize(("queries", "keys"), [(8, 2), (9, 3), (5, 1)])
def test_whole_key_heads_serve_any_cut_of_the_queries(queries, keys):
    assert_matches(grouped, heads(queries, keys), [HEADS, sw.Replicate(), None], (4,), ops=[])


def test_queries_go_to_their_keys_if_their_cut_parts_a_group():
    assert_matches(grouped, heads(9, 3), [HEADS] * 3, (2,), ops=["all_to_all"] * 2)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4), (6, 4), (6, 2)],
        [(3, 5, 4), (3, 6, 4), (3, 6, 4)],
        [(2, 3, 2, 5, 4), (2, 3, 2, 6, 4), (2, 3, 2, 6, 4)],
        [(2, 3, 5, 4), (1, 1, 6, 4), (3, 6, 4)],
        [(1, 1, 5, 4), (2, 3, 6, 4), (2, 3, 6, 4)],
        [(2, 3, 5, 4), (2, 3, 0, 4), (2, 3, 0, 4)],
    ],
)
@pytest.mark.parametrize("dim", [0, -2])
def test_other_numbers_of_dims_and_broadcasts(shapes, dim):
    assert_matches(sdpa, operands(*shapes), [sw.Shard(dim)] * 3)


def test_keys_and_values_with_different_numbers_of_heads():
    assert_matches(grouped, operands((2, 6, 5, 4), (2, 2, 5, 4), (2, 3, 5, 4)), [HEADS] * 3, (2,))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_output_can_be_viewed_as_on_one_device(dim):
    def merged(x):
        x = x.transpose(1, 2)
        return sdpa(x, x, x).transpose(1, 2).view(2, 5, 12)

    assert_matches(merged, [values(2, 5, 3, 4)], [sw.Shard(dim)], (2,))


def test_dropout_is_that_of_the_attention_weights():
    def run(rank):
        q, k, v = (placed(each, grid(2), [HEADS]) for each in heads(3, 3))
        torch.manual_seed(0)
        expected = functional.dropout((q @ k.mT / 2).softmax(-1), 0.5) @ v
        torch.manual_seed(0)
        torch.testing.assert_close(sdpa(q, k, v, dropout_p=0.5).full_tensor(), expected.full_tensor())
        assert not torch.allclose(sdpa(q, k, v), expected)

    sw.simulate(run, ranks=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: sdpa(q, k, v), "enable_gqa=True"),
        (lambda q, k, v: grouped(q[:, :3], k, v), "must divide"),
        (lambda q, k, v: grouped(q, k[..., :2], v), "width"),
        (lambda q, k, v: grouped(q, k.float(), v), "dtype"),
        (lambda q, k, v: grouped(q, k, v, torch.ones(3, 1, 5, 5).bool()), "does not broadcast"),
    ],
)
def test_every_rank_refuses_operands_that_do_not_fit(call, message):
    def run(rank):
        with pytest.raises(RuntimeError, match=message):
            call(*(placed(each, grid(2), [sw.Shard(0)]) for each in heads(4, 2, rows=1)))

    sw.simulate(run, ranks=2)
