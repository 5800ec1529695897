import collections
import dataclasses

import pytest
import torch

import shardwise as sw
from shardwise.pipelining import TensorChunkSpec, merge_chunks, split_args_kwargs_into_chunks

ROWS, COLUMNS = TensorChunkSpec(0), TensorChunkSpec(1)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Batch:
    ids: torch.Tensor
    name: str


def grid(rows, columns=2):
    return torch.arange(rows * columns, dtype=torch.float64).view(rows, columns)


def test_views_with_extra_rows_first_and_each_length_on_its_own():
    x, scalar = grid(10), torch.tensor(3.0)
    args, kwargs = split_args_kwargs_into_chunks((x, grid(4), scalar, "text", None), None, 4)
    assert [len(chunk[0]) for chunk in args] == [3, 3, 2, 2]
    assert all(len(chunk[1]) == 1 and chunk[2] is scalar and chunk[3:] == ("text", None) for chunk in args)
    assert kwargs == [{}] * 4
    assert args[1][0].data_ptr() == x[3].data_ptr()
    merged = merge_chunks(args)
    torch.testing.assert_close(merged[:3], (x, grid(4), scalar))
    assert merged[3:] == ("text", None)


def test_containers_keep_their_types():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    nest = [Batch(grid(4), "a"), Point(grid(4), 1), CausalLMOutput(logits=grid(4)), grid(4).max(1), torch.Size([4])]
    args, kwargs = split_args_kwargs_into_chunks((nest,), BatchEncoding({"input_ids": grid(4)}), 2)
    (second,) = args[1]
    assert list(map(type, second)) == list(map(type, nest)) and isinstance(kwargs[1], BatchEncoding)
    for cut in (second[0].ids, second[1].x, second[2].logits, second[2]["logits"], kwargs[1].input_ids):
        assert torch.equal(cut, grid(4)[2:])
    (merged,) = merge_chunks(args)
    assert list(map(type, merged)) == list(map(type, nest))
    for whole in (merged[0].ids, merged[2].logits, nest[2].logits, merge_chunks(kwargs).input_ids):
        assert torch.equal(whole, grid(4))


def test_specs_match_by_key_and_serve_a_whole_nest():
    x = grid(4, 6)
    given = {"a": x, "b": [x, x], "c": x, "d": x, "e": Batch(x, "e")}
    spec = {"e": {"name": None, "ids": TensorChunkSpec(-1)}, "d": None, "c": sw.Replicate(), "b": COLUMNS, "a": ROWS}
    args, kwargs = split_args_kwargs_into_chunks((x, 5), given, 2, TensorChunkSpec.from_tuple((1, 0)), spec)
    first = kwargs[0]
    assert [t.shape for t in (args[0][0], first["a"], *first["b"], first["e"].ids)] == [(4, 3), (2, 6), *[(4, 3)] * 3]
    assert first["c"] is first["d"] is x
    merged = merge_chunks(kwargs, spec)
    assert list(merged) == list(given)
    assert all(torch.equal(t, x) for t in (merged["a"], *merged["b"], merged["c"], merged["e"].ids))


def test_merging_needs_only_the_number_of_leaves():
    x = grid(4, 6)
    assert torch.equal(merge_chunks(x.chunk(2, 1), [COLUMNS]), x)
    args, _ = split_args_kwargs_into_chunks(([[x, x], [x, x]],), {}, 2)
    torch.testing.assert_close(merge_chunks(args, [[ROWS, ROWS], [ROWS, ROWS]]), ([[x, x], [x, x]],))
    chunk = {"a": x, "b": x}
    for chunks, spec in [
        ([(chunk,)] * 2, {"b": COLUMNS, "a": ROWS}),
        ([chunk] * 2, [{"b": COLUMNS, "a": ROWS}]),
        ([chunk] * 2, [ROWS, COLUMNS]),
    ]:
        merged = merge_chunks(chunks, spec)
        merged = merged[0] if isinstance(merged, tuple) else merged
        assert (merged["a"].shape, merged["b"].shape) == ((8, 6), (4, 12))
    assert merge_chunks([(x, (x, x))] * 2, ((ROWS, COLUMNS), ROWS))[1][0].shape == (4, 12)
    assert merge_chunks([chunk, {"b": x + 1, "a": x}])["b"][4, 0] == 1


@pytest.mark.parametrize("spec", [None, ROWS, [ROWS], [None], [ROWS, ROWS], sw.Replicate()])
def test_merging_other_values(spec):
    assert merge_chunks([42, 42], spec) == 42
    assert merge_chunks([], spec) == []
    with pytest.raises(ValueError, match=r"chunks\[0\] is 42, but chunks\[1\] is 43"):
        merge_chunks([42, 43], spec)


def test_block_masks_keep_each_rows_number():
    from torch.nn.attention.flex_attention import create_block_mask, create_mask

    def window(row, head, query, key):
        return (query - key).abs() <= row

    mask, shared = (create_block_mask(window, count, 1, 8, 8, device="cpu", BLOCK_SIZE=2) for count in (5, 1))
    args, _ = split_args_kwargs_into_chunks((mask, shared), None, 2)
    assert args[1][1] is shared and torch.equal(args[1][0].to_dense(), mask.to_dense()[3:])
    assert torch.equal(create_mask(args[1][0].mask_mod, 2, 1, 8, 8, "cpu"), create_mask(window, 5, 1, 8, 8, "cpu")[3:])


