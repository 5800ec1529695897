import functools
import math
import random

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.sequence import attention, ring
from shardwise.sequence.attention_plan import head_ranks, zigzag
from tests.tensor.oracle import assert_matches, compare, grid, placed, random_placements, values

METHODS = ("ulysses", "ring", "auto")
MASKS = ("none", "causal", "padding", "window", "packed", "blind", "bias", "key bias", "causal padding")
TOKENS = sw.Shard(2)


def mask_of(kind, rng, rows, heads, queries, keys):
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    if kind in ("padding", "causal padding"):
        return key < torch.tensor([rng.randint(0, keys) for _ in range(rows)]).view(-1, 1, 1, 1)
    if kind == "window":
        return (key <= query) & (key > query - 3)
    if kind == "packed":
        return (query >= 3) == (key >= 3)
    if kind == "blind":
        return (values(rows, heads, queries, keys) > 0) & (query % 3 != 1)
    if kind == "bias":
        return values(1, heads, queries, keys).masked_fill((query == 2) | (query == key + 1), -math.inf)
    return values(rows, 1, 1, keys) if kind == "key bias" else None


def operands(rows=2, heads=4, key_heads=4, queries=8, keys=8, width=3, value_width=3):
    shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    return [values(rows, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def attending(method, causal=False, **options):
    def function(q, k, v, mask=None):
        if causal and mask is not None and not isinstance(q, sw.DTensor):  # only some of PyTorch's kernels take both
            seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
            return attention(q, k, v, mask & seen, enable_gqa=True, **options)
        return attention(q, k, v, mask, is_causal=causal, enable_gqa=True, method=method, **options)

    return function


def random_case(rng, mesh, method, anywhere):
    rows, key_heads, queries = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 7]), rng.choice([1, 2, 5, 8, 12, 13])
    heads, keys = key_heads * rng.choice([1, 1, 2, 3]), rng.choice([queries, queries, rng.randint(1, 12)])
    inputs = operands(rows, heads, key_heads, queries, keys, value_width=rng.choice([3, 3, 2]))
    kind = rng.choice(MASKS)
    mask = mask_of(kind, rng, rows, heads, queries, keys)
    inputs += [] if mask is None else [mask]
    placements = [random_placements(rng, each.shape, mesh.shape, each.is_floating_point()) for each in inputs]
    if not anywhere:
        placements[:3] = [[TOKENS] * mesh.ndim] * 3
    if mask is not None and rng.random() < 0.4:
        placements[3] = None
    function = attending(method, "causal" in kind, scale=rng.choice([None, 0.3]))
    try:
        compare(function, inputs, mesh, placements)
    except Exception as error:
        error.add_note(f"{kind}: {[list(each.shape) for each in inputs]} in {placements}")
        raise


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(2,), (3,), (4,), (2, 2), (1, 2)])
def test_random_cases_match_one_device(method, shape):
    def run(rank):
        rng = random.Random(f"{method}{shape}")
        for case in range(30):
            random_case(rng, grid(*shape), method, anywhere=case % 2)

    sw.simulate(run, ranks=math.prod(shape))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("ranks", "heads", "length"), [(2, 4, 5), (4, 7, 8), (4, 1, 3)])
def test_lengths_and_heads_that_do_not_divide(method, ranks, heads, length):
    inputs = operands(2, heads, heads, length, length)
    assert_matches(attending(method, causal=True), inputs, [TOKENS] * 3, (ranks,))


@pytest.mark.parametrize("kind", MASKS)
def test_a_ring_in_several_tiles(kind, monkeypatch):
    monkeypatch.setattr(ring, "_TILE", 2)
    monkeypatch.setattr(ring, "_FUSED_TILE", 3)
    mask = mask_of(kind, random.Random(1), 2, 4, 17, 17)
    inputs = operands(2, 4, 2, 17, 17) + ([] if mask is None else [mask])
    assert_matches(attending("ring", "causal" in kind), inputs, [TOKENS, TOKENS, TOKENS, None][: len(inputs)], (2,))


@pytest.mark.parametrize("method", METHODS)
def test_rows_hidden_by_the_least_float_attend_evenly_as_on_one_device(method):
    mask = torch.zeros(8, 8, dtype=torch.float64).masked_fill(values(8, 8) > 0, torch.finfo(torch.float64).min)
    mask[3] = torch.finfo(torch.float64).min
    assert_matches(attending(method), [*operands(), mask], [TOKENS, TOKENS, TOKENS, None])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("text_first", [True, False])
def test_whole_text_joined_to_cut_video(method, text_first):
    def joint(video, text):
        tokens = torch.cat([text, video] if text_first else [video, text], 2)
        return attention(tokens, tokens.sin(), tokens.cos(), method=method).split([4, 7] if text_first else [7, 4], 2)

    assert_matches(joint, [values(2, 3, 7, 4), values(2, 3, 4, 4)], [TOKENS, None])


def test_cross_attention_to_whole_keys_sends_nothing():
    assert_matches(attending("auto"), operands(keys=5), [TOKENS, sw.Replicate(), None], ops=[])


