"""Distributes a tensor or a module with PyTorch's meaning."""

import contextlib
import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from shardwise import tensor as core
from shardwise.compat.torch.tensor.debug import counted_as_scatter
from shardwise.mesh import DeviceMesh, UsageError, given_or_entered
from shardwise.tensor import DTensor, Partial, Replicate
from shardwise.tensor.dtensor import wrap
from shardwise.tensor.pickling import allow_pickling
from shardwise.tensor.placements import Placements, checked, to_layout
from shardwise.tensor.reduce_ops import as_sums, with_reduce_ops

_DISTRIBUTED = "_shardwise_distributed"


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """`sw.distribute_tensor` for a leaf. The values are those of the rank at place `src_data_rank` on every axis."""
    mesh = given_or_entered(device_mesh)
    placements = checked(mesh, placements)
    allow_pickling()
    if isinstance(tensor, Tensor) and not tensor.is_leaf:
        raise UsageError("This tensor is no leaf, and the result would be one. Detach it, or use DTensor.from_local.")
    if isinstance(tensor, DTensor):
        if (tensor.device_mesh, tensor.placements) != (mesh, placements):
            raise ValueError(f"{tensor} is distributed in another way already. Move it with .redistribute().")
        return tensor
    if src_data_rank is not None:
        if not 0 <= src_data_rank < min(mesh.shape):
            raise ValueError(f"src_data_rank is a place on every axis of {mesh}, which {src_data_rank} is not.")
        src_data_rank = mesh._ranks.index(mesh._rank_at([src_data_rank] * mesh.ndim))
    if Partial("product") in placements:
        raise ValueError("A value has no equal factors to hand out. Give each rank's with DTensor.from_local.")
    whole = [Replicate() if each.is_partial() else each for each in placements]
    with counted_as_scatter():
        result = core.distribute_tensor(tensor, mesh, whole, src_data_rank=src_data_rank)
    if list(placements) == whole:
        return result
    if not (tensor.is_floating_point() or tensor.is_complex()) and as_sums(placements) == placements:
        return result.redistribute(mesh, placements)  # equal terms would be fractions
    terms = math.prod(size for size, each in zip(mesh.shape, placements, strict=True) if each.is_partial("sum"))
    shard = result._local.detach() / terms if terms > 1 else result._local.detach()
    result = with_reduce_ops(wrap(shard, to_layout(mesh, tensor.shape, as_sums(placements))), placements)
    result.requires_grad_(tensor.requires_grad)
    return result


def distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    """Calls `partition_fn(name, submodule, mesh)` on each submodule, and replicates the tensors that it leaves plain.

    `input_fn(module, inputs, mesh)` and `output_fn(module, outputs, mesh)` become hooks of `module`.
    """
    mesh = given_or_entered(device_mesh)
    if vars(module).get(_DISTRIBUTED):
        raise UsageError(f"This {type(module).__name__} is distributed already. Give each module one style or call.")
    before, after = _with_module(input_fn, "input_fn"), _with_module(output_fn, "output_fn")
    with ties_kept(module):
        for name, part in module.named_modules():
            if partition_fn is not None:
                partition_fn(name, part, mesh)
            for key, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
                if not isinstance(parameter, DTensor):
                    setattr(part, key, nn.Parameter(distribute_tensor(parameter, mesh), parameter.requires_grad))
            for key, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
                if not isinstance(buffer, DTensor):
                    setattr(part, key, distribute_tensor(buffer, mesh))
    if before is not None:
        module.register_forward_pre_hook(lambda part, inputs: before(part, inputs, mesh))
    if after is not None:
        module.register_forward_hook(lambda part, _, outputs: after(part, outputs, mesh))
    vars(module)[_DISTRIBUTED] = True
    return module


@contextlib.contextmanager
def ties_kept(module: nn.Module) -> Iterator[None]:
    """Each holder of a tied weight gets a DTensor of its own. Placements change no value, so one serves all."""
    ties = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        ties[id(parameter)].append(name)
    yield
    now = dict(module.named_parameters(remove_duplicate=False))
    for names in ties.values():
        names = [name for name in names if name in now]
        if len({id(now[name]) for name in names}) < 2:
            continue
        if len({getattr(now[name], "device_mesh", None) for name in names}) > 1:
            warnings.warn(
                f"{' and '.join(names)} were one weight. As in PyTorch, they are now apart, since they are not all "
                "distributed on one mesh. Put them all in the plan, or tie them again.",
                stacklevel=4,
            )
            continue
        for holder, _, key in (name.rpartition(".") for name in names[1:]):
            setattr(module.get_submodule(holder), key, now[names[0]])


def _with_module(function: Callable[..., Any] | None, role: str) -> Callable[..., Any] | None:
    if function is None or (count := len(inspect.signature(function).parameters)) == 3:
        return function
    if count != 2:
        raise ValueError(f"{role} is called with the module, the values and the mesh, but takes {count} arguments.")
    warnings.warn(f"PyTorch is retiring an {role} without the module as its first argument.", FutureWarning, 3)
    return lambda _, values, mesh: function(values, mesh)
