"""The backend must give what Gloo gives. Each case runs on both, in one job."""

import copy
import re
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp

import shardwise as sw
from tests.transport.ranks import use_backend


def values(rank, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rank + 10 * sum(shape))
    return torch.randint(1, 9, shape, generator=generator).to(dtype)


def reductions(rank, size):
    results = []
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        ops = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX]
        ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR, ReduceOp.PRODUCT] if not dtype.is_floating_point else []
        for op in ops:
            x, y = values(rank, 5, 3, dtype=dtype), values(rank, 7, dtype=dtype)
            dist.all_reduce(x, op)
            dist.reduce(y, 1, op)
            results += [x, y if rank == 1 else None]
    for op in (ReduceOp.AVG, ReduceOp.PRODUCT):
        results.append(x := values(rank, 40_000))
        dist.all_reduce(x, op)
    results.append(z := torch.complex(values(rank, 3), values(rank + 1, 3)))
    dist.all_reduce(z)
    results.append(out := torch.empty(2, 3, dtype=torch.float64))
    dist.reduce_scatter_single(out, values(rank, 2 * size, 3))
    results.append(out := torch.empty(4, dtype=torch.float64))
    dist.reduce_scatter(out, list(values(rank, size, 4)), ReduceOp.MAX)
    results.append(pair := [values(rank, 2), values(rank, 3, 2)])
    dist.group.WORLD.allreduce_coalesced(pair).wait()
    return results


def sparse(rank, size):
    x = torch.sparse_coo_tensor([[rank, 4, 4]], values(rank, 3, 2), (6, 2), check_invariants=True)
    with sw.record() as log:
        dist.all_reduce(x)
    assert [event.op for event in log] == ["all_reduce"] * (dist.get_backend() == "shardwise")
    return x.to_dense()


def moves(rank, size):
    x = values(rank, 2, 3)
    gathered, at_root, dealt = ([torch.empty_like(x) for _ in range(size)] for _ in range(3))
    whole, scattered, told = torch.empty(2 * size, 3, dtype=x.dtype), torch.empty_like(x), x.clone()
    dist.all_gather(gathered, x)
    dist.all_gather_single(whole, x)
    dist.gather(x, at_root if rank == 1 else None, dst=1)
    dist.scatter(scattered, list(values(rank, size, 2, 3)) if rank == 1 else None, src=1)
    dist.broadcast(told, size - 1)
    dist.all_to_all(dealt, list(values(rank, size, 2, 3)))
    uneven = torch.empty(size * rank, 2, dtype=x.dtype)
    dist.all_to_all_single(uneven, values(rank, sum(range(size)), 2), [rank] * size, list(range(size)))
    objects, sent = [None] * size, [{"from": rank}]
    dist.all_gather_object(objects, "x" * rank)
    dist.broadcast_object_list(sent, 1)
    dist.barrier()
    dist.monitored_barrier()
    return gathered, whole, at_root if rank == 1 else None, scattered, told, dealt, uneven, [*map(len, objects)], sent


def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    first, second, passed = (torch.empty(3, dtype=torch.float64) for _ in range(3))
    sends = [dist.isend(values(rank + tag, 3), after, tag=tag) for tag in (1, 2)]
    dist.recv(second, before, tag=2)
    dist.recv(first, before, tag=1)
    ring = [dist.P2POp(dist.irecv, passed, before), dist.P2POp(dist.isend, values(rank, 3), after)]
    for work in sends + dist.batch_isend_irecv(ring):
        work.wait()
    heard = {}
    if rank == 0:
        for _ in range(size - 1):
            x = torch.empty(1)
            heard[dist.recv(x, tag=7)] = x
    else:
        dist.send(torch.tensor([rank * 1.5]), 0, tag=7)
    return first, second, passed, heard


def sub_groups(rank, size):
    ends, everyone = dist.new_group([0, size - 1]), dist.new_group()
    x, y, z = values(rank, 300_000), values(rank, 200_000), values(rank, 3)
    if rank in (0, size - 1):
        dist.broadcast(z, size - 1, group=ends)
    calls = [(x, None), (y, everyone)][:: 1 if rank else -1]  # opposite orders are fine when nobody waits between
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]:
        work.wait()
    dist.destroy_process_group(everyone)
    return x, y, z


def futures(rank, size):
    def again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    return dist.all_reduce(values(rank, 4), async_op=True).get_future().then(again).wait()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).double()


def train(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(values(rank + step, 4, 6)).square().mean().backward()
        optimizer.step()
    return [p.detach() for p in model.parameters()]


def data_parallel(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    plain = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    hooked = nn.parallel.DistributedDataParallel(network(), find_unused_parameters=True)
    hooked.register_comm_hook(None, allreduce_hook)
    return train(plain, rank), train(hooked, rank)


def fully_sharded(rank, size):
    from torch.distributed.fsdp import fully_shard

    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module)
    return [p.full_tensor() for p in train(model, rank)]


def dtensor(rank, size):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (size,))
    a = distribute_tensor(values(rank, 5, 7), mesh, [Shard(1)]).requires_grad_()
    product = a @ distribute_tensor(values(rank, 7, 4), mesh, [Shard(0)])
    moved = product.redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    moved.redistribute(mesh, [Replicate()]).square().sum().backward()
    return moved.full_tensor().detach(), a.grad.full_tensor()


