"""Tensor parallelism: how the tp axis shards a model's weights.

A plan only decides traffic and memory. The op rules give the one-device result under any plan.
"""

import difflib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from shardwise.tensor.placements import Placement, Replicate, Shard
from shardwise.tensor.sharding import even_sizes
from shardwise.training.models.projections import (
    Heads,
    Projection,
    find_projections,
    fused_parts,
    head_groups,
    heads_of,
    without_adapters,
)

Choices = Iterator[tuple[Tensor, Placement]]
Path = tuple[str, ...]


class _Feeder(NamedTuple):
    """A layer that is sharded on its outputs."""

    depth: int  # in the model's tree
    width: int
    parts: int | None  # the units that are shared out, in an attention layer

    def fits(self, width: int) -> bool:
        return width == self.width if self.parts is None else not width % self.parts


def tensor_plan(model: nn.Module, tp_size: int, plan: Mapping[str, Placement] | None) -> dict[str, Placement]:
    """The placement on tp of each parameter that is not replicated. `plan` overrides what is found by structure."""
    choices = [*_vocabulary(model), *_layers(model, tp_size), *_by_patterns(model, {} if plan is None else plan)]
    chosen = {id(parameter): placement for parameter, placement in choices}  # by identity, so that ties hold
    found = {name: chosen.get(id(parameter), Replicate()) for name, parameter in model.named_parameters()}
    sharded = {name: placement for name, placement in found.items() if placement.is_shard()}
    if not sharded and tp_size > 1:
        raise ValueError(
            f"The tp axis has nothing to shard in this {type(model).__name__}. Say which parameters to shard, as in "
            "plan={'*.up.weight': sw.Shard(0), '*.down.weight': sw.Shard(1)}, or use dp or fsdp instead."
        )
    return sharded


def _by_patterns(model: nn.Module, plan: Mapping[str, Placement]) -> Choices:
    if not isinstance(plan, Mapping):
        raise TypeError(f"plan maps patterns of parameter names to placements, and cannot be a {type(plan).__name__}.")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern, placement in plan.items():
        if not isinstance(pattern, str) or not isinstance(placement, Shard | Replicate):
            raise TypeError(f"plan maps patterns to sw.Shard(dim) or sw.Replicate(), not {pattern!r} to {placement!r}.")
        names = [
            name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(without_adapters(name), pattern)
        ]
        if not names:
            nearest = difflib.get_close_matches(pattern, list(parameters), cutoff=0)
            raise ValueError(
                f"The plan's pattern {pattern!r} matches no parameter. It must match a whole name, and the nearest "
                f"are {', '.join(nearest) or 'none'}."
            )
        yield from ((parameters[name], placement) for name in names)


def _vocabulary(model: nn.Module) -> Choices:
    """The token embeddings and the head, of a model that tells which they are as those of transformers do."""
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            try:
                layer = getattr(module, getter)()
            except (AttributeError, NotImplementedError):
                continue
            weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
            if isinstance(weight, Tensor) and weight.ndim == 2:
                yield from ((each, Shard(0)) for each in (weight, bias) if each is not None)


def _layers(model: nn.Module, ranks: int) -> Choices:
    """Pairs column-parallel layers with the row-parallel one that they feed, so that nothing moves in between."""
    projections = list(find_projections(model))
    siblings: dict[Path, list[Projection]] = {}
    for each in projections:
        if each.on_outputs:
            siblings.setdefault(each.path[:-1], []).append(each)
    feeders: dict[Path, list[_Feeder]] = {}  # under their parent and their grandparent
    for path, layers in siblings.items():
        parent = model.get_submodule(".".join(path))
        heads = heads_of(parent, layers)
        parts = None if heads is None else _shared_out(heads, layers, ranks)
        for layer in layers:
            blocks = fused_parts(layer, heads)
            width = layer.width // blocks
            if heads and parts and width % (parts * (heads.width or 1)):
                continue  # fewer key heads than ranks: each rank works them all out, and uses those of its queries
            yield layer.module.weight, _shard(layer.dim, width, parts, ranks, blocks)
            if layer.module.bias is not None:
                yield layer.module.bias, _shard(0, width, parts, ranks, blocks)
            for ancestor in {path, path[:-1]}:
                feeders.setdefault(ancestor, []).append(_Feeder(len(path), width, parts))
        for table in parent.children():  # a learned bias for each head, as T5's for relative positions
            if heads and isinstance(table, nn.Embedding) and table.embedding_dim == heads.number:
                yield table.weight, _shard(1, heads.number, parts, ranks)
    for each in projections:
        near = feeders.get(each.path[:-1]) or feeders.get(each.path[:-2], [])
        fitting = [feeder for feeder in near if feeder.fits(each.width)]
        if fitting and not each.on_outputs:
            nearest = min(fitting, key=lambda feeder: feeder.depth)
            yield each.module.weight, _shard(each.dim, each.width, nearest.parts, ranks)


def _shared_out(heads: Heads, layers: list[Projection], ranks: int) -> int:
    """How many units an attention layer has to give: key heads with their queries, or if too few, query heads."""
    groups = head_groups(heads, layers)
    return groups if groups >= ranks else heads.number


def _shard(dim: int, length: int, parts: int | None, ranks: int, blocks: int = 1) -> Shard:
    if parts is None:
        return Shard(dim, blocks=blocks)
    return Shard(dim, even_sizes(parts, ranks), blocks=blocks, unit=length // parts)
