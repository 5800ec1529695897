"""How a tensor is sharded among the members of a group, and how its shards lie in a transport's buffer."""

import functools
import math
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.collectives.operands import dense
from shardwise.transport.group import Group

Shape = tuple[int, ...]
Lengths = tuple[int, ...]

_LISTS = (list, tuple)


class Split:
    """A shape, split along `dim` into one shard for each member. A transport holds the shards one after another."""

    def __init__(self, shape: Shape, dim: int, lengths: Lengths) -> None:
        before, after = tuple(shape[:dim]), tuple(shape[dim + 1 :])
        self.dim = dim
        self.lengths = lengths
        self.whole = (*before, sum(lengths), *after)
        self.shards = tuple((*before, length, *after) for length in lengths)
        self.counts = tuple(map(math.prod, self.shards))
        self.in_order = math.prod(before) == 1 or len(lengths) == 1  # whether the whole already lies that way
        self.note = f"{list(self.whole)} sharded on dim {dim} into {list(lengths)}"

    def packed(self, whole: Tensor) -> Tensor:
        """The shards of `whole`, one after another."""
        if self.in_order:
            return dense(whole)
        buffer = whole.new_empty(self.whole)
        for stored, shard in self._pairs(buffer, whole):
            stored.copy_(shard)
        return buffer

    def landing(self, whole: Tensor) -> Tensor:
        """Where a transport should put the shards of the dense tensor `whole`. Call `unpack` afterwards."""
        return whole if self.in_order else whole.new_empty(self.whole)

    def unpack(self, buffer: Tensor, whole: Tensor) -> None:
        if buffer is not whole:
            for stored, shard in self._pairs(buffer, whole):
                shard.copy_(stored)

    def _pairs(self, buffer: Tensor, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        stored, shards = buffer.view(-1).split_with_sizes(self.counts), whole.split_with_sizes(self.lengths, self.dim)
        return [(flat.view(shard.shape), shard) for flat, shard in zip(stored, shards, strict=True)]


split = functools.lru_cache(maxsize=512)(Split)


@functools.lru_cache(maxsize=512, typed=True)
def scattering(shape: Shape, dim: int, members: int, sizes: Lengths | None = None, role: str = "dim") -> Split:
    """The split of a whole tensor: into `sizes`, or as torch.chunk splits, with empty shards at the end."""
    dim = checked_dim(dim, len(shape), role)
    length = shape[dim]
    if sizes is None:
        step = -(-length // members)
        sizes = tuple(max(0, min(step, length - member * step)) for member in range(members))
    elif sum(sizes) != length:
        raise ValueError(f"sizes {list(sizes)} add up to {sum(sizes)}, but dim {dim} of x has length {length}.")
    return split(shape, dim, sizes)


@functools.lru_cache(maxsize=512, typed=True)
def gathering(shape: Shape, dim: int, sizes: Lengths, member: int) -> Split:
    """The split of the whole in which the shard of `member` has `shape`. Shards of no dims make a vector."""
    shape = shape or (1,)
    dim = checked_dim(dim, len(shape))
    if sizes[member] != shape[dim]:
        raise ValueError(f"sizes is {list(sizes)}, but the shard of member {member} has length {shape[dim]}.")
    return split(shape, dim, sizes)


class Guess(NamedTuple):
    """What a gather or an all-to-all comes to if all the members' tensors have one shape."""

    result: Shape | None  # None if a transport could not move equal shards straight from the input to the result
    note: str


@functools.lru_cache(maxsize=512, typed=True)
def guess_gather(shape: Shape, dim: int, members: int) -> Guess:
    shape = shape or (1,)
    dim = checked_dim(dim, len(shape))
    gathered = split(shape, dim, (shape[dim],) * members)
    return Guess(gathered.whole if gathered.in_order else None, f"dim={dim}")


@functools.lru_cache(maxsize=512, typed=True)
def guess_exchange(shape: Shape, scatter_dim: int, gather_dim: int, members: int) -> Guess:
    sent = scattering(shape, scatter_dim, members, None, "scatter_dim")
    gather_dim = checked_dim(gather_dim, len(shape), "gather_dim")
    possible = sent.in_order and len(set(sent.lengths)) == 1
    result = guess_gather(sent.shards[0], gather_dim, members).result if possible else None
    return Guess(result, f"scatter_dim={sent.dim}, gather_dim={gather_dim}")


def checked_dim(dim: int, ndim: int, role: str = "dim") -> int:
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"{role} must be an integer, not {dim!r}.") from None
    if not -ndim <= dim < ndim:
        raise ValueError(f"{role} is {dim}, but x has {ndim} dims.")
    return dim % ndim


def checked_sizes(sizes: Any, members: int) -> Lengths:
    try:
        lengths = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"sizes is a list of integers, one length for each rank, not {sizes!r}.") from None
    if len(lengths) != members or min(lengths) < 0:
        raise ValueError(f"sizes needs a length of 0 or more for each of the {members} ranks, not {list(lengths)}.")
    return lengths


def sizes_for_each(sizes: Any, tensors: int, members: int) -> list[Lengths]:
    """Reads `sizes`, which is either the ranks' lengths for all the tensors or a list of them for each tensor."""
    if not (isinstance(sizes, _LISTS) and sizes and isinstance(sizes[0], _LISTS)):
        return [checked_sizes(sizes, members)] * tensors if tensors else []
    if len(sizes) != tensors:
        raise ValueError(f"sizes has {len(sizes)} lists of lengths for {tensors} tensors. Give one for each.")
    return [checked_sizes(item, members) for item in sizes]


def ask_lengths(group: Group, mine: Sequence[int], op: str, note: str) -> list[Lengths]:
    """For each of this member's lengths, every member's."""
    if group.size == 1:
        return [(length,) for length in mine]
    layout = f"<{len(mine)}q"
    answers = group.exchange(struct.pack(layout, *mine), f"{op}_lengths", note)
    return list(zip(*(struct.unpack(layout, answer) for answer in answers), strict=True))


def outline(x: Tensor, dim: int) -> str:
    """`float32[3, *]`: what the members must agree on when their lengths along `dim` are free."""
    lengths = ["*" if index == dim else str(length) for index, length in enumerate(x.shape or (1,))]
    return f"{str(x.dtype).removeprefix('torch.')}[{', '.join(lengths)}]"
