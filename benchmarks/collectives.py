"""Collectives beside Gloo and Open MPI, with one thread a rank.

All contenders live in the same processes, which Open MPI's launcher starts without binding them to cores. They take
turns on the same tensors, and their results are compared. A size is that of the larger of a rank's input and output.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from timing import alternating, parser, report

import shardwise as sw
from shardwise import collectives

KIB, MIB = 1 << 10, 1 << 20
SIZES = (KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
NAMES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
ROUNDS = 11
MOST_CALLS = 200  # in a turn; its first two find the caches cold, and together take as long as nine small calls


def operands(name, nbytes, dtype):
    """An input of small whole numbers, whose sums are exact in any order, and room for the output."""
    whole, ranks = nbytes // dtype.itemsize, dist.get_world_size()
    generator = torch.Generator().manual_seed(dist.get_rank())
    x = torch.randint(16, (whole // ranks if name == "all_gather" else whole,), generator=generator).to(dtype)
    return x, torch.zeros(whole // ranks if name == "reduce_scatter" else whole, dtype=dtype)


def through_torch(name, x, out, group):
    if name == "all_reduce":  # in place, so the values grow; infinities are added as fast as other numbers
        return lambda: dist.all_reduce(out, group=group)
    call = getattr(dist, f"{name}_single")
    return lambda: call(out, x, group=group)


def through_collectives(name, x, out):
    call = getattr(collectives, name)
    return lambda: call(x, out=out)


def through_mpi(name, x, out):
    from mpi4py import MPI

    methods = dict(zip(NAMES, ("Allreduce", "Reduce_scatter_block", "Allgather", "Alltoall"), strict=True))
    call, source, target = getattr(MPI.COMM_WORLD, methods[name]), x.numpy(), out.numpy()
    return lambda: call(source, target)


def compare(name, nbytes, peer, dtype, gloo):
    x, out = operands(name, nbytes, dtype)
    if peer == "Gloo":
        contenders = {"ours": through_torch(name, x, out, None), "peer": through_torch(name, x, out, gloo)}
    else:
        contenders = {"ours": through_collectives(name, x, out), "peer": through_mpi(name, x, out)}

    def result_of(call):
        out.copy_(x) if (peer, name) == ("Gloo", "all_reduce") else out.zero_()
        call()
        return out.clone()

    expected = result_of(contenders["peer"])
    for _ in range(2):  # a repeat, as in the timed turns, takes a shorter way than a first call
        assert torch.equal(result_of(contenders["ours"]), expected), f"{name} of {nbytes} bytes differs from {peer}'s"
    larger = max(x, out, key=len)
    spare = torch.zeros_like(larger)
    contenders["copy"] = lambda: spare.copy_(larger)
    seconds = alternating(contenders, ROUNDS, calls=max(1, min(MOST_CALLS, 32 * MIB // nbytes)))
    return row(name, nbytes, dtype, peer, seconds)


def many_small_tensors(gloo):
    """300 tensors of 4 KiB: in one bucket and one by one, beside Gloo's coalesced call and its loop."""
    xs, outs = zip(*(operands("all_reduce", 4 * KIB, torch.float32) for _ in range(300)), strict=True)
    xs, outs = list(xs), list(outs)
    expected = [x.clone() for x in xs]
    gloo.allreduce_coalesced(expected).wait()
    for bucket_mb in (None, 0):
        assert all(map(torch.equal, collectives.all_reduce(xs, bucket_mb=bucket_mb), expected))
    cases = {
        "all_reduce, 300 tensors in a bucket": (None, lambda: gloo.allreduce_coalesced(outs).wait()),
        "all_reduce, 300 tensors one by one": (0, lambda: [dist.all_reduce(out, group=gloo) for out in outs]),
    }
    for name, (bucket_mb, peer) in cases.items():
        contenders = {
            "ours": lambda bucket_mb=bucket_mb: collectives.all_reduce(outs, out=outs, bucket_mb=bucket_mb),
            "peer": peer,
            "copy": lambda: [out.copy_(x) for x, out in zip(xs, outs, strict=True)],
        }
        yield row(name, 300 * 4 * KIB, torch.float32, "Gloo", alternating(contenders, ROUNDS))


def row(name, nbytes, dtype, peer, seconds):
    return {
        "call": name,
        "size": f"{nbytes // MIB} MiB" if nbytes % MIB == 0 else f"{nbytes // KIB} KiB",
        "dtype": str(dtype).removeprefix("torch."),
        "ranks": dist.get_world_size(),
        "peer": peer,
        "ours (µs)": seconds["ours"] * 1e6,
        "peer (µs)": seconds["peer"] * 1e6,
        "plain copy (µs)": seconds["copy"] * 1e6,
        "ratio": seconds["peer"] / seconds["ours"],
    }


def measure(folder):
    """What each rank does. The first writes the tables to the folder."""
    from mpi4py import MPI

    rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    dist.init_process_group("shardwise", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    gloo = dist.new_group(backend="gloo")
    with sw.record() as log:
        collectives.barrier()
    assert log[0].transport == "shm", "the C core is not running"

    def table(peer, sizes, dtype=torch.float32):
        return [compare(name, nbytes, peer, dtype, gloo) for name in NAMES for nbytes in sizes]

    if ranks == 2:
        tables = {
            "Through torch.distributed": table("Gloo", SIZES),
            "Through shardwise.collectives": table("Open MPI", SIZES[1:]),
            "bf16": table("Gloo", SIZES[1:4], torch.bfloat16),
            "Many small tensors": list(many_small_tensors(gloo)),
        }
    else:
        tables = {f"{ranks} ranks on 2 cores": table("Gloo", SIZES[::2]) + table("Open MPI", SIZES[1:4])}
    if rank == 0:
        torch.save(tables, f"{folder}/tables")
    dist.destroy_process_group()


def run(ranks):
    mpirun = shutil.which("mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpirun is None:
        sys.exit("This benchmark needs Open MPI and mpi4py: install shardwise with its dev extra.")
    placing = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root", "--mca", "btl", "self,sm"]
    placing += ["--mca", "mpi_yield_when_idle", str(int(ranks > 2))]
    with tempfile.TemporaryDirectory() as folder:
        command = [mpirun, *placing, "-n", str(ranks), sys.executable, __file__, "--measure", folder]
        subprocess.run(
            command, check=True, timeout=900, env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        )
        return torch.load(f"{folder}/tables")


def main():
    options = parser(__doc__)
    options.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="the rank counts to run, all on 2 cores")
    options.add_argument("--measure", metavar="FOLDER", help=argparse.SUPPRESS)
    options = options.parse_args()
    if options.measure:
        return measure(options.measure)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    everything = []
    for ranks in options.ranks:
        for title, rows in run(ranks).items():
            print(f"{title}:\n")
            report(rows)
            for peer in dict.fromkeys(each["peer"] for each in rows):
                ratios = [each["ratio"] for each in rows if each["peer"] == peer]
                print(
                    f"Over {peer}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x\n"
                )
            everything += [{"table": title, **each} for each in rows]
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(everything, indent=1))
    return None


if __name__ == "__main__":
    main()
