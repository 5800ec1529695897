"""What a training script calls of `torch_xla`, `torch_xla.core.xla_model` and `torch_xla.runtime`, by the same names.

Execution is eager, so `sync`, `mark_step`, `pin_layout`, `channel_id` and `use_global_device_ids` have no effect.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import collectives, runtime, trees
from shardwise.collectives.groups import resolve
from shardwise.collectives.objects import exchange_values
from shardwise.collectives.operands import Tensors, listed, paired_outputs
from shardwise.collectives.shards import checked_dim
from shardwise.runtime.world import current, is_simulated
from shardwise.tensor import DTensor
from shardwise.transport.group import Group

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "all_gather",
    "all_gather_bucketized",
    "all_reduce",
    "all_to_all",
    "collective_broadcast",
    "collective_permute",
    "device",
    "global_ordinal",
    "is_master_ordinal",
    "launch",
    "local_ordinal",
    "mark_step",
    "master_print",
    "mesh_reduce",
    "optimizer_step",
    "reduce_gradients",
    "reduce_scatter",
    "reduce_scatter_bucketized",
    "rendezvous",
    "save",
    "sync",
    "wait_device_ops",
    "world_size",
    "xla_device",
    "xla_device_hw",
]

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"

Groups = Sequence[Sequence[int]] | None


def all_reduce(
    reduce_type: str, inputs: Tensors, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """Reduces a tensor into a new one, or a list of tensors in place."""
    op, group = _op(reduce_type), _own_group(groups)
    if isinstance(inputs, Tensor):
        return collectives.all_reduce(inputs, op, scale=scale, group=group)
    # A parameter is overwritten as an optimizer would do it. Any other tensor keeps its place in the graph.
    targets = [tensor.detach() if tensor.is_leaf else tensor for tensor in listed(inputs, "inputs")]
    collectives.all_reduce(targets, op, scale=scale, group=group, out=targets)
    return inputs


def reduce_scatter(
    reduce_type: str,
    input: Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """Gives member i block i of `scatter_dim`, scaled after reducing. A list is one call."""
    return reduce_scatter_bucketized(reduce_type, input, scale, scatter_dim, shard_count, groups, output, False, None)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float | None = 160,
) -> Any:
    """`reduce_scatter`, with one call for each bucket of up to `bucket_cap_mb` MiB of input. 0: one for each tensor."""
    op, group = _op(reduce_type), _own_group(groups)
    _check_count("shard_count", shard_count, group)
    _check_output(input_list, output)
    result = collectives.reduce_scatter(
        input_list, op, dim=scatter_dim, scale=scale, group=group, bucket_mb=bucket_cap_mb
    )
    return _deliver(result, output)


def all_gather(
    value: Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """Joins the members' tensors, which are of one shape, along `dim`. A list is one call."""
    return all_gather_bucketized(value, dim, groups, output, False, None)


