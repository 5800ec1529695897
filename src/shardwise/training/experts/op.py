"""Runs a mixture's experts as one op that treats each token alone. What a mesh axis does follows from the layouts:

    it shards only the tokens       each rank runs all experts on its own tokens       dp, fsdp, sp, microbatches
    the tokens and the experts      tokens travel by all-to-all                        ep
    the experts' hidden units       each rank has a term of the result                 tp
    only the experts                likewise

On a rank, the module's own forward does the arithmetic, so the kernels are those of one device.
"""

import functools
import itertools
import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.mesh import DeviceMesh
from shardwise.tensor.dispatch import RULES, Op, dispatch
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import mesh_of, shard_of
from shardwise.tensor.redistribute import connected
from shardwise.tensor.sharding import Sharding, scaled, without_axes
from shardwise.tensor.watching import active_watch
from shardwise.training.experts.exchange import on_holders
from shardwise.training.experts.placements import aligned_units
from shardwise.training.models import grouped_experts
from shardwise.training.models.grouped_experts import DOWN, Units


def route_experts(model: nn.Module) -> None:
    """Has the model's experts run as the op. A `forward` that has been set on one stays."""
    for module in model.modules():
        if grouped_experts.stacked_weights(module):
            vars(module).setdefault("forward", functools.partial(_forward, module))


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    stacked = grouped_experts.stacked_weights(module)
    operands = grouped_experts.per_token_operands(module, args, kwargs) if stacked else None
    if operands is None:
        return type(module).forward(module, *args, **kwargs)
    names = (*stacked, *grouped_experts.other_parameters(module))
    return mixture_of_experts(module, *operands, {name: operator.attrgetter(name)(module) for name in names})


def mixture_of_experts(
    module: nn.Module, tokens: Tensor, indices: Tensor, weights: Tensor, parameters: Mapping[str, Tensor]
) -> Tensor:
    """The op. `parameters` are the module's, as it computes with them."""
    if DTensor not in map(type, (tokens, indices, weights, *parameters.values())):
        return type(module).forward(module, tokens, indices, weights)
    apart: tuple[int, ...] = ()
    watch = active_watch()
    if watch and all(type(each) is DTensor and each._layout.mesh is watch.compute for each in parameters.values()):
        apart = tuple(axis for axis, size in enumerate(watch.compute.shape) if size != watch.mesh.shape[axis])
    if apart:  # a local step, whose watch would gather the experts if it found them among the operands
        parameters = MappingProxyType(parameters)
    return dispatch(DTensor, mixture_of_experts, (), (module, tokens, indices, weights, parameters, apart))


def _rule(
    func: Op,
    module: nn.Module,
    tokens: Tensor,
    indices: Tensor,
    weights: Tensor,
    parameters: Mapping[str, Tensor],
    apart: tuple[int, ...],
) -> DTensor:
    """Along the axes `apart` of the parameters' mesh, ranks have tokens of their own, of which no layout tells."""
    operands = (tokens, indices, weights)
    if apart:
        home = mesh_of(parameters.values())
        mesh = mesh_of(operands) if DTensor in map(type, operands) else active_watch().mesh._base
    else:
        mesh = home = mesh_of((*operands, *parameters.values()))
    stacked = grouped_experts.stacked_weights(module)
    unit_dim = stacked[DOWN].dim  # type: ignore[union-attr]
    down = _layout_for_down(parameters[DOWN], home, unit_dim, grouped_experts.sums_over_units(module), apart)
    unit_axes = down.axes(unit_dim)
    shards = {}
    for name, parameter in parameters.items():
        layout = _like(down, unit_dim, parameter, stacked[name]) if name in stacked else Layout(home, parameter.shape)
        shards[name] = shard_of(parameter, layout)
    if unit_axes:
        step = aligned_units(down.shape[unit_dim], shards[DOWN].dtype)
        shards |= _padded(shards, stacked, down.local_shape[unit_dim], step)

    by_token = next(filter(None, (each._layout.shardings[0] for each in operands if isinstance(each, DTensor))), ())
    by_token = without_axes(by_token, unit_axes, mesh.shape) if unit_axes else by_token
    layouts = [Layout(mesh, each.shape, (by_token, ())) for each in operands]
    local = [shard_of(each, layout) for each, layout in zip(operands, layouts, strict=True)]
    crossed = tuple(axis for axis in down.axes(0) if axis in apart or axis in layouts[0].homes)
    group = home._group(crossed)
    held = _held_along(down, crossed, local[1].device)
    experts = functools.partial(_run, module, shards, held[group.index])
    result = on_holders(experts, group, held, down.shape[0], *local) if down.axes(0) else experts(*local)
    return wrap(result, layouts[0].with_partial({*unit_axes, *down.axes(0)} - {*crossed}))


RULES[mixture_of_experts] = _rule


def _layout_for_down(weight: Tensor, mesh: DeviceMesh, unit_dim: int, sums: bool, apart: tuple[int, ...]) -> Layout:
    """The last layer's weight keeps the shardings that the op can work with, and the other weights follow it."""
    shardings: list[Sharding] = [(), (), ()]
    if isinstance(weight, DTensor):
        shardings[0] = weight._layout.shardings[0]
        if sums:
            shardings[unit_dim] = without_axes(weight._layout.shardings[unit_dim], apart, mesh.shape)
    return Layout(mesh, weight.shape, shardings)


def _like(down: Layout, unit_dim: int, parameter: Tensor, units: Units | None) -> Layout:
    shardings = [down.shardings[0], *[()] * (parameter.ndim - 1)]
    if units is None:  # it is added to a partial sum, and must count once
        return Layout(down.mesh, parameter.shape, shardings, down.axes(unit_dim))
    if by_unit := down.shardings[unit_dim]:
        shardings[units.dim] = (*by_unit[:-1], scaled(by_unit[-1], units.width))
    return Layout(down.mesh, parameter.shape, shardings)


def _padded(
    shards: Mapping[str, Tensor], stacked: Mapping[str, Units | None], length: int, step: int
) -> dict[str, Tensor]:
    """Kernels refuse a number of hidden units that is zero or badly aligned. Units with zero weights add nothing."""
    lacking, padded = -length % step if length else step, {}
    for name, units in stacked.items():
        if lacking and units is not None:
            runs = shards[name].unflatten(units.dim, (units.blocks, length * units.width))
            sides = (0, 0) * (runs.ndim - units.dim - 2) + (0, lacking * units.width)
            padded[name] = F.pad(runs, sides).flatten(units.dim, units.dim + 1)
    return padded


def _held_along(down: Layout, axes: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """The numbers of the experts of each rank that differs from this one only along `axes`."""
    places = [range(size) if axis in axes else [down.coordinate[axis]] for axis, size in enumerate(down.mesh.shape)]
    spans = (down.spans(coordinate)[0] or ((0, 0),) for coordinate in itertools.product(*places))
    return [torch.cat([torch.arange(*span, device=device) for span in each]) for each in spans]


def _run(
    module: nn.Module, shards: Mapping[str, Tensor], numbers: Tensor, tokens: Tensor, indices: Tensor, weights: Tensor
) -> Tensor:
    """Backward must make the same calls on every rank, so the result depends on all operands even without tokens."""
    if len(tokens):
        own = grouped_experts.some_experts(module, shards, numbers)
        result = own.forward(tokens, indices, weights)
        if result.requires_grad or not torch.is_grad_enabled():
            return result
    else:
        result = tokens.new_zeros(tokens.shape)
    return connected(result, (tokens, weights, *shards.values()))
