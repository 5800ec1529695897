import os

import numpy as np
import pytest
import torch

import shardwise as sw
from shardwise import collectives as C


def ops(log):
    return [event.op for event in log]


def test_a_column_is_reduced_in_place_and_the_rest_is_untouched():
    def work(rank):
        x = torch.arange(6.0).view(3, 2) * (rank + 1)
        column = x[:, 0]
        assert C.all_reduce(column, out=column) is column
        return x.tolist()

    assert sw.simulate(work, ranks=2) == [[[0, 1], [6, 3], [12, 5]], [[0, 2], [6, 6], [12, 10]]]


def test_all_to_all_keeps_each_samples_tokens_in_order():
    whole = torch.arange(32).view(2, 4, 4)
    results = sw.simulate(lambda rank: C.all_to_all(whole.chunk(2, 1)[rank], scatter_dim=2, gather_dim=1), ranks=2)
    assert [result.tolist() for result in results] == [piece.tolist() for piece in whole.chunk(2, 2)]


def test_outputs_may_share_memory_with_inputs():
    def work(rank):
        flat = torch.full((4,), rank + 1.0)
        assert C.all_gather(flat[2 * rank : 2 * rank + 2], out=flat).tolist() == [1, 1, 2, 2]
        assert C.reduce_scatter(flat, out=flat[1:3]).tolist() == [2 + 2 * rank] * 2
        shifted = torch.arange(4.0)
        assert C.all_reduce(shifted[:3], out=shifted[1:]).tolist() == [0, 2, 4]
        a, b = torch.ones(2), torch.full((2,), 5.0)
        C.all_reduce([a, a], out=[a, a], bucket_mb=0)
        C.all_reduce([a, b], out=[b, a], bucket_mb=0)
        assert (a.tolist(), b.tolist()) == ([10, 10], [4, 4])

    sw.simulate(work, ranks=2)


def test_scalars_gather_into_a_vector():
    def work(rank):
        x = torch.tensor(float(rank), requires_grad=True)
        gathered = C.all_gather(x)
        (gathered * torch.tensor([1.0, 10.0])).sum().backward()
        return gathered.tolist(), x.grad.item()

    assert sw.simulate(work, ranks=2) == [([0, 1], 2), ([0, 1], 20)]


@pytest.mark.parametrize("call", [C.all_reduce, C.reduce_scatter, C.all_gather])
@pytest.mark.parametrize(("bucket_mb", "calls"), [(None, 1), (0, 5), (0.5, 3), (0.1, 5), (100, 1)])
def test_a_bucket_is_one_call(call, bucket_mb, calls):
    def work(rank):
        tensors = [torch.ones(2**16, dtype=dtype) for dtype in (torch.float32, torch.int32) * 2 + (torch.float32,)]
        with sw.record() as log:
            call(tensors, bucket_mb=bucket_mb)
        return ops(log)

    asked = ["all_gather_lengths"] if call is C.all_gather else []
    assert sw.simulate(work, ranks=2)[0] == asked + [call.__name__] * calls


def test_sizes_save_asking_and_so_does_backward():
    def work(rank):
        with sw.record() as log:
            C.all_gather(torch.ones(rank + 1, requires_grad=True), sizes=[1, 2]).sum().backward()
        y = C.all_to_all(torch.ones(4, requires_grad=True))
        with sw.record() as backward:
            y.sum().backward()
        return ops(log), ops(backward)

    assert sw.simulate(work, ranks=2)[0] == (["all_gather", "reduce_scatter"], ["all_to_all"])


def test_half_types_are_summed_in_single_precision():
    results = sw.simulate(lambda rank: C.all_reduce(torch.tensor(6e4, dtype=torch.float16), "avg").item(), ranks=3)
    assert results == [6e4] * 3


def test_backward_can_be_differentiated_again():
    def work(rank):
        x = torch.tensor([rank + 1.0], requires_grad=True)
        (first,) = torch.autograd.grad(C.all_gather(x).pow(3).sum(), x, create_graph=True)
        return first.item(), torch.autograd.grad(first.sum(), x)[0].item()

    assert sw.simulate(work, ranks=2) == [(6, 12), (24, 24)]


