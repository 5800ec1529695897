"""Finds layouts for an op from the labels of its dims. Planning is pure and cached, and running is dull.

Dims with one label are sharded alike. A dim labelled None stays whole. A label that no output has is summed over, so
sharding it leaves a partial sum. A dim of length 1 whose label is longer elsewhere is broadcast.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import CACHE_SIZE, Layout
from shardwise.tensor.operands import mesh_of, result_of, shard_of
from shardwise.tensor.redistribute import connected
from shardwise.tensor.sharding import Sharding, axes_of, with_axis, without_axes

Dims = tuple[Hashable | None, ...]
Shapes = Sequence[Sequence[int] | None]
"""The operands' global shapes, with None for one that is not a tensor."""


class Labels(NamedTuple):
    inputs: Sequence[Dims | None]
    outputs: Sequence[Dims]
    linear: bool = False  # in all its operands together, so a partial sum in all of them passes through
    added: Sequence[int] = ()  # operands that are added to the result, like a bias, and so must count once
    pinned: bool = False  # the first operand is written to, and stays where it is
    elementwise: bool = False  # the result keeps the order of the first full operand's strides


Labeller = Callable[..., Labels]
"""`labeller(shapes, *params)`. It runs only for operands that have not been seen before."""


class Plan:
    """Where each operand must be, and where the outputs then are."""

    __slots__ = ("inputs", "labels", "lengths", "mesh", "moves", "outputs", "partial", "shared", "strides", "thin")

    mesh: DeviceMesh
    labels: Labels
    inputs: list[Layout | None]
    moves: list[tuple[int, Layout, bool]]  # with whether the operand is plain, and is needed as it is
    lengths: dict[Hashable, int]
    shared: dict[Hashable, Sharding]  # by label
    partial: tuple[int, ...]
    strides: tuple[int, ...] | None
    thin: bool  # some operand's shard is empty here
    outputs: dict[tuple[int, tuple[int, ...]], Layout]

    def result(self, shard: Any, shards: Sequence[Any], index: int = 0) -> Any:
        """Wraps the `index`-th output, which the op made from `shards`."""
        if not isinstance(shard, Tensor):
            return shard
        layout = self.outputs.get((index, shard.shape)) or self._output(index, shard.shape)
        # An elementwise kernel builds its usual graph on empty shards, and may have no gradient on any rank.
        if self.thin and not self.labels.elementwise:
            shard = connected(shard, shards)
        return result_of(shard, layout) if self.partial else wrap(shard, layout)

    def _output(self, index: int, local_shape: tuple[int, ...]) -> Layout:
        labels = self.labels.outputs[index]
        shardings = [self.shared.get(label, ()) for label in labels]
        sides = zip(labels, shardings, local_shape, strict=False)
        shape = [self.lengths[label] if sharding else length for label, sharding, length in sides]
        if len(labels) == len(local_shape):
            layout = Layout(self.mesh, shape, shardings, self.partial, self.strides)
            if layout.local_shape == local_shape:
                self.outputs[index, local_shape] = layout
                return layout
        raise RuntimeError(f"The op gave a shard of shape {list(local_shape)}, which does not fit its rule's {labels}.")


_plans: dict[tuple[Any, ...], Plan] = {}


def solve(labeller: Labeller, operands: Sequence[Any], *params: Hashable) -> tuple[Plan, list[Any]]:
    """The plan for `operands`, and their shards where it wants them. Values that are not tensors pass through."""
    key: list[Any] = [labeller, params]
    shards = []
    for operand in operands:
        if type(operand) is DTensor:
            key.append(operand._layout)
            shards.append(operand._local)
        else:
            key.append(operand.shape if operand is not None and isinstance(operand, Tensor) else None)
            shards.append(operand)
    plan = _plans.get(tuple(key))
    if plan is None:
        if len(_plans) > CACHE_SIZE:
            _plans.clear()
        plan = _plans[tuple(key)] = _plan(labeller, params, mesh_of(operands), key[2:])
    for index, layout, only_enters in plan.moves:
        if not only_enters or shards[index].requires_grad:
            shards[index] = shard_of(operands[index], layout)
    return plan, shards


def run(labeller: Labeller, function: Callable[..., Any], operands: Sequence[Any], *params: Hashable) -> Any:
    """Calls `function` on the operands' shards, and wraps the tensor or the tuple of tensors that it gives."""
    plan, shards = solve(labeller, operands, *params)
    result = function(*shards)
    if isinstance(result, Tensor):
        layout = None if plan.thin or plan.partial else plan.outputs.get((0, result.shape))
        return plan.result(result, shards) if layout is None else wrap(result, layout)
    if result is NotImplemented:  # as an operator answers an operand of a foreign type
        return result
    return type(result)([plan.result(each, shards, index) for index, each in enumerate(result)])


@functools.cache
def equation(text: str, **flags: Any) -> Labeller:
    """The labeller written like `"... i, o i, o -> ... o"`. `_` is a whole dim, and `...` broadcasts from the right."""
    left, arrow, right = text.partition("->")
    if not arrow:
        raise ValueError(f"The rule {text!r} has no '->'. Write it like 'b i, o i -> b o'.")
    inputs, outputs = ([tuple(term.split()) for term in side.split(",")] for side in (left, right))

    @functools.cache
    def dims(term: tuple[str, ...], extra: int) -> Dims:
        spelled = [list(range(-extra, 0)) if word == "..." else [None if word == "_" else word] for word in term]
        return tuple(label for labels in spelled for label in labels)

    def labeller(shapes: Shapes) -> Labels:
        found: list[Dims | None] = []
        most = 0
        for term, shape in zip(inputs, shapes, strict=True):
            extra = 0 if shape is None or "..." not in term else len(shape) - len(term) + 1
            found.append(None if shape is None else dims(term, extra))
            if shape is not None and len(dims(term, extra)) != len(shape):
                raise RuntimeError(f"An operand has {len(shape)} dims, but the op takes '{' '.join(term)}'.")
            most = max(most, extra)
        return Labels(found, [dims(term, most) for term in outputs], **flags)

    return labeller


