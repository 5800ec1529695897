import pytest
import torch

import shardwise as sw
from shardwise.compat import xla


def five_tensors(rank, ranks):
    generator = torch.Generator().manual_seed(rank)
    return [torch.rand(32, 2 * ranks, 32, generator=generator) for _ in range(5)]


def scatter_in_every_form(rank):
    ranks = xla.world_size()
    inputs = five_tensors(rank, ranks)
    means = [torch.stack(parts).mean(0) for parts in zip(*(five_tensors(r, ranks) for r in range(ranks)), strict=True)]
    expected = [mean[:, 2 * rank : 2 * rank + 2] for mean in means]
    common = (1 / ranks, 1, ranks)
    torch.testing.assert_close(xla.reduce_scatter(xla.REDUCE_SUM, inputs[0], *common), expected[0])
    output = torch.zeros_like(inputs[0])
    assert xla.reduce_scatter(xla.REDUCE_SUM, inputs[0], *common, output=output) is output
    torch.testing.assert_close(output, expected[0])

    two = 2 * inputs[0].nbytes / 2**20
    forms = [(xla.reduce_scatter, {}, 1), (xla.reduce_scatter_bucketized, {}, 1)]
    forms += [(xla.reduce_scatter_bucketized, {"bucket_cap_mb": cap}, calls) for cap, calls in ((0, 5), (two, 3))]
    for scatter, options, calls in forms:
        for outputs in (None, [torch.zeros_like(x) for x in inputs]):
            with sw.record() as log:
                results = scatter(xla.REDUCE_SUM, inputs, *common, output=outputs, **options)
            torch.testing.assert_close(results, expected)
            assert outputs is None or all(a is b for a, b in zip(results, outputs, strict=True))
            assert [event.op for event in log] == ["reduce_scatter"] * calls
    torch.testing.assert_close(inputs, five_tensors(rank, ranks), rtol=0, atol=0)
    return xla.global_ordinal(), xla.xla_device_hw(xla.xla_device())


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_form_of_reduce_scatter_gives_the_slice_of_the_mean(ranks):
    sw.simulate(scatter_in_every_form, ranks=ranks)


def test_launch_takes_its_rank_count_from_the_environment(monkeypatch):
    monkeypatch.setenv("SHARDWISE_RANKS", "3")
    assert xla.launch(scatter_in_every_form) == [(0, "CPU"), (1, "CPU"), (2, "CPU")]
    monkeypatch.setenv("SHARDWISE_RANKS", "many")
    with pytest.raises(ValueError, match="SHARDWISE_RANKS"):
        xla.launch(print)


def test_all_reduce_makes_a_new_tensor_but_overwrites_a_list():
    def work(rank):
        x, weight = torch.tensor([rank + 2.0]), torch.nn.Parameter(torch.tensor([rank + 1.0]))
        assert xla.all_reduce(xla.REDUCE_MUL, x, scale=2).item() == 12
        assert x.item() == rank + 2
        tensors = [x, weight]
        assert xla.all_reduce(xla.REDUCE_MAX, tensors) is tensors
        assert (x.item(), weight.item()) == (3, 2)
        flags = torch.tensor([True, rank == 0])
        assert [xla.all_reduce(op, flags).tolist() for op in (xla.REDUCE_AND, xla.REDUCE_OR)] == [[1, 0], [1, 1]]

    sw.simulate(work, ranks=2)


def test_gathers_fill_buckets_and_grow_outputs_without_touching_their_neighbours():
    def work(rank):
        inputs, flat = [torch.full((2,), float(rank)), torch.full((2,), rank + 10.0)], torch.zeros(6)
        outputs = [flat[:2], flat[2:4]]
        with sw.record() as log:
            assert xla.all_gather(inputs, output=outputs) is outputs
            separate = xla.all_gather_bucketized(inputs, bucket_cap_mb=0)
        assert [x.tolist() for x in outputs] == [x.tolist() for x in separate] == [[0, 0, 1, 1], [10, 10, 11, 11]]
        assert ([event.op for event in log], flat[4:].tolist()) == (["all_gather"] * 3, [0, 0])

    sw.simulate(work, ranks=2)


