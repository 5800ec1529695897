"""Sweeps PyTorch's operator database: how many ops give the one-device value and gradient on sharded operands.

It fails if shardwise is wrong or hangs on any op, or misses its targets. See docs/ops.md for the method.
"""

import collections
import functools
import multiprocessing
import random
import sys
import tempfile
import warnings

import op_cases
import torch
import torch.distributed as dist
import torch.distributed.tensor as peer
from op_cases import STANDARD, VARIANTS, VERDICTS
from timing import parser, report

SHARE_RIGHT = 0.97
RIGHT_WITHOUT_FALLBACK = 300


def shardwise_judge(rank, store):
    def judge(case, expected):
        shapes = [(2,), (3,)] if case.variant in STANDARD else [(3,), (2, 2)]
        return op_cases.worst([op_cases.simulated(case, expected, shape) for shape in shapes])

    return judge


def dtensor_judge(rank, store, ranks):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    mesh = peer.init_device_mesh("cpu", (ranks,))
    aside = dist.new_group()  # so that a rank that has raised cannot be taken for one that is in the op

    def judge(case, expected):
        def place(tensor):
            placement = op_cases.standard_placement(tensor, case.variant, peer)
            return peer.distribute_tensor(tensor, mesh, [placement], src_data_rank=None)

        verdict, reason = op_cases.judged(lambda: [case.outcome(place)], expected)
        results = [None] * ranks
        dist.all_gather_object(results, (verdict, f"{case} on {ranks} ranks: {reason}"), group=aside)
        return op_cases.worst(results)

    return judge


def work(rank, make_judge, ops, variants, options, store, pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    judge = make_judge(rank, store)
    dtypes = [getattr(torch, options.dtype)] if options.dtype else op_cases.DTYPES
    for op in ops:
        cases = op_cases.cases_of(op, options.samples, variants, options.seed, dtypes, options.device)
        result = op_cases.worst([judge(case, expected) for case, expected in cases])
        if rank == 0:
            pipe.send(result)


def sweep(make_judge, processes, ops, variants, options):
    """Each op's verdict and reason. An op that hangs or crashes its processes is noted, and new ones go on after it."""
    forking = multiprocessing.get_context("fork")  # the database takes long to import
    results = []
    while len(results) < len(ops):
        reader, writer = forking.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as folder:
            job = (make_judge, ops[len(results) :], variants, options, f"{folder}/store", writer)
            workers = [forking.Process(target=work, args=(rank, *job)) for rank in range(processes)]
            for worker in workers:
                worker.start()
            writer.close()
            try:
                while len(results) < len(ops) and reader.poll(options.timeout):
                    results.append(reader.recv())
                if len(results) < len(ops):
                    results.append(("hanging", f"no answer in {options.timeout} s"))
            except EOFError:
                results.append(("refused", "the process died"))
            finally:
                for worker in workers:
                    worker.kill()
                    worker.join()
    return {op_cases.name_of(op): result for op, result in zip(ops, results, strict=True) if result is not None}


def counted(title, results, verbose, has_fallback=True):
    """Prints the ops that are not right, and gives the row of the table."""
    for verdict in VERDICTS[1 if verbose else 2 :]:
        names = [name for name, result in results.items() if result[0] == verdict]
        if names:
            print(f"{title}, {verdict}: {' '.join(names)}\n", flush=True)
        if verbose and verdict != VERDICTS[1]:
            print("".join(f"{results[name][1]}\n\n" for name in names), end="", flush=True)
    counts = collections.Counter(verdict for verdict, _ in results.values())
    return {
        "library": title,
        "ops": len(results),
        "right": counts[VERDICTS[0]] + counts[VERDICTS[1]],
        "without fallback": counts[VERDICTS[0]] if has_fallback else None,
        **{verdict: counts[verdict] for verdict in VERDICTS[2:]},
    }


def main():
    options = parser(__doc__)
    options.add_argument("names", nargs="*", help="sweep only these ops")
    options.add_argument("--samples", type=int, default=3, help="the most samples of each op")
    options.add_argument("--share", type=float, default=1, help="sweep only this share of the ops, chosen by the seed")
    options.add_argument("--dtype", help="use this dtype, such as int64, in place of the most precise one")
    options.add_argument("--device", default="cpu", help="where the operands lie")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--timeout", type=float, default=60, help="seconds after which an op counts as hanging")
    options.add_argument("--parts", default="standard,variants,dtensor", help="which of the three sweeps to run")
    options.add_argument("--dtensor-ranks", type=int, nargs="+", default=[2, 3], help="DTensor's rank counts")
    options.add_argument("--verbose", action="store_true", help="give the reason for each failure")
    options = options.parse_args()
    ops = [op for op in op_cases.deterministic_ops() if not options.names or op_cases.name_of(op) in options.names]
    pick = random.Random(options.seed)
    ops = [op for op in ops if pick.random() < options.share]

    rows = []
    for part, title, variants in [("standard", "shardwise", STANDARD), ("variants", "shardwise, variants", VARIANTS)]:
        if part in options.parts:
            rows.append(counted(title, sweep(shardwise_judge, 1, ops, variants, options), options.verbose))
    failed = any(row["wrong"] or row["hanging"] or row["right"] < SHARE_RIGHT * row["ops"] for row in rows)
    if "standard" in options.parts and not options.names and not options.dtype:
        failed |= rows[0]["without fallback"] < RIGHT_WITHOUT_FALLBACK * options.share
    if "dtensor" in options.parts:
        judges = {ranks: functools.partial(dtensor_judge, ranks=ranks) for ranks in options.dtensor_ranks}
        sweeps = [sweep(judge, ranks, ops, STANDARD, options) for ranks, judge in judges.items()]
        results = {name: op_cases.worst([each[name] for each in sweeps]) for name in sweeps[0]}
        rows.append(counted("PyTorch DTensor", results, options.verbose, has_fallback=False))
    report(rows, options.json)
    sys.exit(failed)


if __name__ == "__main__":
    main()
