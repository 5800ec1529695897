"""Stands for the parts of `torch.distributed.tensor.experimental` that scripts use most."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from shardwise._torch.pytree import tree_flatten, tree_unflatten
from shardwise.mesh import DeviceMesh
from shardwise.tensor import DTensor
from shardwise.tensor.placements import Placement, Placements

__all__ = ["implicit_replication", "local_map"]


@contextlib.contextmanager
def implicit_replication() -> Iterator[None]:
    """Changes nothing: a plain tensor beside a DTensor always counts as replicated."""
    yield


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Any = None,
    in_placements: Sequence[Placements] | None = None,
    in_grad_placements: Sequence[Placements] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Makes `func` take the `to_local` of its positional arguments, and give the `from_local` of its results.

    Unlike in `sw.local_map`, a replicated input's gradients are summed only where `in_grad_placements` says so.
    """
    if func is None:
        given = out_placements, in_placements, in_grad_placements, device_mesh
        return lambda func: local_map(func, *given, redistribute_inputs=redistribute_inputs)
    single = out_placements is None or all(isinstance(each, Placement) for each in out_placements)

    def shard(value: Any, wanted: Placements, gradient: Placements) -> Any:
        if not isinstance(value, DTensor):
            return value
        if wanted is not None and value.placements != tuple(wanted):
            if not redistribute_inputs:
                raise ValueError(f"{value} is not in {list(wanted)}. Move it, or pass redistribute_inputs=True.")
            value = value.redistribute(placements=wanted)
        return value.to_local(grad_placements=gradient)

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        values, structure = tree_flatten(args)
        meshes = [value.device_mesh for value in values if isinstance(value, DTensor)]
        if not meshes:
            return func(*args, **kwargs)
        wanted = _one_each(in_placements, values, "in_placements")
        gradients = _one_each(in_grad_placements, values, "in_grad_placements")
        shards = tree_unflatten(list(map(shard, values, wanted, gradients)), structure)
        outputs, structure = tree_flatten(func(*shards, **kwargs))
        placed = _one_each([out_placements] if single else out_placements, outputs, "out_placements")
        results = [
            DTensor.from_local(output, device_mesh or meshes[0], placements) if isinstance(output, Tensor) else output
            for output, placements in zip(outputs, placed, strict=True)
        ]
        return tree_unflatten(results, structure)

    return mapped


def _one_each(entries: Sequence[Placements] | None, values: list[Any], name: str) -> Sequence[Placements]:
    if entries is not None and len(entries) != len(values):
        raise ValueError(f"{name} has {len(entries)} entries for {len(values)} values. Give None for a non-tensor.")
    return [None] * len(values) if entries is None else entries