def pipeline(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    grads = []
    for kind in (Schedule1F1B, ScheduleGPipe):
        part = copy.deepcopy(network()[2 * rank : 2 * rank + 2])
        schedule = kind(PipelineStage(part, rank, size, torch.device("cpu")), 4, loss_fn=nn.MSELoss())
        schedule.step(*[values(0, 8, 6)][: rank == 0], target=values(1, 8, 6) if rank == size - 1 else None)
        grads.append([p.grad for p in part.parameters()])
    return grads


CASES = [reductions, sparse, moves, messages, sub_groups, futures, data_parallel, fully_sharded, dtensor, pipeline]


def on_both(rank, folder, names):
    cases = [case for case in CASES if case.__name__ in names]
    expected = {case.__name__: case(rank, 3) for case in cases}
    use_backend(folder)
    assert dist.get_backend() == "shardwise"
    with sw.record() as log:
        got = {case.__name__: case(rank, 3) for case in cases}
    return expected, got, {event.transport for event in log}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return sw.launch(on_both, (tmp_path_factory.mktemp("store"), [case.__name__ for case in CASES]), ranks=3)


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_gives_what_gloo_gives(answers, name):
    for expected, got, transports in answers:
        assert transports == {"shm"}
        torch.testing.assert_close(got[name], expected[name], rtol=1e-12, atol=1e-12)


def test_gives_the_same_without_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", "gloo")
    names = [case.__name__ for case in CASES[:7]]
    for expected, got, transports in sw.launch(on_both, (tmp_path, names), ranks=3):
        assert transports == {"gloo"}
        torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-12)


def beyond_gloo(rank, folder):
    use_backend(folder)
    store = dist.FileStore(f"{folder}/signals", 2)

    # An asynchronous call returns before the peer has come, and ends while nobody waits for it.
    big, column = torch.full((3_000_000,), rank + 1.0), torch.arange(6.0).view(3, 2) + rank
    if rank == 1:
        store.wait(["started"])
    works = [dist.all_reduce(x, async_op=True) for x in (big, column[:, 0])]
    if rank == 0:
        assert not works[0].is_completed()
        with pytest.raises(sw.CollectiveError, match=r"timed out after 0\.05 s of waiting for rank 1"):
            works[0].wait(timedelta(seconds=0.05))
        store.set("started", "")
        store.wait(["ended"])
    assert all(work.wait() and work.is_completed() for work in works)
    store.set("ended", "")
    assert big.eq(3).all() and column.tolist() == [[1, 1 + rank], [5, 3 + rank], [9, 5 + rank]]

    # Both send first, far more than the shared memory holds, and many small messages overtake nothing.
    dist.send(big * rank, 1 - rank)
    for number in range(200):
        dist.send(torch.tensor(number), 1 - rank, tag=1)
    numbers = [torch.tensor(-1) for _ in range(200)]
    for work in [dist.irecv(number, 1 - rank, tag=1) for number in numbers]:
        work.wait()
    dist.recv(big, 1 - rank)
    assert big.eq(3 * (1 - rank)).all() and torch.stack(numbers).tolist() == list(range(200))

    # Threads that listen while the main threads work are not a deadlock.
    heard = torch.zeros(1)
    listener = threading.Thread(target=dist.recv, args=(heard, 1 - rank))
    listener.start()
    time.sleep(1.5)
    dist.send(torch.ones(1), 1 - rank)
    listener.join()
    assert heard == 1

    average = torch.tensor([3, -3]) * rank
    dist.all_reduce(average, ReduceOp.AVG)
    assert average.tolist() == [1, -1]

    for kind, text, call in [
        (TypeError, "does not take torch.float32", lambda: dist.all_reduce(big, ReduceOp.BAND)),
        (ValueError, "cannot be shared out", lambda: dist.all_gather_single(torch.empty(3), torch.empty(2))),
        (ValueError, "one tensor for each of the 2 ranks", lambda: dist.all_gather([heard], heard)),
        (ValueError, "3 rows equally", lambda: dist.all_to_all_single(torch.empty(3), torch.empty(3))),
        (ValueError, "has room for 2 x", lambda: dist.reduce_scatter(torch.empty(2), [heard, heard])),
    ]:
        with pytest.raises(kind, match=text):
            call()
    dist.barrier()  # a refused call is not counted
    return True


def test_asynchrony_buffering_and_refusals(tmp_path):
    assert sw.launch(beyond_gloo, (tmp_path,)) == [True, True]


def test_registering_changes_no_other_choice_of_backend():
    # In a process of its own, since any other plug-in that a test has imported changes PyTorch's choice too.
    program = """
import shardwise, torch.distributed as dist
for asked in ("cpu:gloo", None, "cpu:shardwise"):
    dist.init_process_group(asked, store=dist.HashStore(), rank=0, world_size=1)
    print("chose", dist.group.WORLD.name())
    dist.destroy_process_group()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert re.findall(r"chose (\w+)", done.stdout) == ["gloo", "gloo", "shardwise"], done.stderr
