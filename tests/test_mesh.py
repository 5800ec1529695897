import pickle

import pytest
import torch

import shardwise as sw
from shardwise import collectives
from shardwise.mesh import parse_mesh


def test_axes_of_a_mesh_in_any_rank_order():
    def work(rank):
        mesh = sw.DeviceMesh("cpu", [[5, 0, 3], [1, 4, 2]], mesh_dim_names=("dp", "tp"))
        assert (mesh.shape, mesh.ndim, mesh.size(), mesh.size("tp"), mesh.size(0)) == ((2, 3), 2, 6, 3, 2)
        rows, columns = (collectives.all_gather_object(rank, group=mesh[name]) for name in ("tp", "dp"))
        return mesh.get_coordinate(), mesh.get_local_rank("tp"), rows, columns

    results = sw.simulate(work, ranks=6)
    assert results[0] == ((0, 1), 1, [5, 0, 3], [0, 4])
    assert results[2] == ((1, 2), 2, [1, 4, 2], [3, 2])


def test_a_sub_mesh_of_several_axes_follows_the_order_asked_for():
    def work(rank):
        return sw.make_mesh(a=2, b=2, c=2)["c", "a"].mesh.tolist()

    assert sw.simulate(work, ranks=8)[2] == [[2, 6], [3, 7]]


def test_ranks_outside_a_mesh_take_no_part():
    def work(rank):
        mesh = sw.DeviceMesh("cpu", torch.tensor([2, 0]))
        if mesh.get_coordinate() is None:
            with pytest.raises(ValueError, match="Rank 1 is not in"):
                collectives.barrier(group=mesh)
            return None
        return collectives.all_gather(torch.tensor([rank]), group=mesh).tolist()

    assert sw.simulate(work, ranks=3) == [[2, 0], None, [2, 0]]


def test_equal_meshes_are_one_object_on_a_rank_and_making_them_is_silent():
    def work(rank):
        with sw.record() as log:
            mesh = sw.make_mesh(dp=2, tp=-1)
            assert mesh is sw.make_mesh("dp=2, tp=2") is pickle.loads(pickle.dumps(mesh))
        assert log == []
        return mesh

    meshes = sw.simulate(work, ranks=4)
    assert len(set(map(id, meshes))) == 4
    assert repr(meshes[0]) == "DeviceMesh('cpu', [[0, 1], [2, 3]], mesh_dim_names=('dp', 'tp'))"


@pytest.mark.parametrize("spec", ["", "dp", "dp=", "dp=two", "dp=2;tp=2", "dp=2,", "dp=0", "dp=2,dp=2", "a=-1,b=-1"])
def test_a_mesh_that_cannot_be_read(spec):
    with pytest.raises(ValueError, match="mesh"):
        parse_mesh(spec)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.make_mesh(dp=3), "needs 3 ranks, but the job has 4"),
        (lambda: sw.make_mesh(dp=3, tp=-1), "a multiple of 3"),
        (lambda: sw.make_mesh("dp=4", tp=1), "not both"),
        (lambda: sw.make_mesh(dp=4)["tp"], "no axis 'tp'"),
        (lambda: sw.DeviceMesh("cpu", [0, 0]), "different ranks"),
        (lambda: sw.DeviceMesh("cpu", [0, 4]), "from 0 to 3"),
        (lambda: sw.DeviceMesh("cpu", [[0, 1], [2]]), "rectangular"),
        (lambda: sw.DeviceMesh("cpu", [0, 1], mesh_dim_names=("a", "b")), "axis names"),
        (lambda: collectives.barrier(group=sw.make_mesh(dp=2, tp=2)), "one axis"),
    ],
)
def test_a_mesh_that_does_not_fit(make, message):
    def work(rank):
        with pytest.raises(ValueError, match=message):
            make()

    sw.simulate(work, ranks=4)
