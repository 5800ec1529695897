"""The C core, through the Group that every job on one host gets."""

import os
import resource
import time

import pytest
import torch

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current
from shardwise.transport import arithmetic
from shardwise.transport.shm import encoding
from tests.runtime.processes import python, script

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128, torch.bool]
DTYPES += [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_the_c_core_is_the_one_running():
    def transports(rank):
        with sw.record() as log:
            collectives.all_reduce(torch.ones(4))
        with open("/proc/self/maps") as maps:
            mapped = maps.read()
        return [event.transport for event in log], "_shm.abi3.so" in mapped, "memfd:shardwise" in mapped

    assert sw.launch(transports) == [(["shm"], True, True)] * 2


def any_bits(dtype, member, count):
    """Every bit pattern may occur: NaNs, infinities, subnormals and sums that overflow."""
    generator = torch.Generator().manual_seed(member)
    if dtype.is_complex:
        return torch.randint(-9, 9, (2 * count,), generator=generator).to(dtype.to_real()).view(dtype)
    top = 2 if dtype is torch.bool else 256
    return torch.randint(top, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)


def kernels(rank):
    for ranks in [(0, 1), (2, 0, 1)]:
        group = current().group(ranks) if rank in ranks else None
        for dtype in DTYPES if group else ():
            count = 150_001 if dtype in (torch.float16, torch.bfloat16) else 9_001
            parts = [any_bits(dtype, member, count) for member in range(group.size)]
            scales = [1.0] if dtype is torch.bool else [1.0, -3.0]
            for op in ("sum", "avg", "prod", "min", "max", "and", "or", "xor"):
                for scale in scales if encoding.has_kernel(dtype, op) else ():
                    x = parts[group.index].clone()
                    group.all_reduce([x], [x], op, scale)
                    expected = arithmetic.reduce(parts, op, scale)
                    torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True, msg=f"{op} of {dtype}")
    return True


def test_every_kernel_gives_the_bits_of_pytorch():
    assert all(sw.launch(kernels, ranks=3))


