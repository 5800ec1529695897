"""The sharded tensor: a wrapper without storage that has the global shape and holds this rank's shard."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.tensors import (
    Function,
    forward_mode,
    has_tangent,
    make_wrapper,
    never_compiled,
    set_data,
    without_interception,
)
from shardwise.errors import ShardwiseError
from shardwise.mesh import DeviceMesh
from shardwise.tensor.layout import Layout
from shardwise.tensor.placements import Placement, Placements, to_placements


class Reduced(NamedTuple):
    """A partial sum that has been reduced once, and need not be again while neither side changes."""

    versions: tuple[int | None, int | None]
    shard: Tensor
    layout: Layout


class _ComputedShard:
    """Stands in for the shard of lazy logits. A tensor that has its shard never comes here."""

    def __get__(self, tensor: Any, owner: Any = None) -> Tensor:
        if tensor is None or tensor._lazy is None:
            raise AttributeError("_local")
        tensor._lazy.compute()
        return tensor._local


class DTensor(Tensor):
    """A tensor that is sharded over a mesh, and behaves as the whole tensor would on one device.

    Make one with `distribute_tensor`, `DTensor.from_local` or a constructor such as `shardwise.zeros`. Every rank of
    the mesh must apply the same ops to it. Autograd runs on the shards; the wrapper has no graph of its own.
    """

    # It has no __slots__, so that a parameter can become one in place.
    _local: Tensor = _ComputedShard()  # type: ignore[assignment]
    _layout: Layout
    _lazy: Any = None  # a lazy_logits.Lazy, until the shard is computed
    _leaf: Any = None  # a grad_reduction.Leaf, once this leaf requires a gradient
    _mirror: Any = None  # an aliasing.Mirror, if this stands for a view whose data had to move
    _reduced: Reduced | None = None
    _recipe: Any = None  # in a microbatch: how to make this value for all of them, if it depends on the batch alone
    _terms: Any = None  # a reduce_ops.Terms, if this was made from a partial result that is no plain sum

    def __new__(cls, *args: Any, **kwargs: Any) -> "DTensor":
        raise TypeError("Make a DTensor with sw.distribute_tensor, sw.DTensor.from_local, sw.zeros or the like.")

    # These four need modules that build on this class, which supply their bodies with `implements`.

    @staticmethod
    def from_local(
        local: Tensor | None = None,
        device_mesh: DeviceMesh | None = None,
        placements: Placements = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Placements = None,
        local_tensor: Tensor | None = None,
    ) -> "DTensor":
        """The tensor whose shard on this rank is `local`, which PyTorch calls `local_tensor`.

        The ranks exchange the lengths that the placements leave open, unless the whole tensor's `shape` and `stride`
        are given. `run_check` compares the ranks' shards' kinds, and gives all replicas the first one's values.
        `local` gets its gradient in `grad_placements`: by default the same ones, with a partial sum's replicated.
        """
        raise NotImplementedError

    def to_local(self, *, grad_placements: Placements = None) -> Tensor:
        """This rank's shard, which shares its memory. Replicas are taken to be used alike, and count once.

        Where each makes only a part of the gradient, say so with a `Partial()` in `grad_placements`.
        """
        raise NotImplementedError

    def full_tensor(self, *, grad_placements: Placements = None) -> Tensor:
        """A copy of the whole tensor. Its gradient counts once, unless `grad_placements` says to sum the ranks'."""
        raise NotImplementedError

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Placements = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> "DTensor":
        """The same value, sharded in another way or held by another mesh. It is differentiable.

        The shards travel and stay in `forward_dtype`, and their gradients travel in `backward_dtype`. The result is
        complete when the call returns, with or without `async_op`.
        """
        raise NotImplementedError

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh whose ranks hold the shards."""
        return self._layout.mesh._base

    @property
    def placements(self) -> tuple[Placement, ...]:
        """A `Shard`, `Replicate` or `Partial` for each axis of the mesh."""
        if self._terms is not None and self._terms.describes(self):
            return self._terms.placements
        return to_placements(self._layout.timeless)

    @property
    def _local_tensor(self) -> Tensor:
        """Private in PyTorch too, but many scripts read it."""
        with torch.no_grad():
            return self.to_local()

    # Models ask for these all the time, so they skip the dispatch.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._layout.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return (self._lazy or self._local).dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        if self._layout.outside:
            return torch.device(self._layout.mesh.device_type)
        return (self._lazy or self._local).device

    def dim(self) -> int:
        return len(self._layout.shape)

    def size(self, dim: int | None = None) -> Any:
        return self._layout.shape if dim is None else self._layout.shape[dim]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        layout = self._layout
        grad = ", requires_grad=True" if self._local.requires_grad else ""
        return f"DTensor({described(self)}, placements={list(self.placements)}, {layout.mesh}{grad})"

    def __copy__(self) -> "DTensor":
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(self._attributes())
        return twin  # type: ignore[return-value]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DTensor":
        if not self.is_leaf:
            raise RuntimeError("Only leaf tensors support deepcopy. Use .detach().clone() for a computed one.")
        with torch.no_grad():
            plain: Any = self.detach()  # whose shard is that of its layout, whatever its reduce op was
            shard = self._local.detach() if self._layout.outside else plain.to_local()
        twin = memo[id(self)] = wrap(copy.deepcopy(shard, memo), self._layout)
        twin.requires_grad_(self.requires_grad)
        if self.requires_grad and self.grad is not None and not isinstance(self, torch.nn.Parameter):
            twin.grad = self.grad.detach().clone()
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def _attributes(self) -> dict[str, Any]:
        """What others have set on this tensor, such as the mark of a Parameter."""
        return {name: value for name, value in vars(self).items() if name not in DTensor.__annotations__}

    # The bodies of these four are in pickling.py and distributed_checkpoint.py.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def __create_chunk_list__(self) -> list[Any]:
        raise NotImplementedError

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        raise NotImplementedError

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Only calls that bypass __torch_function__ come here. Two are safe: reading a number, as torch.arange(t)
        # does, and the cast that changes nothing, which torch.as_tensor(t) makes in inference mode.
        if func is torch.ops.aten.to.device and args[1:] == (args[0].device, args[0].dtype):
            return args[0]
        if func is torch.ops.aten._local_scalar_dense.default:
            return args[0].full_tensor().item()
        raise ShardwiseError(
            f"A DTensor reached {func} by a route that shardwise cannot follow, such as torch.tensor(t), torch.func, "
            "TorchScript or a C++ extension. Pass t.full_tensor() or t.clone() instead, or use sw.local_map."
        )


def implements(function: Function) -> Function:
    """Makes `function` the body of the DTensor method of the same name, which keeps its signature and docstring."""
    name = function.__name__
    method = never_compiled(functools.wraps(getattr(DTensor, name))(function))
    setattr(DTensor, name, staticmethod(method) if isinstance(vars(DTensor)[name], staticmethod) else method)
    return function


BEFORE_FIRST: list[Callable[[], None]] = []
"""Run before the first DTensor is made, so that PyTorch is patched only in a process that has one."""


def _first_wrapper(*args: Any) -> DTensor:
    global _make
    for install in BEFORE_FIRST:
        install()
    _make = make_wrapper
    return _make(*args)


_make: Callable[..., DTensor] = _first_wrapper


def wrap(local: Tensor, layout: Layout) -> DTensor:
    """The DTensor whose shard is `local`, as it is: nothing is checked, and its gradient is not converted."""
    if forward_mode._current_level >= 0 and has_tangent(local):
        raise ShardwiseError(
            "Forward-mode gradients do not work on sharded tensors, since collectives would drop the tangents. Use "
            "torch.autograd.functional.jvp, which needs only backward."
        )
    if local.is_cpu:
        result = _make(DTensor, layout.shape, None, None, None, local.dtype)
    else:
        device = layout.mesh.device_type if layout.outside else local.device
        result = _make(DTensor, layout.shape, None, None, None, local.dtype, torch.strided, device)
    result._local = local
    result._layout = layout
    return result


def without_shard(layout: Layout, dtype: torch.dtype, device: torch.device) -> DTensor:
    result = _make(DTensor, layout.shape, None, None, None, dtype, torch.strided, device)
    result._layout = layout
    return result


def rebind(tensor: DTensor, local: Tensor, layout: Layout) -> None:
    """Makes `tensor` stand for another shard and layout, keeping its identity."""
    with without_interception():
        set_data(tensor, wrap(local, layout))
    tensor._local, tensor._layout, tensor._reduced = local, layout, None


def described(value: Tensor) -> str:
    """Reads like `float32[7/dp(4,3), 512/tp]`."""
    shape = value._layout if isinstance(value, DTensor) else list(value.shape)
    return f"{str(value.dtype).removeprefix('torch.')}{shape}"