def test_autograd_notices_an_overwritten_tensor():
    def work(rank):
        x = torch.ones(2)
        y = (torch.ones(2, requires_grad=True) * x).sum()
        C.all_reduce(x, out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()

    sw.simulate(work, ranks=2)


def test_parameters_are_overwritten_without_grad_and_inference_tensors_work():
    def work(rank):
        weight = torch.nn.Parameter(torch.full((2,), float(rank)))
        with torch.no_grad():
            C.broadcast(weight, 1, out=weight)
        with torch.inference_mode(rank == 0):
            x = torch.ones(2)
            return weight.tolist(), C.all_reduce(x, out=x).tolist()

    assert sw.simulate(work, ranks=2) == [([1, 1], [2, 2])] * 2


X = torch.ones(4, 4)
DISAGREEMENTS = {
    "dtype": (lambda r: C.all_reduce(X.to([torch.float32, torch.int32][r])), "float32.*int32"),
    "op": (lambda r: C.all_reduce(X, ["sum", "max"][r]), "sum.*max"),
    "scale": (lambda r: C.all_reduce(X, scale=r + 2), "scale=2.*scale=3"),
    "shape": (lambda r: C.all_reduce(X.view(2, 8) if r else X), r"\[4, 4\].*\[2, 8\]"),
    "root": (lambda r: C.broadcast(X, r), "root=0.*root=1"),
    "call": (lambda r: C.all_gather(X) if r else C.all_reduce(X), "all_reduce.*all_gather"),
    "list": (lambda r: C.all_reduce([X] * (2 + r), bucket_mb=0), "of 2.*of 3"),
    "scattered dim": (lambda r: C.reduce_scatter(X, dim=r), "dim 0.*dim 1"),
    "scattered sizes": (lambda r: C.reduce_scatter(X, sizes=[1 + r, 3 - r]), r"\[1, 3\].*\[2, 2\]"),
    "gathered dim": (lambda r: C.all_gather(X, dim=r), r"\[\*, 4\].*\[4, \*\]"),
    "gathered dim with sizes": (lambda r: C.all_gather(X, dim=r, sizes=[4, 4]), "dim 0.*dim 1"),
    "gathered shape": (lambda r: C.all_gather(X.view(2, 8) if r else X), r"\[\*, 4\].*\[\*, 8\]"),
    "gathered dtype": (lambda r: C.all_gather(X.int() if r else X), "float32.*int32"),
    "exchanged dims": (lambda r: C.all_to_all(X, scatter_dim=r), "scatter_dim=0.*scatter_dim=1"),
    "pairs": (lambda r: C.permute(X, [(r, 1 - r)]), r"\(0, 1\).*\(1, 0\)"),
    "permuted shape": (lambda r: C.permute(X.view(2, 8) if r else X, [(0, 1)]), r"\[4, 4\].*\[2, 8\]"),
    "tag": (lambda r: C.barrier(["load", "save"][r]), "load.*save"),
}


def expect_disagreement(rank, name):
    call, message = DISAGREEMENTS[name]
    with pytest.raises(sw.CollectiveError, match=f"(?s){message}") as caught:
        call(rank)
    assert str(caught.value).count("test_tensors.py:") == 2


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_rank_hears_of_a_disagreement(name):
    sw.simulate(expect_disagreement, (name,), ranks=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: C.all_reduce(3.0), TypeError, "must be a tensor"),
        (lambda: C.all_reduce([X, None]), TypeError, r"x\[1\]"),
        (lambda: C.all_reduce(X.to_sparse()), TypeError, "dense"),
        (lambda: C.all_reduce(X.to("meta")), TypeError, "dense"),
        (lambda: C.all_reduce(X, "mean"), ValueError, "sum, avg"),
        (lambda: C.all_reduce(X.int(), "avg"), TypeError, "floating-point"),
        (lambda: C.all_reduce(X.int(), scale=0.5), TypeError, "floating-point"),
        (lambda: C.all_reduce(X, "and"), TypeError, "bool or integer"),
        (lambda: C.all_reduce(X.cfloat(), "max"), TypeError, "no order"),
        (lambda: C.all_reduce(X, out=torch.ones(16)), ValueError, r"\[16\].*\[4, 4\]"),
        (lambda: C.all_reduce(X, out=X.double()), ValueError, "float64"),
        (lambda: C.all_reduce(X, out=torch.ones(4).expand(4, 4)), ValueError, "share memory"),
        (lambda: C.all_reduce(X, out=X.clone().requires_grad_()), ValueError, "no_grad"),
        (lambda: C.all_reduce([X, X], out=[X]), ValueError, "one output for each"),
        (lambda: C.all_reduce([X], bucket_mb=-1), ValueError, "bucket_mb"),
        (lambda: C.all_reduce(X.clone().requires_grad_(), "max").sum().backward(), ValueError, "no backward"),
        (lambda: C.all_reduce(X, group=[0, 0, 1]), ValueError, "different ranks"),
        (lambda: C.all_reduce(X, group=[[0, 1]]), TypeError, "flat list"),
        (lambda: C.all_reduce(X, group=[1 - sw.rank()]), ValueError, "not in the group"),
        (lambda: C.all_reduce(X, group="dp"), TypeError, "A group is"),
        (lambda: C.reduce_scatter(X, dim=2), ValueError, "2 dims"),
        (lambda: C.reduce_scatter(X, sizes=[1, 1]), ValueError, "add up to 2"),
        (lambda: C.all_gather(X, sizes=[4]), ValueError, "each of the 2 ranks"),
        (lambda: C.all_gather(X, sizes=[3, 3]), ValueError, "has length 4"),
        (lambda: C.all_to_all([X]), TypeError, "must be a tensor"),
        (lambda: C.all_to_all(X, gather_dim=5), ValueError, "gather_dim"),
        (lambda: C.broadcast(X, 2), ValueError, "counts within the group"),
        (lambda: C.permute(X, [(0, 1), (1, 1)]), ValueError, "target once"),
        (lambda: C.permute(X, [0, 1]), TypeError, r"\(source, target\)"),
    ],
)
def test_bad_arguments(call, error, message):
    def work(rank):
        with pytest.raises(error, match=message):
            call()

    sw.simulate(work, ranks=2)