def all_gather_bucketized(
    input_list: Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float | None = 160,
) -> Any:
    """`all_gather`, with one call for each bucket of up to `bucket_cap_mb` MiB of input. 0: one for each tensor."""
    group = _own_group(groups)
    _check_output(input_list, output)
    shapes = [tensor.shape or (1,) for tensor in listed(input_list, "The input")]
    sizes = [[shape[checked_dim(dim, len(shape))]] * group.size for shape in shapes]
    result = collectives.all_gather(input_list, dim=dim, sizes=sizes, group=group, bucket_mb=bucket_cap_mb)
    return _deliver(result, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    """Sends block i of `split_dimension` to member i, and joins what arrives along `concat_dimension`."""
    group = _own_group(groups)
    _check_count("split_count", split_count, group)
    return collectives.all_to_all(value, scatter_dim=split_dimension, gather_dim=concat_dimension, group=group)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Sends `value` along each (source, target) pair. A rank that is nobody's target gets zeros."""
    return collectives.permute(value, pairs)


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Overwrites `tensors` with those of the rank whose global ordinal is `root_ordinal`."""
    group = _own_group(groups)
    if root_ordinal not in group.ranks:
        raise ValueError(
            f"root_ordinal is a global ordinal, and {root_ordinal} is not in this rank's group {list(group.ranks)}. "
            "Let each group pass one of its own ranks."
        )
    with torch.no_grad():
        for tensor in listed(tensors if isinstance(tensors, Tensor) else list(tensors), "tensors"):
            collectives.broadcast(tensor, group.ranks.index(root_ordinal), group=group, out=tensor)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Waits until the ranks `replicas`, or all, have come with the same `tag`, and gives their payloads in order."""
    if not isinstance(payload, bytes | bytearray | memoryview | str):
        raise TypeError(f"payload is bytes, not a {type(payload).__name__}. mesh_reduce takes other values.")
    data = payload.encode() if isinstance(payload, str) else bytes(payload)
    return resolve(list(replicas or ()) or None).exchange(data, "rendezvous", str(tag))


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """Gives `reduce_fn` of the list of every rank's `data`."""
    return reduce_fn(exchange_values(current().everyone, data, "mesh_reduce", str(tag)))


def reduce_gradients(optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True) -> None:
    """Sums the gradients of the optimizer's parameters in each group, and divides them by the size of the world."""
    grads = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    if any(isinstance(grad, DTensor) for grad in grads):
        raise TypeError("A DTensor's gradient is that of the whole batch already. Call optimizer.step() instead.")
    if grads:
        with torch.no_grad():
            all_reduce(REDUCE_SUM, grads, 1 / world_size(), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """`reduce_gradients`, and then `optimizer.step(**optimizer_args)`, whose result it gives."""
    reduce_gradients(optimizer, groups)
    return optimizer.step(**optimizer_args or {})


def save(data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False) -> None:
    """`torch.save` with the tensors on the CPU, by each host's first rank, the job's first, or every rank.

    The other ranks do not wait for it, so call `rendezvous` before reading the file.
    """
    if not master_only or is_master_ordinal(local=not global_master):
        torch.save(trees.map_leaves(lambda _, leaf: _on_cpu(leaf), data), file_or_path)


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) and not value.is_cpu else value


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first rank of its host, or with `local=False` of the job."""
    return (local_ordinal() if local else global_ordinal()) == 0


def master_print(*args: Any, fd: Any = None, local: bool = False, flush: bool = False) -> None:
    """Prints to `fd` on the job's first rank, or with `local` on each host's."""
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def launch(fn: Callable[..., Any], args: Sequence[Any] = ()) -> list[Any]:
    """`sw.launch`, on as many ranks as the environment variable SHARDWISE_RANKS says, if it is set."""
    count = os.environ.get("SHARDWISE_RANKS", "").strip()
    if count and not (count.isdecimal() and int(count) > 0):
        raise ValueError(f"SHARDWISE_RANKS is the number of ranks, such as 4, not {count!r}.")
    return runtime.launch(fn, args, ranks=int(count) if count else None)


def device(index: int | None = None) -> torch.device:
    """This rank's device, the only one that it has. On a CPU, `.to(device())` makes no copy."""
    if index not in (None, 0):
        raise IndexError(f"A rank has one device, so its index is 0, not {index}.")
    return current().device


def xla_device() -> torch.device:
    """This rank's device."""
    return current().device


def xla_device_hw(device: torch.device | str) -> str:
    """Gives "CPU" or "CUDA", never "TPU"."""
    return torch.device(device).type.upper()


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """The older name of `sync`."""
    sync(wait)


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """There is no graph to launch: every op has started by the time it returns. `wait` is `wait_device_ops()`."""
    if wait:
        wait_device_ops()


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    """Waits until this rank's GPU, if it has one, is idle."""
    if current().device.type == "cuda":
        torch.cuda.synchronize()


def world_size() -> int:
    """The number of ranks in the job."""
    return runtime.world_size()


def global_ordinal() -> int:
    """This rank's number, from 0."""
    return runtime.rank()


def local_ordinal() -> int:
    """This rank's number on its host, from 0."""
    return runtime.rank() if is_simulated() else int(os.environ.get("LOCAL_RANK", runtime.rank()))


def _op(reduce_type: str) -> str:
    known = (REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX)
    if reduce_type not in known:
        raise ValueError(f"reduce_type is one of {', '.join(known)}, not {reduce_type!r}.")
    return "prod" if reduce_type == REDUCE_MUL else reduce_type


def _own_group(groups: Groups) -> Group:
    if not groups:
        return resolve(None)
    if not all(isinstance(ranks, list | tuple | range) for ranks in groups):
        raise TypeError(f"groups is a list of rank lists, such as [[0, 1], [2, 3]], not {groups!r}.")
    rank = runtime.rank()
    own = [ranks for ranks in groups if rank in ranks]
    if len(own) != 1:
        raise ValueError(f"Rank {rank} is in {len(own)} of the groups {groups}. Put each rank in exactly one.")
    return resolve(own[0])


def _check_count(name: str, count: int, group: Group) -> None:
    if count != group.size:
        raise ValueError(f"{name} is {count}, but the group has {group.size} ranks. They must be equal.")


def _check_output(inputs: Tensors, output: Tensors | None) -> None:
    for source, target in () if output is None else paired_outputs(inputs, output, "output"):
        if target.dtype != source.dtype:
            raise ValueError(f"An output is {target.dtype} but its input is {source.dtype}. They must be equal.")
        if target.requires_grad and target.is_leaf and torch.is_grad_enabled():
            raise ValueError("An output that is a leaf and requires grad cannot be overwritten. Use torch.no_grad().")


def _deliver(result: Tensors, output: Tensors | None) -> Tensors:
    """Callers pass outputs of the input's shape, which XLA replaces wholesale."""
    if output is None:
        return result
    for source, target in paired_outputs(result, output, "output"):
        if target.shape != source.shape:
            target.data = target.new_empty(source.shape)  # resize_ would grow a view over its neighbours
        target.copy_(source)
    return output