def long_lists(rank):
    """Tensors of odd sizes and mixed dtypes, which straddle frames and the members' shares."""
    group = current().everyone
    sizes = [0, 1, 70_001, 3, 0, 33_333, 5, 131_072, 7] * 3
    dtypes = [torch.uint8, torch.float64, torch.int16, torch.complex128, torch.float8_e4m3fn] * 6

    def inputs(member):
        return [((torch.arange(n) + member) % 3).to(dtype) for n, dtype in zip(sizes, dtypes, strict=False)]

    totals = [arithmetic.reduce(parts, "sum", 1) for parts in zip(*map(inputs, range(3)), strict=True)]
    xs, counts = inputs(rank), [(n - n // 3, 0, n // 3) for n in sizes]
    pieces = [x.new_empty(row[rank]) for x, row in zip(xs, counts, strict=True)]
    wholes = [torch.empty_like(x) for x in xs]
    group.reduce_scatter(xs, pieces, counts)
    group.all_gather(pieces, wholes, counts)
    group.all_reduce(xs, xs)
    torch.testing.assert_close([xs, wholes], [totals, totals], rtol=0, atol=0)

    x = torch.arange(300_000.0) + rank
    group.all_to_all(x, x, [100_000] * 3, [100_000] * 3)
    assert torch.equal(x, torch.cat([torch.arange(100_000.0) + 100_000 * rank + member for member in range(3)]))

    # Large enough to be copied straight from the peers' tensors, in several parts; the second lies in its output.
    whole = torch.arange(3 * 700_001.0)
    mine, outs = whole.chunk(3)[rank], [torch.zeros_like(whole) for _ in range(2)]
    group.start_all_gather([mine, outs[1].chunk(3)[rank].copy_(mine)], outs, [[700_001] * 3] * 2)()
    group.all_reduce([total := whole.double()], [total])
    assert torch.equal(outs[0], whole) and torch.equal(outs[1], whole) and torch.equal(total, 3 * whole.double())

    out = torch.zeros(6)
    assert not group.try_all_gather(torch.ones(2 if rank else 500_000), out if rank else None) and not out.any()
    assert not group.try_all_to_all(torch.ones(6), out if rank else None) and not out.any()
    assert group.try_all_gather(torch.full((2,), float(rank)), out) and out.tolist() == [0, 0, 1, 1, 2, 2]
    return True


@pytest.mark.parametrize("single_copy", ["1", "0"])
def test_lists_in_place_and_guesses(single_copy, monkeypatch):
    monkeypatch.setenv("SHARDWISE_SINGLE_COPY", single_copy)
    assert all(sw.launch(long_lists, ranks=3))


def repeats(rank):
    """Calls that look like earlier ones take the shortest way, which must notice whatever is different."""
    for step in range(3):
        x, out = torch.arange(4.0) + rank + step, torch.empty(4)
        total = 2 * torch.arange(4.0) + 1 + 2 * step
        version = out._version
        assert torch.equal(collectives.all_reduce(x, out=out), total) and out._version > version
        assert torch.equal(collectives.all_reduce(x, "max", out=out), x + 1 - rank)
        assert torch.equal(collectives.all_reduce(x, scale=2.0, out=out), 2 * total)
        assert torch.equal(collectives.all_reduce(x.repeat_interleave(2)[::2], out=out), total)
        assert torch.equal(collectives.all_reduce(torch._neg_view(x), out=out), -total)
        assert torch.equal(collectives.reduce_scatter(x, out=out[:2]), total[2 * rank :][:2])
        overlapping = torch.cat([x, x[:1]])
        assert torch.equal(collectives.all_reduce(overlapping[:4], out=overlapping[1:]), total)
        assert torch.equal(collectives.all_reduce(x, out=x), total)

    group, key, x, out = current().everyone, "gather", torch.full((2,), float(rank)), torch.zeros(4)
    assert group.repeat(key, x, out) is None
    assert group.try_all_gather(x, out)
    group.remember(key, x, out)
    assert group.repeat(key, x + 1, out) and out.tolist() == [1, 1, 2, 2]
    time.sleep(0.05 * rank)  # longer than a call waits in C
    assert group.repeat(key, x + 2, out) and out.tolist() == [2, 2, 3, 3]
    with sw.record():
        assert group.repeat(key, x, out) is None
    assert group.repeat(key, x.int(), out.int()) is None and group.repeat([key], x, out) is None
    assert (group.try_all_gather(torch.ones(3), None) if rank else group.repeat(key, x, out)) is False

    return True


def test_repeated_calls():
    assert all(sw.launch(repeats))


def over_two_gibibytes(rank):
    x = torch.full((2**31 + 4096,), rank + 1, dtype=torch.uint8)
    x[-1] = 10 + rank
    collectives.all_reduce(x, out=x)
    x[1:] += rank
    collectives.broadcast(x[1:], 0, out=x[1:])  # and not aligned
    low, high = x[:-1].aminmax()
    return low.item(), high.item(), x[-1].item()


def test_over_two_gibibytes():
    assert sw.launch(over_two_gibibytes) == [(3, 3, 21)] * 2


def many_groups(rank):
    import torch.distributed as dist

    def churn():
        for _ in range(40):
            group = dist.new_group(backend="shardwise")
            dist.all_reduce(x, group=group)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, len(os.listdir("/proc/self/fd"))

    sw.init()
    x = torch.zeros(1_000_000)
    (memory, files), (more_memory, more_files) = churn(), churn()
    if (child := os.fork()) == 0:
        try:
            collectives.barrier()
        except RuntimeError as error:
            os._exit(7 if "forked from a rank" in str(error) else 1)
        os._exit(2)
    forked = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return more_memory - memory < 8000, more_files - files, forked, collectives.all_reduce(torch.ones(1)).item()


def test_groups_cost_nothing_and_a_fork_cannot_disturb_the_rank():
    assert sw.launch(many_groups) == [(True, 0, 7, 2)] * 2


WITHOUT_CORE = """
    import sys, torch
    import shardwise as sw

    def job(rank):
        with sw.record() as log:
            total = sw.collectives.all_reduce(torch.ones(1))
        return total.item(), log[0].transport

    sys.modules["shardwise.transport._shm"] = None
    if __name__ == "__main__":
        print(job(sw.rank()))
"""


def test_without_the_core_gloo_takes_over_and_says_so_once(tmp_path):
    code, output, errors = python(
        "-c", "from shardwise.cli import main; main()", "run", "-n", 2, script(tmp_path, WITHOUT_CORE)
    )
    assert (code, output) == (0, "(2.0, 'gloo')\n" * 2), errors
    assert errors.count("using Gloo") == 1 and "C core is not built" in errors


def test_an_unknown_transport_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", "mpi")
    with pytest.raises(sw.RankError, match="SHARDWISE_TRANSPORT is shm or gloo, not 'mpi'"):
        sw.launch(lambda rank: collectives.barrier())
