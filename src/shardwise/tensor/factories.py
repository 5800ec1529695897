"""New sharded tensors. Each rank allocates only its shard."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from shardwise._torch.tensors import never_compiled
from shardwise.mesh import DeviceMesh, given_or_entered
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.placements import Placements, to_layout


class _Factory(Protocol):
    def __call__(
        self,
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Placements = None,
    ) -> DTensor: ...


def _factory(name: str, fill: Callable[[DTensor], Any]) -> _Factory:
    @never_compiled
    def make(
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Placements = None,
    ) -> DTensor:
        lengths = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
        shape = [operator.index(length) for length in lengths]
        if min(shape, default=0) < 0:
            raise ValueError(f"A tensor cannot have the size {shape}. Lengths are at least 0.")
        if layout is not torch.strided:
            raise ValueError(f"A sharded tensor is dense, and cannot be {layout}. Leave layout out.")
        sharded = to_layout(given_or_entered(device_mesh), shape, placements)
        device = "meta" if sharded.outside else sharded.mesh.device_type
        result = wrap(torch.empty(sharded.local_shape, dtype=dtype, device=device), sharded)
        fill(result)
        result.requires_grad_(requires_grad)
        return result

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"Like `torch.{name}`, sharded over `device_mesh`. The size is integers or one sequence of them."
    return make


empty = _factory("empty", lambda tensor: None)
zeros = _factory("zeros", lambda tensor: tensor.zero_())
ones = _factory("ones", lambda tensor: tensor.fill_(1))
rand = _factory("rand", lambda tensor: tensor.uniform_())
randn = _factory("randn", lambda tensor: tensor.normal_())


def full(
    size: Any,
    fill_value: Any,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
) -> DTensor:
    """Like `torch.full`, sharded over `device_mesh`."""
    dtype = dtype or torch.full((), fill_value, device="cpu").dtype
    result = empty(size, dtype=dtype, layout=layout, device_mesh=device_mesh, placements=placements)
    result.fill_(fill_value).requires_grad_(requires_grad)
    return result
