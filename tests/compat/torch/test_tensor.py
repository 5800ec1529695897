import copy
import itertools
import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from shardwise.compat.torch.device_mesh import DeviceMesh, init_device_mesh
from shardwise.compat.torch.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor, ones
from shardwise.compat.torch.tensor.debug import CommDebugMode, visualize_sharding
from shardwise.compat.torch.tensor.experimental import local_map
from shardwise.compat.torch.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    parallelize_module,
)
from tests.compat.torch.scripts import gradients

OPS = torch.ops.c10d_functional


def on_ranks(ranks):
    """Runs a test on simulated ranks, with a mesh of them all."""

    def decorate(body):
        return lambda: sw.simulate(lambda rank: body(rank, init_device_mesh("cpu", (ranks,))), ranks=ranks) and None

    return decorate


def values(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@on_ranks(4)
def test_meshes(rank, line):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert mesh is sw.make_mesh(dp=2, tp=2)
    assert mesh["tp"].get_rank() == rank
    assert DeviceMesh.from_group(mesh.get_group("dp"), "cpu").mesh.tolist() == [rank % 2, rank % 2 + 2]
    assert mesh["dp", "tp"]._flatten("all") is mesh["all"]
    assert mesh["all"].get_local_rank() == rank
    with mesh:
        with line:
            assert ones(4).device_mesh is line
        assert DTensor.from_local(local_tensor=torch.ones(2)).device_mesh is mesh
    for error, message, call in [
        (RuntimeError, "No mesh is given", lambda: ones(4)),
        (RuntimeError, "several axes", mesh.get_group),
        (KeyError, "no axis 'pp'", lambda: mesh["pp"]),
        (RuntimeError, "different axis names", lambda: init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "a"))),
        (RuntimeError, "from 0 to 3", lambda: init_device_mesh("cpu", (8,))),
        (
            ValueError,
            "not this rank's axes",
            lambda: DeviceMesh.from_group(mesh.get_all_groups()[::-1], "cpu", mesh.mesh),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@on_ranks(3)
def test_reduce_ops(rank, mesh):
    ops = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}
    for op, reduce in ops.items():
        terms = values(3, 4, 2).requires_grad_()
        own = terms[rank].detach().requires_grad_()
        x = DTensor.from_local(own, mesh, [Partial(op)])
        assert x.placements == (Partial(op),)
        assert x.redistribute(mesh, [Partial(op)]) is x
        assert_close(x.to_local(), own)
        assert_close(x.redistribute(mesh, [Replicate()]).to_local(), reduce(terms, 0))
        assert_close(copy.deepcopy(x.detach()).full_tensor(), reduce(terms, 0))
        x.redistribute(mesh, [Shard(0)]).square().sum().backward()
        reduce(terms, 0).square().sum().backward()
        assert_close(own.grad, terms.grad[rank])
        if op != "product":
            assert_close(distribute_tensor(values(4), mesh, [Partial(op)]).full_tensor(), values(4))
    x = DTensor.from_local(torch.full((2,), float(rank)), mesh, [Partial("max")])
    assert x.add_(1).placements == (Replicate(),)
    assert x.to_local().tolist() == [3, 3]
    x = DTensor.from_local(torch.ones(2), mesh, [Partial("max")]).requires_grad_()
    x.to_local().sum().backward()
    assert x.grad.tolist() == [1, 1]
    own = torch.ones(2)
    x = DTensor.from_local(own, mesh, [Partial("avg")])
    own.add_(1)
    with pytest.raises(sw.ShardwiseError, match="changed in place"):
        x.full_tensor()
    with pytest.raises(ValueError, match="from_local"):
        ones(2, device_mesh=mesh, placements=[Partial("max")])