def check_repeated_calls(rank):
    """A transport may remember a call. Tensors that only look like the last ones must not be taken for them."""
    for step, stride in enumerate([1, 1, 2, 1]):
        x, out = torch.full((2 * stride,), rank + step + 1.0)[::stride], torch.zeros(4 * stride)[::stride]
        assert C.all_gather(x, out=out).tolist() == [step + 1] * 2 + [step + 2] * 2
        assert C.all_to_all(x, out=out[:2]).tolist() == [step + 1, step + 2]
        assert C.reduce_scatter(x, out=out[:1]).tolist() == [2 * step + 3]
        assert C.all_reduce(x, "max", out=out[:2]).tolist() == [step + 2] * 2
        assert C.all_reduce(x, out=out[:2]).tolist() == [2 * step + 3] * 2
    assert C.all_reduce(x.clone().requires_grad_(), out=torch.zeros(2)).requires_grad
    # Rank 0 repeats its call exactly, but its peer has one element fewer, which changes only the peer's result.
    got = C.all_to_all(torch.full((2 - rank,), rank + 1.0), out=torch.zeros(2 - rank))
    assert got.tolist() == [[1, 2], [1]][rank]


def over_shared_memory(rank):
    check_repeated_calls(rank)
    with sw.record() as log:
        gathered, exchanged = C.all_gather(torch.tensor(rank)), C.all_to_all(torch.tensor([rank, rank + 10]))
    assert (gathered.tolist(), exchanged.tolist()) == ([0, 1], [10 * rank, 10 * rank + 1])
    assert ops(log) == ["all_gather", "all_to_all"]

    for name in DISAGREEMENTS:
        expect_disagreement(rank, name)


def test_processes_need_no_lengths_for_equal_pieces_and_disagree_aloud():
    sw.launch(over_shared_memory)


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 * 2**30, reason="needs 5 GiB free")
def test_a_tensor_over_2_gib():
    def work(rank):
        large, places = torch.zeros(2**31 + 16, dtype=torch.uint8), [0, 2**31 - 1, -1]
        large[places] = rank + 1
        C.all_reduce(large, out=large)
        return large[places].tolist(), large.view(torch.int64).count_nonzero().item()

    assert sw.launch(work) == [([3, 3, 3], 3)] * 2


def test_a_numpy_integer_is_the_same_dim_as_a_plain_one():
    def work(rank):
        dim = np.int64(1) if rank else 1
        piece = C.reduce_scatter(torch.tensor([[1.0, 2.0]]), dim=dim)
        return C.all_to_all(C.all_gather(piece, dim=dim), scatter_dim=dim, gather_dim=dim).tolist()

    assert sw.simulate(work, ranks=2) == [[[2, 2]], [[4, 4]]]
