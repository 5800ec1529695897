"""What the benchmarks share: alternating measurement, tables, and the report file."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch.distributed as dist


def alternating(contenders, rounds, calls=1, warmup=2):
    """The median seconds of one call of each contender. They take turns, so that a drift in the machine hits all."""
    seconds = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, function in contenders.items():
            if dist.is_initialized():
                dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(found[warmup:]) for name, found in seconds.items()}


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to this file")
    return options


def report(rows, path=None):
    """Prints rows, which are dicts with the same keys, as a Markdown table."""
    lines = [list(rows[0]), ["---"] * len(rows[0])]
    lines += [
        [f"{cell:.3g}" if isinstance(cell, float) and cell < 999 else _plain(cell) for cell in row.values()]
        for row in rows
    ]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows, indent=1))


def _plain(cell):
    return f"{cell:,.0f}" if isinstance(cell, float) else "" if cell is None else str(cell)