@on_ranks(3)
def test_grad_placements(rank, mesh):
    for placement, times in ((Partial(), 6), (Partial("avg"), 2)):
        for take in (DTensor.full_tensor, lambda x, **given: x.redistribute(mesh, [Replicate()]).to_local(**given)):
            x = distribute_tensor(values(4, 2).requires_grad_(), mesh, [Shard(0)])
            (take(x, grad_placements=[placement]) * (rank + 1)).sum().backward()
            assert_close(x.grad.full_tensor(), torch.full((4, 2), times).double())
    own, weight = values(2).requires_grad_(), distribute_tensor(values(3, 2), mesh, [Shard(0)])
    (DTensor.from_local(own, mesh, grad_placements=[Partial()]) * weight).sum().backward()
    assert_close(own.grad, values(3, 2)[rank])
    with pytest.raises(ValueError, match="Keep each Shard"):
        x.to_local(grad_placements=[Replicate()])

    scale = distribute_tensor(values(2).requires_grad_(), mesh)
    mapped = local_map(torch.mul, [Shard(0)], ([Shard(0)], [Replicate()]), ([Shard(0)], [Partial()]))
    mapped(weight, scale).sum().backward()
    assert_close(scale.grad.full_tensor(), values(3, 2).sum(0))


@on_ranks(3)
def test_keywords_of_from_local_and_redistribute(rank, mesh):
    whole = values(2, 4).t()
    own = [*whole.chunk(3), torch.tensor([]).double()][rank]
    with sw.record() as log:
        x = DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    assert (log, x.stride()) == ([], whole.stride())
    assert_close(x.full_tensor(), whole)
    assert DTensor.from_local(torch.tensor([rank]), mesh, run_check=True).tolist() == [0]
    with pytest.raises(ValueError, match="different kinds"):
        DTensor.from_local(torch.ones(rank + 1), mesh, run_check=True)
    with pytest.raises(ValueError, match="give this rank a shard"):
        DTensor.from_local(torch.ones(1), mesh, [Shard(0)], shape=(6,), stride=(1,))

    x = distribute_tensor(torch.ones(6, requires_grad=True), mesh, [Shard(0)])
    with sw.record() as log:
        y = x.redistribute(mesh, [Replicate()], async_op=True, forward_dtype=torch.half, backward_dtype=torch.double)
        y.to_local(grad_placements=[Partial()]).sum().backward()
    assert [(event.op, event.nbytes) for event in log] == [("all_gather", 2 * 2), ("reduce_scatter", 6 * 8)]
    assert y.dtype == torch.half
    assert_close(x.grad.full_tensor(), torch.full((6,), 3.0))


@on_ranks(4)
def test_distribute(rank, line):
    mesh = init_device_mesh("cpu", (2, 2))
    assert distribute_tensor(torch.full((2,), rank), mesh, [Shard(0), Replicate()], src_data_rank=1).tolist() == [3, 3]
    assert distribute_tensor(torch.ones(1), line, [Partial()]).to_local().item() == 0.25
    with pytest.raises(ValueError, match="redistribute"):
        distribute_tensor(ones(4, device_mesh=line), line, [Shard(0)])

    plain = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    model = distribute_module(
        copy.deepcopy(plain),
        line,
        input_fn=lambda module, inputs, mesh: DTensor.from_local(inputs[0], mesh, [Shard(0)]),
        output_fn=lambda module, output, mesh: output.full_tensor(),
    )
    for module, x in ((model, values(8, 3).chunk(4)[rank]), (plain, values(8, 3))):
        (module(x) * values(8, 3)).sum().backward()
    assert_close(gradients(model), gradients(plain))
    assert_close(model[1].running_mean.full_tensor(), plain[1].running_mean)
    with pytest.raises(RuntimeError, match="already"):
        distribute_module(model, line)


@on_ranks(3)
def test_tied_weights_stay_tied(rank, mesh):
    plain = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)).double()
    plain[1].weight = plain[0].weight
    for first in (ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate())):
        plain.zero_grad()
        model = copy.deepcopy(plain)
        parallelize_module(model, mesh, {"0": first, "1": ColwiseParallel(output_layouts=Replicate())})
        for module in (model, plain):
            module(torch.tensor([1, 6, 3])).square().sum().backward()
        assert_close(gradients(model), gradients(plain))
    with pytest.warns(UserWarning, match="were one weight"):
        parallelize_module(plain, mesh, {"1": ColwiseParallel()})


