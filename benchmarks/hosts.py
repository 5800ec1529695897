"""Collectives between hosts beside Gloo's own, with one thread a rank.

Run it with torchrun on each host, as any job. It also counts the bytes that the first host sends, if
GLOO_SOCKET_IFNAME names its interface. A size is that of the larger of a rank's input and output.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from collectives import KIB, MIB, NAMES, operands, through_torch
from timing import alternating, parser, report


def bytes_sent(call):
    """What this host sends during one call, from the kernel's counters."""

    def count():
        dist.barrier()
        lines = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()]
        sent = sum(int(words[9]) for words in lines if words[0] == os.environ.get("GLOO_SOCKET_IFNAME"))
        dist.barrier()
        return sent

    before = count()
    call()
    return count() - before


def compare(name, nbytes, gloo, rounds):
    x, out = operands(name, nbytes, torch.float32)
    contenders = {"ours": through_torch(name, x, out, None), "Gloo": through_torch(name, x, out, gloo)}
    results, sent = [], {}
    for who, call in contenders.items():
        out.copy_(x) if name == "all_reduce" else out.zero_()
        sent[who] = bytes_sent(call)
        results.append(out.clone())
    assert torch.equal(*results), f"{name} of {nbytes} bytes differs from Gloo's"
    seconds = alternating(contenders, rounds, calls=max(1, min(20, 4 * MIB // nbytes)))
    return {
        "call": name,
        "size (KiB)": nbytes // KIB,
        **{f"{who} (µs)": each * 1e6 for who, each in seconds.items()},
        "ratio": seconds["Gloo"] / seconds["ours"],
        **{f"{who}, sent (KiB)": each // KIB for who, each in sent.items()},
    }


def main():
    options = parser(__doc__)
    options.add_argument("--kib", type=int, nargs="+", default=[1, 64, 1024, 16384, 65536], help="the sizes")
    options.add_argument("--rounds", type=int, default=11)
    options = options.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("shardwise")
    gloo = dist.new_group(backend="gloo")
    rows = [compare(name, kib * KIB, gloo, options.rounds) for name in NAMES for kib in options.kib]
    if dist.get_rank() == 0:
        report(rows, options.json)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
