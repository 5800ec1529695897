"""The products of small integers are exact, so any order of the sums must give the same bits."""

import itertools

import pytest
import torch

from shardwise._torch import onednn
from shardwise.training.multiplications import counting


def integers(*shape):
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def arrangements(rows, columns):
    yield integers(rows, columns)
    yield integers(columns, rows).t()
    yield integers(rows + 1, 2 * columns)[1:, ::2]
    yield integers(rows + 3, columns)[3:]
    yield integers(1, columns).expand(rows, columns)
    yield torch.complex(integers(rows, columns), integers(rows, columns)).conj().imag


@pytest.mark.parametrize("rows", [1, 16, 37, 130])
def test_operands_of_any_strides(rows, onednn_calls):
    for left, right in itertools.product(arrangements(rows, 5), arrangements(5, 7)):
        for bias in (None, integers(7), integers(14)[::2], torch.ones(()).expand(7)):
            result = onednn.linear(left, right.t(), bias)
            assert torch.equal(result, left @ right + (0 if bias is None else bias))
            assert result.untyped_storage().nbytes() == result.nbytes
    for left, right in itertools.product(arrangements(rows, 5), arrangements(rows, 7)):
        expected = left.t() @ right
        assert torch.equal(onednn.outer_products(left, right), expected)
        assert torch.equal(onednn.outer_products(left, right, integers(5, 7)), expected + integers(5, 7))
        assert torch.equal(onednn.outer_products(left, right, torch.full((5, 7), torch.nan), keep=False), expected)
    assert onednn_calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_product_is_added_in_the_totals_dtype(dtype, onednn_calls):
    left, right = integers(3, 2), integers(2, 7)
    total = torch.full((3, 7), 0.125, dtype=torch.promote_types(dtype, torch.float32))
    onednn.add_product(total, left.to(dtype), right.to(dtype))
    assert torch.equal(total.float(), left @ right + 0.125)
    assert len(onednn_calls) == (dtype is torch.float32)


@pytest.mark.parametrize(("rows", "height"), [(16, 1), (33, 17), (160, 688), (200, 1025)])
def test_outer_products_of_sizes_that_fill_no_vector(rows, height, onednn_calls):
    left, right = integers(rows, height), integers(rows, 19)
    assert torch.equal(onednn.outer_products(left, right), left.t() @ right)
    assert len(onednn_calls) == 1


def test_added_rows_spread_no_infinity(onednn_calls):
    left, right = integers(5, 5), integers(5, 7)
    left[1, 2], right[3, 4] = torch.inf, torch.nan
    found = onednn.linear(left, right.t()), onednn.outer_products(left, right)
    torch.testing.assert_close(found, (left @ right, left.t() @ right), rtol=0, atol=0, equal_nan=True)
    assert len(onednn_calls) == 2


def test_changing_lengths_make_few_shapes(onednn_calls):
    for rows in range(129, 1025, 3):
        onednn.linear(torch.ones(rows, 2), torch.ones(3, 2))
        assert rows <= onednn_calls[-1][0] <= 1.25 * rows
    assert len(set(onednn_calls)) == 12


def test_what_the_kernel_knows_nothing_of_is_left_to_pytorch(onednn_calls, monkeypatch):
    left, right = integers(4, 5), integers(5, 7)
    with counting() as count:
        onednn.linear(left, right.t())
    assert count.total == 4 * 5 * 7
    with torch.autocast("cpu"):
        assert onednn.linear(left, right.t()).dtype == torch.bfloat16
        assert onednn.outer_products(left, left).dtype == torch.float32
    assert torch.equal(torch.vmap(onednn.linear, (0, None))(left[None], right.t())[0], left @ right)
    assert torch.equal(onednn.linear(left.to_sparse(), right.t()), left @ right)
    tracked = left.clone().requires_grad_()
    onednn.linear(tracked, right.t()).sum().backward()
    assert torch.equal(tracked.grad, right.sum(1).expand(4, 5))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        onednn.linear(left, left.t())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    onednn.linear(left, right.t())
    assert not onednn_calls
