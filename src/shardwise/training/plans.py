"""How the tp axis cuts a model's weights, and the sp axis its inputs.

A plan only decides traffic and memory. The op rules give the one-device result under any plan.
"""

import difflib
import os
import warnings
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from shardwise.sequence.batches import check_length_dim
from shardwise.sequence.methods import attention_method
from shardwise.tensor.cuts import even_sizes
from shardwise.tensor.placements import Placement, Replicate, Shard
from shardwise.training.projections import (
    Heads,
    Projection,
    find_projections,
    fused_parts,
    head_groups,
    heads_of,
    without_adapters,
)

__all__ = ["attention_method", "sequence_dims", "tensor_plan"]

_TEXT_KEYS = ("input_ids", "inputs_embeds", "token_type_ids", "labels", "shift_labels")
# These are small, and models build attention masks from them, for which every rank needs the whole length.
_WHOLE_KEYS = ("mask", "position_ids")

Choices = Iterator[tuple[Tensor, Placement]]


def tensor_plan(model: nn.Module, tp_size: int, plan: Mapping[str, Placement] | None) -> dict[str, Placement]:
    """The placement on tp of each parameter that is not replicated. `plan` overrides what is found by structure."""
    choices = [*_vocabulary(model), *_layers(model, tp_size), *_by_patterns(model, {} if plan is None else plan)]
    chosen = {id(parameter): placement for parameter, placement in choices}  # by identity, so that ties hold
    found = {name: chosen.get(id(parameter), Replicate()) for name, parameter in model.named_parameters()}
    cut = {name: placement for name, placement in found.items() if placement.is_shard()}
    if not cut and tp_size > 1:
        raise ValueError(
            f"The tp axis has nothing to cut in this {type(model).__name__}. Say which parameters to cut, as in "
            "plan={'*.up.weight': sw.Shard(0), '*.down.weight': sw.Shard(1)}, or use dp or fsdp instead."
        )
    return cut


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
    """Pairs layers that are cut on their outputs with the one that takes those in, so that nothing moves in between."""
    projections = list(find_projections(model))
    siblings: dict[tuple[str, ...], list[Projection]] = {}
    for each in projections:
        if each.on_outputs:
            siblings.setdefault(each.path[:-1], []).append(each)
    feeding: dict[tuple[tuple[str, ...], int], list[tuple[Projection, Shard]]] = {}  # by an ancestor and the width
    for path, layers in siblings.items():
        parent = model.get_submodule(".".join(path))
        heads = heads_of(parent, layers)
        for layer in layers:
            if (shard := _output_cut(layer, layers, heads, ranks)) is not None:
                yield layer.module.weight, _on_dim(shard, layer.dim, shard.blocks)
                if layer.module.bias is not None:
                    yield layer.module.bias, shard
                for ancestor in {path, path[:-1]}:
                    feeding.setdefault((ancestor, layer.width // shard.blocks), []).append((layer, shard))
        for table in parent.children():  # a learned bias for each head, as T5's for relative positions
            if heads and isinstance(table, nn.Embedding) and table.embedding_dim == heads.count:
                yield table.weight, _in_parts(1, heads.count, _parts(heads, layers, ranks), ranks)
    for each in projections:
        if not each.on_outputs:
            near = feeding.get((each.path[:-1], each.width)) or feeding.get((each.path[:-2], each.width))
            if near:
                _, shard = min(near, key=lambda pair: _distance(pair[0], each))
                yield each.module.weight, _on_dim(shard, each.dim, 1)


def _output_cut(layer: Projection, siblings: list[Projection], heads: Heads | None, ranks: int) -> Shard | None:
    blocks = fused_parts(layer, heads)
    width = layer.width // blocks
    if heads is None:
        return Shard(0, blocks=blocks)
    parts = _parts(heads, siblings, ranks)
    if width % (parts * (heads.width or 1)):
        return None  # fewer key heads than ranks: each rank works them all out, and uses those of its queries
    return _on_dim(_in_parts(0, width, parts, ranks), 0, blocks)


def _parts(heads: Heads, layers: list[Projection], ranks: int) -> int:
    """What is shared out: the key heads with their queries, or single query heads if those are too few."""
    groups = head_groups(heads, layers)
    return groups if groups >= ranks else heads.count


def _in_parts(dim: int, length: int, parts: int, ranks: int) -> Shard:
    return Shard(dim, even_sizes(parts, ranks), unit=length // parts)


def _on_dim(shard: Shard, dim: int, blocks: int) -> Shard:
    return Shard(dim, shard.sizes, blocks=blocks, unit=shard.unit)


def _distance(one: Projection, other: Projection) -> int:
    return len(one.path) + len(other.path) - 2 * len(os.path.commonprefix([one.path, other.path]))


def sequence_dims(batch: Mapping[str, Any], seq_dims: Mapping[str, int | None] | None) -> dict[str, int]:
    """The dim that sp cuts, for each entry of the batch that it cuts. Text needs no entry in `seq_dims`."""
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
            f"The sp axis found no sequence to cut among {list(batch)}, so its ranks all do the same work. "
            "Name the length dims, as in sw.parallelize(..., seq_dims={'latents': 2}).",
            stacklevel=1,
        )
    return found


def _is_text(key: str, value: Tensor, guess: bool) -> bool:
    tokens = value.ndim == 2 and not value.is_floating_point() and not value.is_complex()
    if key.removeprefix("decoder_") in _TEXT_KEYS:
        return tokens or (value.ndim == 3 and key.endswith("embeds"))
    return guess and tokens and not key.endswith(_WHOLE_KEYS)
