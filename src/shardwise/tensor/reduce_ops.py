"""Partial results that are no plain sum. A layout knows only sums, so they become one, or are reduced at once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._torch.tensors import version
from shardwise.errors import ShardwiseError
from shardwise.tensor.aliasing import Mirror
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.placements import Partial, Placement, to_placements
from shardwise.tensor.sharding import simple_sharding

_REDUCTIONS = {"max": torch.amax, "min": torch.amin, "product": torch.prod}


def as_sums(placements: Sequence[Placement]) -> tuple[Placement, ...]:
    return tuple(Partial() if each.is_partial() else each for each in placements)


def averaged_over(grid: Sequence[int], placements: Sequence[Placement]) -> int:
    return math.prod(size for size, each in zip(grid, placements, strict=True) if each.is_partial("avg"))


def with_reduce_ops(summed: DTensor, placements: Sequence[Placement]) -> DTensor:
    """The tensor whose terms are those of the partial sum `summed`, but combine as `placements` say."""
    ops = {each.reduce_op for each in placements if isinstance(each, Partial)}
    if ops <= {"sum"}:
        return summed
    layout, terms, grid = summed._layout, summed._local, summed.device_mesh.shape
    if ops <= {"sum", "avg"}:
        if not (terms.is_floating_point() or terms.is_complex()):
            raise TypeError(f"An average of {terms.dtype} would be rounded. Convert the shard with .float().")
        result = wrap(terms / averaged_over(grid, placements), layout)
    elif len(ops) == 1:
        count = math.prod(grid[axis] for axis in layout.partial)
        shardings = (simple_sharding(count, layout.partial, grid), *layout.shardings)
        stacked = wrap(terms.unsqueeze(0), Layout(layout.mesh, (count, *layout.shape), shardings))
        result = _REDUCTIONS[ops.pop()](stacked, 0).to(terms.dtype)  # type: ignore[operator]
    else:
        raise ValueError(f"The value of {list(placements)} depends on which axis is reduced first. Use one reduce op.")
    result._terms = result._mirror = Terms(summed, result._local, placements)
    return result


class Terms(Mirror):
    """What the ranks gave, which `placements` and `to_local` show for as long as the tensor is not written to."""

    def __init__(self, summed: DTensor, reduced: Tensor, placements: Sequence[Placement]) -> None:
        super().__init__(summed, reduced, summed._layout)
        exact = to_placements(summed._layout)
        self.placements = tuple(
            given if given.is_partial() else own for given, own in zip(placements, exact, strict=True)
        )
        self.reduced_version, self.copy_version = self.copy_version, 0  # which the dispatch reads as nothing to do

    def describes(self, tensor: DTensor) -> bool:
        unchanged = tensor._local is self.copy and version(self.copy) == self.reduced_version
        return unchanged and self.copy.requires_grad == self.base._local.requires_grad  # a new leaf's graph starts here

    def was_written(self) -> bool:
        return False

    def write_back(self, tracked: bool) -> None:
        """A reduced value has no terms to go back to."""

    def refresh(self) -> None:
        if version(self.base._local) != self.base_version:
            raise ShardwiseError(
                f"A shard of {list(self.placements)} was changed in place after from_local had used it. "
                "Call from_local after the change."
            )
