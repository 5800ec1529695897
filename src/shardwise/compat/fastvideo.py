"""The functions of `fastvideo.utils.communications` and its `nccl_info`, for any length and on any transport."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import collectives
from shardwise.collectives.groups import GroupLike, resolve
from shardwise.runtime.world import current, is_simulated
from shardwise.sequence import exchange_batch
from shardwise.transport.group import Group

__all__ = [
    "all_gather",
    "all_to_all",
    "all_to_all_4D",
    "broadcast",
    "destroy_sequence_parallel_group",
    "get_sequence_parallel_state",
    "initialize_sequence_parallel_state",
    "nccl_info",
    "prepare_sequence_parallel_data",
    "sp_parallel_dataloader_wrapper",
]

_FRAMES = 2  # of latents in (batch, channels, frames, height, width)


@dataclasses.dataclass
class _Info:
    """The ranks that share this rank's sequences. Its fields may be set at any time, and are read at each call."""

    group: GroupLike = None
    sp_size: int = 1
    global_rank: int = 0
    rank_within_group: int = 0
    group_id: int = 0


class _RankInfo:
    """Stands for the calling rank's _Info, since simulated ranks share the module."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_info(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_info(), name, value)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return vars(_info())

    def __repr__(self) -> str:
        return repr(_info()).replace("_Info", "nccl_info", 1)


_process_info = _Info()
nccl_info: Any = _RankInfo()


def _info() -> _Info:
    return current().state.setdefault(_Info, _Info()) if is_simulated() else _process_info


def _group() -> Group | None:
    """None if this rank has its sequences to itself."""
    info = _info()
    if info.sp_size == 1:
        return None
    group = resolve(info.group)
    if group.size != info.sp_size:
        raise ValueError(
            f"nccl_info.sp_size is {info.sp_size}, but nccl_info.group has the ranks {list(group.ranks)}. "
            "Set both, or call initialize_sequence_parallel_state(sp_size)."
        )
    return group


def initialize_sequence_parallel_state(sp_size: int) -> None:
    """Fills in `nccl_info`, with each `sp_size` consecutive ranks as one group. Every rank must call it."""
    world, info = current(), _info()
    if type(sp_size) is not int or sp_size < 1 or world.size % sp_size:
        raise ValueError(f"sp_size must be a positive integer that divides the {world.size} ranks, not {sp_size!r}.")
    groups: list[Any] = [list(range(first, first + sp_size)) for first in range(0, world.size, sp_size)]
    if sp_size > 1 and not is_simulated():  # scripts also pass the group to torch.distributed
        groups = [dist.new_group(ranks) for ranks in groups]
    info.group_id, info.rank_within_group = divmod(world.rank, sp_size)
    info.group, info.sp_size, info.global_rank = groups[info.group_id] if sp_size > 1 else None, sp_size, world.rank


def get_sequence_parallel_state() -> bool:
    """Whether this rank shares its sequences with others."""
    return _info().sp_size > 1


def destroy_sequence_parallel_group() -> None:
    """Resets `nccl_info`, and as in FastVideo shuts down all of `torch.distributed`. Every rank must call it."""
    vars(_info()).update(vars(_Info()))
    if dist.is_initialized() and not is_simulated():
        dist.destroy_process_group()


def prepare_sequence_parallel_data(
    hidden_states: Tensor, encoder_hidden_states: Tensor, attention_mask: Tensor, encoder_attention_mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives all the group's samples in rank order: this rank's frames of the latents, and the whole of the rest."""
    batch, group = (hidden_states, encoder_hidden_states, attention_mask, encoder_attention_mask), _group()
    return batch if group is None else exchange_batch(batch, (_FRAMES, None, None, None), group=group)


def all_to_all(x: Tensor, scatter_dim: int = 2, gather_dim: int = 1) -> Tensor:
    """Splits `x` along `scatter_dim` for the group's ranks, and joins what they send along `gather_dim`."""
    group = _group()
    if group is None:
        return x
    return collectives.all_to_all(x, scatter_dim=scatter_dim, gather_dim=gather_dim, group=group)


def all_to_all_4D(x: Tensor, scatter_dim: int = 2, gather_dim: int = 1) -> Tensor:
    """Turns (B, S/P, H, D) into (B, S, H/P, D), and back with the two dims swapped."""
    if x.ndim != 4:
        raise ValueError(f"all_to_all_4D takes (batch, length, heads, width), not {list(x.shape)}. Use all_to_all.")
    return all_to_all(x, scatter_dim, gather_dim)


def all_gather(x: Tensor, dim: int = 1) -> Tensor:
    """Joins the ranks' `x` along `dim`. Backward keeps this rank's slice of the gradient, without summing."""
    group = _group()
    return x if group is None else _Gathering.apply(x, dim, group)


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        sizes = collectives.all_gather_object(x.size(dim), group=group)
        ctx.own = dim, sum(sizes[: group.index]), sizes[group.index]
        return collectives.all_gather(x, dim=dim, sizes=sizes, group=group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.narrow(*ctx.own), None, None


def broadcast(x: Tensor) -> None:
    """Overwrites `x` with that of the group's first rank."""
    group, values = _group(), x.detach()
    if group is not None:
        collectives.broadcast(values, group=group, out=values)


def sp_parallel_dataloader_wrapper(
    dataloader: Iterable[Sequence[Tensor]],
    device: torch.device | str | int,
    train_batch_size: int,
    sp_size: int,
    train_sp_batch_size: int,
) -> Iterator[tuple[Tensor, ...]]:
    """Cycles through `dataloader` for ever, and yields each exchanged batch in slices of `train_sp_batch_size` rows.

    The rows are counted in the batch itself, so a short batch or a short last slice loses none, whatever
    `train_batch_size` says. A batch of single frames is yielded as it is.
    """
    if train_sp_batch_size < 1:
        raise ValueError(f"train_sp_batch_size must be at least 1, not {train_sp_batch_size}.")
    while True:
        loaded = None
        for loaded in dataloader:
            batch = tuple(each.to(device) for each in loaded)
            if batch[0].shape[_FRAMES] == 1:
                yield batch
                continue
            if sp_size != _info().sp_size:
                raise ValueError(
                    f"sp_size is {sp_size}, but nccl_info.sp_size is {_info().sp_size}. "
                    f"Call initialize_sequence_parallel_state({sp_size}) first."
                )
            batch = prepare_sequence_parallel_data(*batch)
            for first in range(0, len(batch[0]), train_sp_batch_size):
                yield tuple(each[first : first + train_sp_batch_size] for each in batch)
        if loaded is None:
            raise ValueError("The data loader gave no batch. Pass one that is not empty and can be read many times.")