def test_spec_spelling():
    assert str(ROWS) == repr(ROWS) == "TensorChunkSpec(0)"
    assert (COLUMNS.split_dim, COLUMNS.split_axis) == (1, 1)
    assert TensorChunkSpec.from_dict({"x": 1, "y": (0, None)}) == {"x": TensorChunkSpec(split_dim=1), "y": (ROWS, None)}


@pytest.mark.parametrize("error", [ValueError, AssertionError])
def test_spec_counts(error):
    with pytest.raises(error, match="1 positional arguments, but 2 chunk specs"):
        split_args_kwargs_into_chunks((grid(4),), None, 2, (ROWS, ROWS))
    with pytest.raises(error, match=r"keys \['a', 'b'\], but its chunk spec has \['a'\]"):
        split_args_kwargs_into_chunks((), {"a": grid(4), "b": 1}, 2, None, {"a": ROWS})
    with pytest.raises(error, match="holds 2 values, but its chunk spec holds 1"):
        merge_chunks([(grid(2), grid(2))], [ROWS])
    with pytest.raises(error, match="must be equal"):
        merge_chunks([(grid(2), "a"), (grid(2), "b")], [ROWS, "any spec"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: split_args_kwargs_into_chunks((), {"x": grid(3)}, 4), ValueError, r"kwargs\['x'\] has 3 samples.* 4"),
        (lambda: split_args_kwargs_into_chunks((grid(3),), None, 0), ValueError, "positive integer"),
        (lambda: split_args_kwargs_into_chunks(grid(3), None, 1), TypeError, "args is a tuple"),
        (lambda: split_args_kwargs_into_chunks((grid(3),), None, 1, (0,)), TypeError, r"args\[0\] is 0"),
        (lambda: split_args_kwargs_into_chunks((grid(3),), None, 1, (sw.Partial(),)), TypeError, "Partial"),
        (lambda: merge_chunks([grid(3)], TensorChunkSpec(2)), ValueError, "no dim 2"),
        (lambda: merge_chunks([grid(3), grid(3, 4)]), ValueError, "agree on the other dims"),
        (lambda: merge_chunks([grid(3), grid(3) + 1], sw.Replicate()), ValueError, "must be equal"),
        (lambda: merge_chunks([torch.tensor(1.0), torch.tensor(2.0)]), ValueError, "must be equal"),
        (lambda: merge_chunks([{"a": 1}, {"b": 1}]), ValueError, "one structure"),
        (lambda: TensorChunkSpec("0"), TypeError, "one integer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, sw.DTensor) else tensor


@pytest.mark.parametrize(
    ("ranks", "wanted"),
    [
        (2, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (2, [[0, 1, 3, 4], [2, 5]]),
        (2, [[0, 2], [1]]),
        (2, [[0], [1], [2], [3]]),
        (3, [[0, 2], [1, 3]]),
        (3, [[0, 3, 6], [1, 4], [2, 5]]),
    ],
)
def test_a_sharded_batch_is_cut_where_it_lies_and_all_get_its_rows(ranks, wanted):
    length = sum(map(len, wanted))
    x = grid(length, 4)

    def on_rank(rank):
        mesh = sw.make_mesh(dp=ranks)
        lopsided = sw.Shard(0, [length - 1] + [0] * (ranks - 2) + [1])
        cuts = [sw.Shard(1), sw.Shard(0), lopsided, sw.Replicate(), sw.Partial()]
        batch = (x, *(sw.distribute_tensor(x, mesh, [cut]) for cut in cuts))
        with sw.record() as log:
            args, kwargs = split_args_kwargs_into_chunks(batch, {"t": x.T}, len(wanted), None, {"t": COLUMNS})
            merged = merge_chunks(args)
            alone = [merge_chunks([chunk[index] for chunk in args]) for index in range(len(batch))]
        assert log == []
        for chunk, keywords, rows in zip(args, kwargs, wanted, strict=True):
            for tensor in (*chunk, keywords["t"].T):
                assert tensor.shape == (len(rows), 4) and torch.equal(whole(tensor), x[rows])
            assert chunk[2].to_local().untyped_storage().data_ptr() == batch[2].to_local().untyped_storage().data_ptr()
        for before, after in zip(batch * 2, (*merged, *alone), strict=True):
            assert getattr(after, "placements", None) == getattr(before, "placements", None)
            assert torch.equal(whole(after), x)
        # Results computed from the chunks: the plain one follows the sharded one.
        results = merge_chunks([(chunk[0] * 2, chunk[2] * 2, chunk[3] * 2) for chunk in args])
        assert all(torch.equal(whole(result), 2 * x) for result in results)

    sw.simulate(on_rank, ranks=ranks)


@pytest.mark.parametrize(
    "placements", [[sw.Shard(0), sw.Shard(0)], [sw.Shard(1), sw.Shard(0)], [sw.Shard(0, blocks=2), sw.Replicate()]]
)
def test_gradients_through_split_and_merge_on_two_axes(placements):
    def on_rank(rank):
        x = sw.distribute_tensor(grid(6, 3), sw.make_mesh(a=2, b=2), placements).requires_grad_()
        args, _ = split_args_kwargs_into_chunks((x,), None, 3)
        merged = merge_chunks([chunk * chunk for (chunk,) in args]).full_tensor()
        (merged * grid(6, 3)).sum().backward()
        return merged.detach(), x.grad.full_tensor()

    for merged, gradient in sw.simulate(on_rank, ranks=4):
        assert torch.equal(merged, grid(6, 3) ** 2) and torch.equal(gradient, 2 * grid(6, 3) ** 2)
