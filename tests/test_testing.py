import os
import unittest

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from shardwise.compat.torch.tensor import DeviceMesh, Replicate, Shard, distribute_tensor, init_device_mesh
from shardwise.compat.torch.tensor.debug import CommDebugMode
from shardwise.testing import DTensorTestBase, create_local_tensor_test_class, maybe_run_for_local_tensor, with_comms


class Ranks(DTensorTestBase):
    def setUp(self):
        super().setUp()
        self.whole = torch.randn(5, 3)

    @with_comms
    def test_sub_meshes_and_torch_distributed(self):
        self.assertEqual(str(os.getpid()) == os.environ["TESTING_PID"], self.is_local_tensor_enabled)
        x = distribute_tensor(self.whole, DeviceMesh(self.device_type, [1, 3]), [Shard(0)])
        self.assertEqual(x + 1, self.whole + 1)
        self.assertEqual(len(x.to_local()), maybe_run_for_local_tensor(lambda rank: [0, 3, 0, 2][rank])(self.rank))

        mesh = init_device_mesh(self.device_type, (2, 2), mesh_dim_names=("dp", "tp"))
        group, first, own = mesh.get_group("dp"), self.rank % 2, torch.tensor([float(self.rank)])
        self.assertEqual((dist.get_rank(), dist.get_rank(group)), (self.rank, self.rank // 2))
        total = own.clone()
        with CommDebugMode() as mode:
            dist.all_reduce(total, group=group)
            self.assertEqual(functional.all_reduce(own, "max", group) + 0, [first + 2])
        self.assertEqual((total.item(), mode.get_total_counts()), (2 * first + 2, 2))

        everyone, got = [None] * 4, torch.empty(1)
        dist.all_gather_object(everyone, str(self.rank))
        self.assertEqual(everyone, list("0123"))
        dist.scatter(got, list(torch.arange(4.0).split(1)) if self.rank == 1 else None, src=1)
        self.assertEqual(got, own)
        dist.reduce_scatter_single(got, torch.arange(2.0), group=group)
        self.assertEqual(got, [self.rank // 2 * 2])
        dist.all_to_all_single(dealt := torch.empty(4), own.repeat(4))
        self.assertEqual(dealt, torch.arange(4.0))
        coming = dist.irecv(got, (self.rank - 1) % 4)
        dist.send(own, (self.rank + 1) % 4)
        coming.wait()
        self.assertEqual(got, [(self.rank - 1) % 4])
        pair = dist.new_group([0, 3])
        if self.rank in (0, 3):
            dist.broadcast(own, 3, pair)
            self.assertEqual(own, [3])


os.environ.setdefault("TESTING_PID", str(os.getpid()))
Simulated = create_local_tensor_test_class(Ranks)


@pytest.mark.slow
class OnProcesses(Ranks):
    pass


del Ranks  # or it would run on processes in the quick tier too


def run(cls):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(result)
    return result


@pytest.mark.parametrize("simulated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_failures_and_skips_reach_the_runner(simulated):
    class Cases(DTensorTestBase):
        world_size = 2

        @with_comms()
        def test_fails_on_one_rank(self):
            self.assertEqual(torch.tensor(self.rank), 0)

        def test_skips(self):
            self.skipTest("not here")

    result = run(create_local_tensor_test_class(Cases) if simulated else Cases)
    [(_, failure)], [(_, reason)] = result.failures, result.skipped
    assert "rank 1 failed" in failure and "Scalars are not equal" in failure
    assert (reason, result.errors, dist.is_initialized()) == ("not here", [], False)
    assert len(run(create_local_tensor_test_class(Cases, skipped_tests=["test_fails_on_one_rank"])).skipped) == 2


def test_assert_equal():
    case, x = DTensorTestBase(), torch.tensor([1.0, 2.0])
    for pair in [
        (x, x + 1e-7),
        ({"a": [x]}, {"a": ([1, 2],)}),
        ((Shard(0),), [Shard(0)]),
        (x.shape, (2,)),
        (0.3, 0.1 * 3),
    ]:
        case.assertEqual(*pair)
    case.assertEqual(x, x + 0.1, atol=0.2, rtol=0)
    different = [
        (x, x + 0.1),
        (x, x.double()),
        (x, x[None]),
        (x, None),
        ([x], [x, x]),
        (x.long(), [1.5, 2]),
        (1.0, "1"),
    ]
    for pair in [*different, ([Shard(0)], [Replicate()]), (10**9, 10**9 + 1), ({"a": x}, {"b": x})]:
        with pytest.raises(AssertionError):
            case.assertEqual(*pair)
        case.assertNotEqual(*pair)