@on_ranks(2)
def test_prepared_arguments_and_bad_plans(rank, mesh):
    class Pair(nn.Module):
        def forward(self, x, scale, *, y):
            return x * scale + y, scale

    style = PrepareModuleInputOutput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        input_kwarg_layouts={"y": Partial()},
        desired_input_kwarg_layouts={"y": Replicate()},
        use_local_input=True,
        output_layouts=(Replicate(), None),
        desired_output_layouts=(Shard(0), None),
    )
    output, scale = parallelize_module(Pair(), mesh, style)(torch.tensor([rank + 1.0]), 10, y=torch.ones(2))
    assert (output.tolist(), scale) == ([[12], [22]][rank], 10)
    with pytest.raises(AssertionError, match="one for each"):
        PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=(Replicate(), None))
    with pytest.raises(NotImplementedError, match="not a Pair"):
        parallelize_module(Pair(), mesh, ColwiseParallel())
    with pytest.warns(UserWarning, match="matches no submodule"):
        parallelize_module(Pair(), mesh, {"typo": ColwiseParallel()})


def test_collectives_are_counted_by_op_and_module(tmp_path):
    def body(rank):
        mesh, mode = init_device_mesh("cpu", (2,)), CommDebugMode()
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=False))
        with mode:
            parallelize_module(model, mesh, {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel()})
        assert mode.get_comm_counts() == {torch.ops.c10d.scatter_: 2}
        with mode:
            model(torch.ones(2, 4, requires_grad=True)).sum().backward()
        mode.generate_json_dump(tmp_path / f"{rank}.json")
        return mode

    for mode in sw.simulate(body, ranks=2):
        assert mode.get_comm_counts() == {
            OPS.all_gather_into_tensor: 1,
            OPS.all_reduce: 1,
            OPS.reduce_scatter_tensor: 1,
        }
        assert mode.comm_module_counts["Sequential.0"]["backward"] == {OPS.reduce_scatter_tensor: 1}
        assert mode.comm_module_counts["Sequential.1"] == {"forward": {OPS.all_reduce: 1}, "backward": {}}
        assert mode.get_sharding_info() == {"Sequential.0.weight": (Shard(0),), "Sequential.1.weight": (Shard(1),)}
        assert "forward: 1 x c10d_functional.all_reduce" in mode.generate_comm_debug_tracing_table()
    [top] = json.loads((tmp_path / "1.json").read_text())["children"]
    assert [child["fqn"] for child in top["children"]] == ["Sequential.0", "Sequential.1"]


def test_visualize_sharding(capsys):
    def body(rank):
        x = ones(3, 4, device_mesh=init_device_mesh("cpu", (2, 2)), placements=[Shard(0), Replicate()])
        visualize_sharding(x, "x")
        visualize_sharding(x[0], use_rich=True)

    sw.simulate(body, ranks=4)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == ["x", "         Col 0-3", "Row 0-1  cpu:0,1", "Row 2-2  cpu:2,3"]
    assert sum("Row 0-3" in line for line in lines) == 1


@on_ranks(3)
def test_a_replicated_gradient_is_not_summed_again(rank, mesh):
    whole, mode, kept = values(4, 2), CommDebugMode(), []
    for placement, sent in ((Replicate(), {}), (Shard(0), {OPS.all_gather_into_tensor: 1})):
        x, seed = distribute_tensor(whole.clone().requires_grad_(), mesh), distribute_tensor(whole, mesh, [placement])
        for times in (1, 2):
            y = x.redistribute(mesh, [placement]).view(4, 2)
            if rank == 0:  # autograd then copies the gradient on this rank only
                y._local.register_hook(kept.append)
            with mode:
                y.backward(seed)
            assert mode.get_comm_counts() == sent
            assert_close(x.grad.to_local(), whole * times)
        (x.redistribute(mesh, [placement]) * distribute_tensor(whole, mesh, [Shard(1)]) + x).sum().backward()
        assert_close(x.grad.to_local(), whole * 3 + 1)
    own = whole.clone().requires_grad_()
    with mode:
        DTensor.from_local(own, mesh).redistribute(mesh, [Replicate()]).to_local().backward(whole)
    assert mode.get_total_counts() == 0
    assert_close(own.grad, whole)


@on_ranks(6)
def test_gradients_of_redistribute_on_two_axes(rank, line):
    mesh, whole = init_device_mesh("cpu", (2, 3)), values(4, 2)
    cuts = list(itertools.product([Replicate(), Shard(0)], [Replicate(), Shard(0), Shard(1)]))
    for source, target in itertools.product(cuts, cuts):
        x = distribute_tensor(whole.clone().requires_grad_(), mesh, source, src_data_rank=None)
        x.redistribute(mesh, target).backward(distribute_tensor(whole, mesh, target, src_data_rank=None))
        assert_close(x.grad.full_tensor(), whole)
