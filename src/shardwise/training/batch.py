"""Shards a batch over the mesh, splits it into microbatches, and checks that all ranks were given the same one."""

import math
import warnings
import zlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.axes import BATCH_AXES
from shardwise.collectives import all_gather_object
from shardwise.errors import CollectiveError
from shardwise.pipelining.chunks import assign_samples, count, take
from shardwise.sequence.batches import check_length_dim
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.gradients import enter
from shardwise.tensor.layout import Layout
from shardwise.tensor.redistribute import move
from shardwise.tensor.sharding import Factor, Sharding, is_simple, shard_index, simple_sharding
from shardwise.training.state import State
from shardwise.trees import Path, leaves, map_leaves, spell

_TEXT_KEYS = ("input_ids", "inputs_embeds", "token_type_ids", "labels", "shift_labels")
# These are small, and models build attention masks from them, for which every rank needs the whole length.
_WHOLE_KEYS = ("mask", "position_ids")
_DRY_RUN_SAMPLES = 2  # the fewest that batch norm accepts


class Passing(NamedTuple):
    """How a batch's entries reach the model."""

    positional: Sequence[str]
    withheld: Collection[str]  # for the loss alone
    overrides: Mapping[str, Any]
    broadcasts_ones: bool  # if not, the first tensor says how many samples there are, and others may differ

    def arguments(self, part: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {key: value for key, value in part.items() if key not in self.withheld} | dict(self.overrides)
        return [kwargs.pop(key) for key in self.positional], kwargs


class Batch:
    """One call's arguments. Each rank's samples are split into microbatches where they lie, so nothing is sent."""

    def __init__(
        self,
        state: State,
        tree: Mapping[str, Any],
        microbatches: int,
        seq_dims: Mapping[str, int] | None,
        passing: Passing,
    ) -> None:
        self._state, self.mesh, self.passing = state, state.compute_mesh, passing
        self._names = self.mesh.mesh_dim_names or ()
        self._batch_axes = tuple(axis for axis, name in enumerate(self._names) if name in BATCH_AXES)
        self._shares: tuple[int, ...] = ()  # the samples of each place on the batch axes, if DTensors have fixed them
        self.tree = map_leaves(self._adopt, dict(tree))
        self._seq_dims: Mapping[Any, int] = sequence_dims(self.tree, seq_dims) if "sp" in self._names else {}
        self._leaves = leaves(self.tree)
        self._lengths = {path: len(leaf) for path, leaf in self._leaves.items() if _has_dims(leaf)}
        telling = (length for length in self._lengths.values() if length != 1 or not passing.broadcasts_ones)
        self.size = sum(self._shares) or next(telling, 1)
        places = math.prod(self.mesh.shape[axis] for axis in self._batch_axes)
        shares = self._shares or tuple(self.size // places + (place < self.size % places) for place in range(places))
        self._batch_factor = Factor(self.size, self._batch_axes, shares)
        self._place = shard_index(self._batch_factor, self.mesh.shape, self.mesh._inside())
        self.microbatches = max(1, min(microbatches, max(shares)))
        self._assignment = assign_samples(shares, self.microbatches)
        tensors = {path: leaf for path, leaf in self._leaves.items() if isinstance(leaf, Tensor)}
        self._parts = {path: self._parts_of(path, leaf) for path, leaf in tensors.items()}

    def check_trainable(self) -> None:
        if not self._lengths or not self.size:
            raise ValueError("The batch has no samples. It needs at least one tensor, with the samples along dim 0.")
        first = next((path for path, length in self._lengths.items() if length == self.size), ())
        for path, length in self._lengths.items():
            if length not in (1, self.size):
                raise ValueError(
                    f"{spell('batch', first)} has {self.size} samples, but {spell('batch', path)} has {length}. Every "
                    "tensor needs the same number of samples along dim 0, or a single sample that all of them share."
                )
            if self._leaves[path].requires_grad:
                raise ValueError(
                    f"{spell('batch', path)} requires a gradient, but forward_backward gives gradients only to the "
                    "model's parameters. Detach it, or call model(...) and backward() yourself."
                )

    def microbatch(self, index: int) -> dict[Any, Any]:
        """The arguments of one microbatch, as DTensors."""
        return map_leaves(lambda path, leaf: self._parts[path][index] if path in self._parts else leaf, self.tree)

    def samples_of(self, index: int) -> list[int]:
        """Where a microbatch's samples are in the whole batch."""
        return [sample for span in self._assignment[index] for sample in range(*span)]

    def lifted(self, value: Any, index: int) -> Any:
        """On a mesh of one rank, a plain result for a microbatch as a DTensor, with its samples marked as such."""
        samples = count(self._assignment[index])
        if not _has_dims(value) or isinstance(value, DTensor) or len(value) != samples:
            return value
        return wrap(
            value, Layout(self.mesh, value.shape).with_sharding(0, (Factor(samples, self._batch_axes, (samples,)),))
        )

    def whole_microbatch(self, index: int, keys: Collection[Any] | None = None) -> dict[Any, Any]:
        """A microbatch, or some keys of it, with plain tensors wherever the batch was given as such."""
        samples = self.samples_of(index)

        def select(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, DTensor):
                return self._parts[path][index]
            return leaf[samples] if self._lengths.get(path) == self.size else leaf

        return map_leaves(select, self.tree if keys is None else {key: self.tree[key] for key in keys})

    def sample(self) -> dict[Any, Any]:
        """The first few samples as plain tensors, or all if some tensors are not counted in samples."""
        samples = _DRY_RUN_SAMPLES if set(self._lengths.values()) <= {1, self.size} else self.size

        def first_samples(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            leaf = leaf.detach()[:samples] if self._lengths.get(path) == self.size else leaf.detach()
            return (leaf.full_tensor() if isinstance(leaf, DTensor) else leaf).to(self._state.device, copy=True)

        return map_leaves(first_samples, self.tree)

    def kind(self) -> Hashable:
        """What is likely to decide which way a model goes, unlike the tensors' lengths and values."""
        return frozenset((path, _kind_of(leaf)) for path, leaf in self._leaves.items())

    def agree(self, seed: int) -> int:
        """Makes sure that the ranks have the same batch, and gives the first rank's `seed`. It is one small call."""
        everyone = self._state.everyone
        if everyone.size == 1:
            return seed
        sums = {spell("batch", path): _checksums(leaf) for path, leaf in self._leaves.items()}
        shared, own = (_crc(sorted((name, pair[side]) for name, pair in sums.items())) for side in (0, 1))
        table = torch.zeros(everyone.size, 4, dtype=torch.int64, device="cpu")
        table[everyone.index] = table.new_tensor([seed, shared, self._place, own])
        everyone.all_reduce([table], [table])
        found = table.tolist()
        first_at: dict[int, int] = {}
        for member, (_, their_shared, place, their_own) in enumerate(found):
            twin = first_at.setdefault(place, member)
            if their_shared != found[0][1]:
                self._explain(sums, 0, 0, member)
            if their_own != found[twin][3]:
                self._explain(sums, 1, twin, member)
        return found[0][0]

    def _explain(self, sums: dict[str, tuple[int, int]], side: int, one: int, other: int) -> None:
        everyone = self._state.everyone
        found = all_gather_object({name: pair[side] for name, pair in sums.items()}, group=everyone)
        names = sorted(name for name in {*found[one], *found[other]} if found[one].get(name) != found[other].get(name))
        raise CollectiveError(
            f"Ranks {everyone.ranks[one]} and {everyone.ranks[other]} passed different batches: they differ in "
            f"{', '.join(names)}. Every rank passes the same whole batch, so seed the data loader alike on all ranks "
            "and use no DistributedSampler. For each rank to load only its own samples, pass "
            "sw.DTensor.from_local(samples, mesh, placements), with sw.Shard(0) on dp and fsdp."
        )

    def _adopt(self, path: Path, leaf: Any) -> Any:
        """Leaves a DTensor where it is if its samples are sharded as the mesh wants them, and gathers any other."""
        if not isinstance(leaf, DTensor):
            return leaf
        shares = self._sample_shares(leaf._layout)
        if shares is None or shares != (self._shares or shares) or leaf.requires_grad:
            return leaf.full_tensor()
        self._shares = shares
        return leaf

    def _sample_shares(self, layout: Layout) -> tuple[int, ...] | None:
        mesh, given = self._state.mesh, layout.mesh
        if (
            not layout.shape
            or layout.partial
            or any(layout.shardings[1:])
            or not is_simple(layout.shape[0], layout.shardings[0])
        ):
            return None
        names = given.mesh_dim_names
        if names is None or not set(names) <= set(mesh.mesh_dim_names or ()) or mesh[names]._ranks != given._ranks:
            return None
        factor = layout.shardings[0][0]
        wanted = [self._names[axis] for axis in self._batch_axes if self.mesh.shape[axis] > 1]
        fits = wanted and [names[axis] for axis in factor.axes if given.shape[axis] > 1] == wanted
        return factor.sizes if fits else None

    def _parts_of(self, path: Path, leaf: Tensor) -> list[Tensor]:
        """The tensor as each microbatch gets it."""
        by_samples = self._lengths.get(path) == self.size
        seq_dim = self._seq_dims.get(path[0]) if leaf.ndim else None
        if not by_samples and seq_dim is None:
            return [leaf.to(self._state.device)] * self.microbatches
        shardings: list[Sharding] = [()] * leaf.ndim
        if by_samples:
            shardings[0] = (self._batch_factor,)
        if isinstance(leaf, DTensor):
            given = Layout(self.mesh, leaf.shape, shardings)
            shard = leaf._local
        else:
            given = Layout(self.mesh, leaf.shape)
            shard = enter(leaf.to(self._state.device), given)
        if seq_dim is not None:
            shardings[seq_dim] = simple_sharding(leaf.shape[seq_dim], [self._names.index("sp")], self.mesh.shape)
        layout = Layout(self.mesh, leaf.shape, shardings)
        sharded = wrap(move(shard, given, layout).contiguous(), layout)
        return (
            take(sharded, 0, self._assignment)
            if by_samples and self.microbatches > 1
            else [sharded] * self.microbatches
        )


def sequence_dims(batch: Mapping[str, Any], seq_dims: Mapping[str, int | None] | None) -> dict[str, int]:
    """The dim that sp shards, for each entry of the batch that it shards. Text needs no entry in `seq_dims`."""
    if not isinstance(seq_dims, Mapping | None):
        raise TypeError(f"seq_dims maps batch keys to length dims, as in {{'latents': 2}}, and cannot be {seq_dims!r}.")
    if seq_dims and not any(key in batch for key in seq_dims):
        raise ValueError(f"seq_dims names {list(seq_dims)}, but the batch has {list(batch)}. Use the batch's keys.")
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    found: dict[str, Any] = {key: 1 for key, value in tensors.items() if _is_text(str(key), value, guess=not seq_dims)}
    found = {key: dim for key, dim in (found | dict(seq_dims or {})).items() if dim is not None and key in batch}
    for key in found.keys() & tensors.keys():
        check_length_dim(found[key], tensors[key], f"batch[{key!r}]")
    if not found:
        warnings.warn(
            f"The sp axis found no sequence to shard among {list(batch)}, so its ranks all do the same work. "
            "Name the length dims, as in sw.parallelize(..., seq_dims={'latents': 2}).",
            stacklevel=1,
        )
    return found


def _is_text(key: str, value: Tensor, guess: bool) -> bool:
    tokens = value.ndim == 2 and not value.is_floating_point() and not value.is_complex()
    if key.removeprefix("decoder_") in _TEXT_KEYS:
        return tokens or (value.ndim == 3 and key.endswith("embeds"))
    return guess and tokens and not key.endswith(_WHOLE_KEYS)


def _has_dims(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _kind_of(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.ndim, leaf.dtype
    return leaf if isinstance(leaf, bool) else (type(leaf).__name__, isinstance(leaf, int | float) and leaf == 0)


def _checksums(leaf: Any) -> tuple[int, int]:
    """Of what all ranks must share, and of what only the ranks with the same samples must."""
    if isinstance(leaf, DTensor):
        return _crc((tuple(leaf.shape), leaf.dtype, leaf._layout.shardings)), _checksums(leaf._local)[0]
    if isinstance(leaf, Tensor):
        values = leaf.detach().cpu().resolve_conj().contiguous().view(-1)
        data = values.view(torch.uint8).numpy().data if values.numel() else b""
        return zlib.crc32(data, _crc((tuple(leaf.shape), leaf.dtype))), 0
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return zlib.crc32(leaf.tobytes(), _crc(leaf.shape)), 0
    return _crc(leaf if isinstance(leaf, str | bytes | int | float) else type(leaf).__name__), 0


def _crc(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
