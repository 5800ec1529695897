"""Pickles a rank's shard with its layout, as scripts written for PyTorch expect of `torch.save`.

Elsewhere that is more likely a mistake that loses the other shards, so it is refused until such a script allows it.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from shardwise.mesh import DeviceMesh
from shardwise.runtime.world import current
from shardwise.tensor.dtensor import DTensor, implements, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.sharding import Factor

_WHOLE = "Use .full_tensor() or .to_local(), or sw.save for a checkpoint."


def allow_pickling() -> None:
    """Lets this rank pickle its DTensors from now on."""
    current().state[allow_pickling] = True


@implements
def __reduce_ex__(tensor: DTensor, protocol: Any) -> tuple[Any, ...]:
    layout, mesh = tensor._layout, tensor._layout.mesh
    if mesh._time is not None or not mesh._world.state.get(allow_pickling):
        raise TypeError(f"A DTensor cannot be pickled, since this rank holds only a shard of it. {_WHOLE}")
    if not layout.is_whole or layout.outside:
        warnings.warn(
            f"A pickled DTensor holds only this rank's shard, so each rank must save a file of its own. {_WHOLE}",
            stacklevel=2,
        )
    plain: Any = tensor.detach()  # whose shard is that of its layout, whatever its reduce op was
    shard = plain._local if layout.outside else plain.to_local()
    grid = (mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names)
    shardings = tuple(tuple(map(tuple, sharding)) for sharding in layout.shardings)
    fields = (tuple(layout.shape), shardings, layout.partial, layout.strides)
    return load_shard, (shard, grid, fields, mesh.get_rank(), tensor.requires_grad, tensor._attributes())


def load_shard(shard: Tensor, grid: Any, fields: Any, rank: int, requires_grad: bool, attributes: Any) -> DTensor:
    """Stored files name this function. It takes only plain data, so that they load with `weights_only=True`."""
    device_type, ranks, names = grid
    shape, shardings, partial, strides = fields
    if max(torch.tensor(ranks, device="cpu").flatten().tolist()) >= current().size:
        raise ValueError(f"This is rank {rank}'s shard of a DTensor on the ranks {ranks}, not all here. {_WHOLE}")
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names)
    layout = Layout(mesh, shape, [tuple(Factor(*each) for each in factors) for factors in shardings], partial, strides)
    saved, own = (
        place and [place[axis] for axis in (*layout.homes, *partial)]
        for place in (mesh._coordinate_of(rank), mesh._coordinate)
    )
    if saved != own:
        raise ValueError(
            f"This is rank {rank}'s shard of a DTensor, and rank {mesh.get_rank()} needs another. "
            "Let each rank load the file that it saved, or use sw.save and sw.load."
        )
    tensor = wrap(shard.detach(), layout)
    tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


torch.serialization.add_safe_globals([load_shard])