def test_ulysses_moves_only_queries_keys_values_and_the_output():
    def run(rank):
        q, k, v = (placed(each, grid(2), [TOKENS]) for each in operands(heads=8))
        with sw.record() as forward:
            output = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        with sw.record() as backward:
            output.to_local().sum().backward()
        assert output.placements == (TOKENS,)
        for log in (forward, backward):
            assert [call.op for call in log] == ["all_to_all"] * 2
            assert 2 * sum(call.nbytes for call in log) == sum(each.to_local().nbytes for each in (q, k, v, output))

    sw.simulate(run, ranks=2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 2)])
def test_some_of_queries_keys_and_values_are_frozen(method, trained):
    def partly_frozen(*inputs):
        inputs = [each if place in trained else each.detach() for place, each in enumerate(inputs)]
        return attending(method, causal=True)(*inputs)

    assert_matches(partly_frozen, operands(2, 4, 2, 7, 7), [TOKENS] * 3, (3,))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("heads", "length"), [(1, 6), (4, 1)])
def test_a_rank_without_work_recomputes_with_the_others(method, heads, length):
    recomputed = functools.partial(checkpoint, attending(method, causal=True), use_reentrant=False)
    assert_matches(recomputed, operands(2, heads, heads, length, length), [TOKENS] * 3, (2,))


def test_second_derivatives_pass_the_exchange():
    def slope(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            output = attention(q, k, v, is_causal=True, method="ulysses")
        return torch.autograd.grad(output.square().sum(), (q, k, v), create_graph=True)

    assert_matches(slope, operands(queries=5, keys=5), [TOKENS] * 3, (2,))


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= {each.shape for each in tree_leaves(result) if torch.is_tensor(each) and not each.is_meta}
        return result


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_no_rank_of_a_ring_holds_all_keys_or_all_scores(dropout):
    def run(rank):
        q, k, v = (placed(each, grid(4), [TOKENS]) for each in operands(1, 2, 2, 64, 64))
        with Shapes() as shapes:
            attention(q, k, v, None, dropout, True, method="ring").to_local().sum().backward()
        assert max(max(shape) for shape in shapes.seen if len(shape) == 4) == 16

    sw.simulate(run, ranks=4)


@pytest.mark.parametrize("places", [2, 3, 4])
def test_a_ring_shares_causal_work_evenly(places):
    shares = zigzag(24 * places, places)
    assert len({sum(token + 1 for span in spans for token in range(*span)) for spans in shares}) == 1


def test_auto_uses_a_ring_only_as_far_as_heads_run_short():
    cases = [(4, 8), (2, 3), (4, 2), (4, 5), (4, 1), (3, 2)]
    assert [head_ranks("auto", ranks, key_heads) for ranks, key_heads in cases] == [4, 2, 2, 2, 1, 1]


def test_dropout_does_not_depend_on_the_cut_or_the_method():
    def outcome(placement, method):
        inputs = [*operands(3, 4, 2, 9, 9), values(1, 4, 9, 9)]
        leaves = [placed(each, grid(4), [placement]) for each in inputs]
        torch.manual_seed(3)
        output = attention(*leaves, 0.4, True, enable_gqa=True, method=method).full_tensor()
        (output * values(*output.shape)).sum().backward()
        return output, [each.grad.full_tensor() for each in leaves]

    def run(rank):
        whole = outcome(sw.Replicate(), "auto")
        for placement, method in [(sw.Shard(0), "auto"), (sw.Shard(1), "auto"), *((TOKENS, each) for each in METHODS)]:
            torch.testing.assert_close(outcome(placement, method), whole)

    sw.simulate(run, ranks=4)


@pytest.mark.parametrize("method", METHODS)
def test_autocast(method):
    def run(rank):
        q, k, v = (each.float() for each in operands(key_heads=2, queries=20, keys=20, width=8, value_width=8))
        plain = [each.requires_grad_() for each in (q, k, v.bfloat16())]
        cut = [placed(each, grid(4), [TOKENS]) for each in plain]
        with torch.autocast("cpu"):
            expected, actual = attending(method, True)(*plain), attending(method, True)(*cut).full_tensor()
        (expected.sum() + actual.sum()).backward()
        found = [actual, *(each.grad.full_tensor() for each in cut)]
        torch.testing.assert_close(found, [expected, *(each.grad for each in plain)], rtol=0.03, atol=0.03)

    sw.simulate(run, ranks=4)


def test_ranks_outside_the_mesh_take_no_part():
    def run(rank):
        mesh, inputs = sw.DeviceMesh("cpu", [2, 0]), operands()
        output = attention(*(placed(each, mesh, [TOKENS]) for each in inputs), method="ring")
        assert output.shape == (2, 4, 8, 3)
        if rank != 1:
            torch.testing.assert_close(output.full_tensor(), attention(*inputs))

    sw.simulate(run, ranks=3)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="auto, ulysses, ring"):
        attention(*operands(), method="star")
