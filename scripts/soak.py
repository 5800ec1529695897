"""Makes many mixed calls of random sizes on more ranks than cores, and checks every value and that memory stays flat.

With --threads the ranks are threads that share one mapping, which is what the thread sanitizer can see into.
"""

import argparse
import ctypes
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current
from shardwise.transport import plans
from shardwise.transport.group import Fabric
from shardwise.transport.planned import PlannedGroup
from shardwise.transport.shm.channel import Endpoint, ShmChannel, core_bytes
from shardwise.transport.shm.segment import Segment
from shardwise.transport.watch import THREAD_PREFIX

LONGEST = 1 << 20
GROWTH_ALLOWED_MIB = 8
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8)
# Small whole numbers, so that every sum is exact in every dtype.
NOISE = torch.randint(16, (2 * LONGEST,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def draw_inputs(rng, group):
    """Every member's tensor. Most are small, so that calls follow each other closely."""
    length = int(2 ** rng.uniform(0, 20 if rng.random() < 0.1 else 13)) - 1
    dtype = rng.choice(DTYPES)
    return [NOISE[start : start + length].to(dtype, copy=True) for start in rng.sample(range(LONGEST), group.size)]


def piece(x, group):
    length = -(-len(x) // group.size)
    return x[group.index * length : (group.index + 1) * length]


def all_reduce(rng, group):
    xs, op = draw_inputs(rng, group), rng.choice(["sum", "max"])
    expected = sum(xs) if op == "sum" else torch.stack(xs).amax(0)
    x = xs[group.index]
    return [collectives.all_reduce(x, op, group=group, out=rng.choice([x, None]))], [expected]


def all_reduce_list(rng, group):
    rows = [draw_inputs(rng, group) for _ in range(rng.randint(1, 4))]
    return collectives.all_reduce([xs[group.index] for xs in rows], group=group), [sum(xs) for xs in rows]


def reduce_scatter(rng, group):
    xs = draw_inputs(rng, group)
    return [collectives.reduce_scatter(xs[group.index], group=group)], [piece(sum(xs), group)]


def all_gather(rng, group):
    xs = draw_inputs(rng, group)
    xs = rng.choice([xs, [x[: rng.randint(0, len(x))] for x in xs]])
    return [collectives.all_gather(xs[group.index], group=group)], [torch.cat(xs)]


def all_to_all(rng, group):
    xs = draw_inputs(rng, group)
    return [collectives.all_to_all(xs[group.index], group=group)], [torch.cat([piece(x, group) for x in xs])]


def broadcast(rng, group):
    xs, root = draw_inputs(rng, group), rng.randrange(group.size)
    return [collectives.broadcast(xs[group.index], root, group=group)], [xs[root]]


def objects(rng, group):
    xs = [x[:1000].tolist() for x in draw_inputs(rng, group)]
    got = collectives.all_gather_object(xs[group.index], group=group)
    return [torch.tensor(got)], [torch.tensor(xs)]


def ring(rng, group):
    """Everyone sends first."""
    xs, before = draw_inputs(rng, group), (group.index - 1) % group.size
    collectives.send(xs[group.index], (group.index + 1) % group.size, group=group)
    return [collectives.recv(before, group=group)], [xs[before]]


def barrier(rng, group):
    collectives.barrier(rng.random(), group=group)
    return [], []


def start_all_reduce(rng, group):
    """Begins an asynchronous call as the torch.distributed backend does, and gives the function that checks it."""
    xs = draw_inputs(rng, group)
    expected, x = sum(xs), xs[group.index]
    operand = plans.specs([x])
    pending = group.channel.start(plans.all_reduce(group.channel.route, operand, operand, "sum", 1.0, None), (x, x))

    def check():
        if pending is not None:
            pending.wait()
        assert torch.equal(x, expected), "an asynchronous all_reduce gave a wrong value"

    return check


KINDS = (all_reduce, all_reduce_list, reduce_scatter, all_gather, all_to_all, broadcast, objects, ring, barrier)


def resident_mib():
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


def soak(fabric, calls, seed):
    """Gives this rank's private memory after a fifth of the calls, and at the end."""
    everyone, orders = tuple(range(fabric.size)), random.Random(seed)
    groups = [everyone] * 8 + [tuple(orders.sample(everyone, orders.randint(2, fabric.size))) for _ in range(8)]
    unchecked, early = [], 0.0
    for number in range(calls):
        rng = random.Random(f"{seed} {number}")
        ranks, kind = rng.choice(groups), rng.choice((*KINDS, start_all_reduce))
        if fabric.rank in ranks and kind is start_all_reduce:
            unchecked.append(start_all_reduce(rng, fabric.group(ranks)))
        elif fabric.rank in ranks:
            got, expected = kind(rng, fabric.group(ranks))
            right = len(got) == len(expected) and all(map(torch.equal, got, expected))
            assert right, f"call {number}, {kind.__name__} on {ranks}, gave a wrong value on rank {fabric.rank}"
        while unchecked and (number % 50 == 0 or number == calls - 1):
            unchecked.pop()()
        if number == calls // 5:
            early = resident_mib()
    return early, resident_mib()


class SharedMapping(Segment):
    def is_dead(self, rank):
        return False


class ThreadFabric(Fabric):
    def __init__(self, segment, rank):
        super().__init__(rank, len(segment.places))
        self.endpoint = Endpoint(segment, rank, cores=self.size)

    def _make_group(self, ranks):
        route = plans.Route(ranks, ranks.index(self.rank), plans.fingerprint(ranks))
        return PlannedGroup(self, ShmChannel(self.endpoint, route, timeout=120))

    def close(self):
        self.endpoint.leave("has exited")


def soak_threads(ranks, calls, seed):
    descriptor = os.memfd_create("soak")
    segments = [SharedMapping(os.dup(descriptor), range(ranks), rank, core_bytes(ranks)) for rank in range(ranks)]
    for segment in segments:
        segment.memory = segments[0].memory

    fabrics = [ThreadFabric(segment, rank) for rank, segment in enumerate(segments)]
    fabrics[0].endpoint.allow_single_copy()  # the others get their data through the slots

    def run(fabric):
        try:
            return soak(fabric, calls, seed)
        finally:
            fabric.close()

    with ThreadPoolExecutor(ranks, THREAD_PREFIX) as pool:  # these are ranks, and no rank's workers
        return list(pool.map(run, fabrics))


def soak_process(rank, calls, seed):
    return soak(current().fabric, calls, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=min(os.cpu_count() + 2, 15), help="at most 15")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", action="store_true", help="make the ranks threads of this process")
    parser.add_argument("--values-only", action="store_true", help="let memory grow, as it does under a sanitizer")
    options = parser.parse_args()
    torch.set_num_threads(1)
    start = time.monotonic()
    if options.threads:
        memory = soak_threads(options.ranks, options.calls, options.seed)
    else:
        memory = sw.launch(soak_process, (options.calls, options.seed), ranks=options.ranks, timeout=120)
    print(f"{options.calls} calls on {options.ranks} ranks, every value right, in {time.monotonic() - start:.0f} s")
    if not options.values_only:
        for rank, (early, late) in enumerate(memory):
            print(f"rank {rank}: {early:.1f} MiB after a fifth of the calls, {late:.1f} MiB at the end")
        if any(late - early > GROWTH_ALLOWED_MIB for early, late in memory):
            sys.exit("Memory grew.")


if __name__ == "__main__":
    main()
