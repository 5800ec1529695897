"""Makes sure that the ranks begin a call alike: with the same batch, seed, and Python and NumPy generators."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.collectives import all_gather_object
from shardwise.errors import CollectiveError
from shardwise.tensor.dtensor import DTensor
from shardwise.training.batch import Batch
from shardwise.training.checksums import checksums
from shardwise.transport.group import Group
from shardwise.trees import spell


class Start(NamedTuple):
    seed: int
    host_state: bytes
    most_microbatches: int


def agreed_start(everyone: Group, batch: Batch, own: Start) -> Start:
    """The first rank's. It takes one small call, and another if the ranks' generators differ."""
    if everyone.size == 1:
        return own
    shards = {path: getattr(leaf, "_local", leaf) for path, leaf in batch.leaves.items() if isinstance(leaf, Tensor)}
    if batch.local and batch.replicas.size == everyone.size:  # no two ranks need have the same
        shards = {}
    values = dict(zip(shards, checksums(list(shards.values())), strict=True))
    sums = {spell("batch", path): _checksums(leaf, values.get(path)) for path, leaf in batch.leaves.items()}
    if batch.local:
        sums = {name: (0, shared) for name, (shared, _) in sums.items()}
    shared, mine = (_crc(sorted((name, pair[side]) for name, pair in sums.items())) for side in (0, 1))
    table = torch.zeros(everyone.size, 4, dtype=torch.int64, device="cpu")
    generators, place = zlib.crc32(own.host_state) >> 1, batch.replicas.index
    row = [own.seed, generators << 32 | shared, own.most_microbatches << 32 | place, mine]
    table[everyone.index] = table.new_tensor(row)
    everyone.all_reduce([table], [table])
    seeds, _, _, owns = table.t().tolist()
    (streams, microbatches), (shareds, places) = (table.t()[1:3] >> 32).tolist(), (table.t()[1:3] & 0xFFFFFFFF).tolist()
    for member, place in enumerate(places):
        if shareds[member] != shareds[0]:
            _explain(everyone, sums, 0, 0, member)
        if owns[member] != owns[twin := places.index(place)]:
            _explain(everyone, sums, 1, twin, member)
    host_state = own.host_state
    if len(set(streams)) > 1:
        host_state = everyone.exchange(b"" if everyone.index else host_state, "random_state")[0]
    return Start(seeds[0], host_state, min(microbatches))


def _explain(everyone: Group, sums: dict[str, tuple[int, int]], side: int, one: int, other: int) -> None:
    found = all_gather_object({name: pair[side] for name, pair in sums.items()}, group=everyone)
    names = sorted(name for name in {*found[one], *found[other]} if found[one].get(name) != found[other].get(name))
    raise CollectiveError(
        f"Ranks {everyone.ranks[one]} and {everyone.ranks[other]} passed different batches: they differ in "
        f"{', '.join(names)}. Every rank passes the same whole batch, so seed the data loader alike on all ranks "
        "and use no DistributedSampler. With local=True, ranks that differ on dp or fsdp may pass their own samples."
    )


def _checksums(leaf: Any, of_values: int | None) -> tuple[int, int]:
    """Of what all ranks must share, and of what only the ranks with the same samples must."""
    if isinstance(leaf, DTensor):
        return _crc((tuple(leaf.shape), leaf.dtype, leaf._layout.shardings)), _checksums(leaf._local, of_values)[0]
    if isinstance(leaf, Tensor):
        return _crc((tuple(leaf.shape), leaf.dtype, of_values)), 0
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return zlib.crc32(leaf.tobytes(), _crc(leaf.shape)), 0
    return _crc(leaf if isinstance(leaf, str | bytes | int | float) else type(leaf).__name__), 0


def _crc(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
