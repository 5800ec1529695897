"""What happens to an op that has no rule for its operands: they are gathered, and every rank runs the whole op."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from shardwise._torch.tensors import shares_storage, version
from shardwise.errors import FallbackWarning
from shardwise.tensor.aliasing import Mirror, viewed
from shardwise.tensor.dtensor import DTensor, described, wrap
from shardwise.tensor.grad_reduction import tracked
from shardwise.tensor.gradients import leave
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import mesh_of, shard_of
from shardwise.tensor.redistribute import move

IN_PLACE_OPERATORS = "iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_WRITING_METHODS = frozenset(f"__{name}__" for name in ("setitem", *IN_PLACE_OPERATORS.split()))


def name_of(func: Callable[..., Any]) -> str:
    """The name that the user wrote, without its module."""
    name = getattr(func, "__name__", None) or repr(func)
    return getattr(func, "__self__").__name__ if name in ("__get__", "__set__") else name  # noqa: B009


def written(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call writes to, going by PyTorch's naming."""
    name = name_of(func).partition(".")[0]
    in_place = name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    first = args[0] if args else next(iter(kwargs.values()), None)
    return tree_leaves([first if in_place else [], kwargs.get("out", [])])


def fallback(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives the right answer for any op, and warns once if that took a gather."""
    sharded = [each for each in tree_leaves((args, kwargs)) if isinstance(each, DTensor)]
    if any(each._layout.timeless.axes(*range(each.ndim)) for each in sharded):
        warned = sharded[0]._layout.mesh._world.state.setdefault(FallbackWarning, set())
        if func not in warned:
            warnings.warn(
                f"{name_of(func)} has no rule for {', '.join(map(described, sharded))}, so its operands were gathered. "
                "The result is right. To keep the work sharded, use sw.register_rule or sw.local_map.",
                FallbackWarning,
                stacklevel=user_level(),
            )
            warned.add(func)
    return gathered(func, *args, **kwargs)


def gathered(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `func` on the whole operands. Writes reach the operands, and views of them stay views."""
    values, structure = tree_flatten((args, kwargs))
    mesh = mesh_of(values)
    targets = set(map(id, written(func, args, kwargs)))
    operands = {id(value): value for value in values if isinstance(value, Tensor)}
    wholes = {key: _Whole(value, Layout(mesh, value.shape), key in targets) for key, value in operands.items()}
    args, kwargs = tree_unflatten(
        [wholes[id(each)].shard if id(each) in wholes else each for each in values], structure
    )
    result = func(*args, **kwargs)
    for whole in wholes.values():
        if whole.was_written():
            whole.write_back()

    def wrapped(output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        if output.layout != torch.strided:
            return leave(output, Layout(mesh, output.shape))  # a sparse tensor has no shards, so it is a plain one
        layout = Layout(mesh, output.shape).like(output)
        for whole in wholes.values():
            if output is whole.shard:
                return whole.operand
            if isinstance(whole.operand, DTensor) and shares_storage(output, whole.shard):
                return viewed(whole.as_view(), output, layout)
        return tracked(wrap(output, layout))

    if isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
        return tree_map(wrapped, result)
    return result


class _Whole:
    """One operand of a gathered call."""

    def __init__(self, operand: Tensor, layout: Layout, is_target: bool) -> None:
        self.operand, self.layout, self.is_target = operand, layout, is_target
        self.view: DTensor | None = None
        shard = shard_of(operand, layout)
        self.own = operand._local if isinstance(operand, DTensor) else operand
        # A plain target may take on a gradient, which has to leave the ranks' convention on the way back.
        if shard is not self.own or (is_target and shard is operand and torch.is_grad_enabled()):
            strides = operand._layout.dense.strides if isinstance(operand, DTensor) else None
            if strides:
                shard = shard.new_empty_strided(shard.shape, strides).copy_(shard)
            elif not isinstance(operand, DTensor) or operand._layout.partial or shares_storage(shard, self.own):
                shard = shard.clone()  # the op may write to it
        self.shard, self.version = shard, version(shard)
        # Kernels update running statistics without a new version, and inference tensors have no versions.
        doubtful = self.version is None or (shard.ndim == 1 and not shard.requires_grad)
        comparable = shard is not self.own and shard.layout == torch.strided and not layout.outside
        self.before = shard.detach().clone() if doubtful and comparable and not is_target else None

    def was_written(self) -> bool:
        shard, before = self.shard, self.before
        if self.is_target or version(shard) != self.version:
            return True
        return before is not None and not torch.allclose(shard, before, rtol=0, atol=0, equal_nan=True)

    def write_back(self) -> None:
        operand, shard = self.operand, self.shard
        if shard is self.own and (not isinstance(operand, DTensor) or shard.shape == operand.shape):
            return
        if shard.shape != operand.shape and not isinstance(operand, DTensor):
            operand.resize_(shard.shape)
        elif shard.shape != operand.shape:
            raise RuntimeError("A sharded tensor cannot be resized in place. Use the op's out-of-place form.")
        if isinstance(operand, DTensor):
            operand._local.copy_(move(shard, self.layout, operand._layout))
        elif not self.layout.outside:
            operand.copy_(leave(shard, self.layout))

    def as_view(self) -> DTensor:
        operand = self.operand
        assert isinstance(operand, DTensor)
        if self.shard is self.own:
            return operand
        if self.view is None:
            self.view = wrap(self.shard, self.layout)
            self.view._mirror = Mirror(operand, self.shard, self.layout)
        return self.view


def user_level() -> int:
    """The `stacklevel`, for the caller, of the first frame outside shardwise and torch."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("shardwise", "torch"):
        frame, level = frame.f_back, level + 1
    return level