class _Operand(NamedTuple):
    place: int
    layout: Layout
    dims: Dims


def _plan(labeller: Labeller, params: tuple[Any, ...], mesh: DeviceMesh, keys: list[Any]) -> Plan:
    plan = Plan()
    plan.mesh, plan.outputs = mesh, {}
    plan.labels = labels = labeller([key.shape if type(key) is Layout else key for key in keys], *params)
    operands = [
        _Operand(index, key if type(key) is Layout else Layout(mesh, key), dims)
        for index, (key, dims) in enumerate(zip(keys, labels.inputs, strict=True))
        if dims is not None and key is not None
    ]
    plan.lengths = lengths = _lengths(operands)
    operands = [_without_broadcasts(operand, lengths) for operand in operands]
    kept = {label for dims in labels.outputs for label in dims}

    chosen: dict[Hashable, list[int]] = {}
    passing = []
    for axis in range(mesh.ndim):
        if labels.linear and all(axis in operand.layout.partial for operand in operands):
            passing.append(axis)
        elif (label := _choose(axis, operands, labels, lengths, kept)) is not None:
            chosen.setdefault(label, []).append(axis)
    plan.shared = {label: _common_sharding(label, axes, operands, labels, lengths) for label, axes in chosen.items()}
    summed = [axis for label, axes in chosen.items() if label not in kept for axis in axes if mesh.shape[axis] > 1]
    plan.partial = tuple(sorted(passing + summed))

    plan.inputs, plan.moves, plan.thin, plan.strides = [None] * len(keys), [], False, None
    for index, layout, dims in operands:
        shardings = tuple([plan.shared.get(label, ()) for label in dims])
        partial = plan.partial if index in labels.added else tuple(passing)
        fits = (layout.mesh, layout.shardings, layout.partial) == (mesh, shardings, partial)
        if type(keys[index]) is not Layout or not fits:
            source, layout = layout, Layout(mesh, layout.shape, shardings, partial)
            plan.moves.append((index, layout, source is layout and not layout.outside))
        plan.inputs[index] = layout
        plan.thin = plan.thin or 0 in layout.local_shape
    if labels.elementwise:
        plan.strides = next((each.layout.dense.strides for each in operands if each.dims == labels.outputs[0]), None)
    return plan


def _lengths(operands: list[_Operand]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for _, layout, dims in operands:
        for label, length in zip(dims, layout.shape, strict=True):
            known = lengths.get(label, 1)
            if known == 1:
                lengths[label] = length
            elif length not in (1, known) and label is not None:
                raise RuntimeError(f"The operands' shapes do not fit: a dim of {known} against one of {length}.")
    return lengths


def _without_broadcasts(operand: _Operand, lengths: dict[Hashable, int]) -> _Operand:
    if 1 not in operand.layout.shape:
        return operand
    pairs = zip(operand.dims, operand.layout.shape, strict=True)
    return operand._replace(dims=tuple([label if length == lengths[label] else None for label, length in pairs]))


def _choose(
    axis: int, operands: list[_Operand], labels: Labels, lengths: dict[Hashable, int], kept: set[Hashable]
) -> Hashable | None:
    """The label that `axis` should shard: the one that moves the least data."""
    held = [each.dims[each.layout.homes[axis]] for each in operands if axis in each.layout.homes]
    if labels.pinned:
        return held[0] if axis in operands[0].layout.homes else None
    if not held or (held.count(held[0]) == len(held) and held[0] is not None):
        return held[0] if held else None
    ranks = operands[0].layout.mesh.shape[axis]
    if ranks == 1:  # nothing moves, and the mark stays if it can
        return next((label for label in held if label is not None), None)

    def cost(label: Hashable | None) -> float:
        total = 0.0
        for _, layout, dims in operands:
            fits = label is not None and label in dims
            if axis in layout.partial:
                total += math.prod(layout.shape) * (1 if fits else 2)
            elif axis in layout.homes and (not fits or dims[layout.homes[axis]] != label):
                total += math.prod(layout.shape) / (min(ranks, lengths[label] or 1) if fits else 1)
        if label is not None and label not in kept:
            total += 2 * math.prod(lengths.get(each, 1) for each in labels.outputs[0] if each is not None)
        return total

    others = [label for label in lengths if label in kept and label is not None]
    return min([*(label for label in held if label is not None), None, *others], key=cost)


def _common_sharding(
    label: Hashable, axes: list[int], operands: list[_Operand], labels: Labels, lengths: dict[Hashable, int]
) -> Sharding:
    """Adopts the sharding of the largest operand that has the most of `axes` there, so that the smaller ones move."""
    grid = operands[0].layout.mesh.shape
    best: Sharding = ()
    best_score = (0, 0)
    for _, layout, dims in operands[:1] if labels.pinned else operands:
        sharding = layout.shardings[dims.index(label)] if label in dims else ()
        if sharding and sharding != best:
            unwanted = [axis for axis in axes_of(sharding) if axis not in axes]
            sharding = without_axes(sharding, unwanted, grid) if unwanted else sharding
            score = (len(axes_of(sharding)), math.prod(layout.shape))
            if score > best_score:
                best, best_score = sharding, score
    for axis in axes:
        if axis not in axes_of(best):
            best = with_axis(lengths[label], best, axis, grid)
    return best