def test_groups_in_any_order():
    def work(rank):
        groups, x = [[3, 0], [1, 2]], torch.tensor([[rank, rank + 10]])
        copy = x.clone()
        xla.collective_broadcast([copy], 0 if rank in groups[0] else 2, groups)
        xla.mark_step()
        results = [
            xla.all_gather(x, 1, groups),
            xla.reduce_scatter("sum", x, 1, 1, 2, groups),
            xla.all_to_all(x, 1, 0, 2, groups),
            xla.collective_permute(x, [[1, 3], [3, 2]]),
            copy,
        ]
        return [result.tolist() for result in results]

    results = sw.simulate(work, ranks=4)
    assert results[0] == [[[3, 13, 0, 10]], [[23]], [[13], [10]], [[0, 0]], [[0, 10]]]
    assert results[3] == [[[3, 13, 0, 10]], [[3]], [[3], [0]], [[1, 11]], [[0, 10]]]


def test_rendezvous_carries_payloads_and_compares_tags():
    def work(rank):
        assert xla.rendezvous("start", b"x" * rank) == [b"", b"x"]
        assert xla.mesh_reduce("loss", {"loss": rank}, lambda each: [item["loss"] for item in each]) == [0, 1]
        with pytest.raises(sw.CollectiveError, match=r"(?s)load.*save"):
            xla.rendezvous(["load", "save"][rank])

    sw.simulate(work, ranks=2)


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xla.all_reduce("prod", X), "reduce_type"),
        (lambda: xla.all_reduce("sum", X, groups=[[1]]), "exactly one"),
        (lambda: xla.all_reduce("sum", X, groups=[0]), "list of rank lists"),
        (lambda: xla.reduce_scatter("sum", X, 1, 0, 2), "shard_count is 2"),
        (lambda: xla.reduce_scatter("sum", [X, X], 1, 0, 1, output=[X]), "one output for each"),
        (lambda: xla.all_gather(X, output=X.int()), "int32"),
        (lambda: xla.all_to_all(X, 0, 0, 2), "split_count is 2"),
        (lambda: xla.collective_broadcast([X], 1), "global ordinal"),
        (lambda: xla.rendezvous("tag", 3), "payload"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_parameter_is_an_output_only_without_grad():
    def work(rank):
        output = torch.nn.Parameter(torch.zeros(1))
        with pytest.raises(ValueError, match="no_grad"):
            xla.all_gather(torch.ones(1), output=output)
        assert output.tolist() == [0]
        with torch.no_grad():
            return xla.all_gather(torch.ones(1), output=output).tolist()

    assert sw.simulate(work, ranks=2) == [[1, 1]] * 2


def test_a_plain_training_script(tmp_path, capsys):
    x = torch.randn(6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def trained(rows, step):
        weight = torch.ones(2, dtype=torch.float64, device=xla.device(), requires_grad=True)
        optimizer = torch.optim.SGD([weight, torch.ones(1, requires_grad=True)], lr=0.1)
        (rows @ weight).square().mean().backward()
        step(optimizer)
        return weight

    def body(rank):
        weight = trained(x.chunk(3)[rank], lambda optimizer: xla.optimizer_step(optimizer, barrier=True))
        xla.sync(wait=True)
        xla.save({"weight": weight}, tmp_path / f"{rank}.pt")
        xla.master_print("rank", rank)
        assert xla.is_master_ordinal() == xla.is_master_ordinal(local=False) == (rank == 0)
        assert xla.all_gather(torch.tensor([rank]), channel_id=1, use_global_device_ids=True).tolist() == [0, 1, 2]
        assert xla.reduce_scatter("sum", torch.ones(3), 1.0, 0, 3, channel_id=1).tolist() == [3]
        assert xla.rendezvous("all", b"x", replicas=[]) == [b"x"] * 3
        if rank:
            assert xla.rendezvous("some", str(rank), replicas=[1, 2]) == [b"1", b"2"]

    sw.simulate(body, ranks=3)
    assert [path.name for path in tmp_path.iterdir()] == ["0.pt"]
    torch.testing.assert_close(torch.load(tmp_path / "0.pt")["weight"], trained(x, torch.optim.SGD.step))
    assert capsys.readouterr().out == "rank 0\n"
