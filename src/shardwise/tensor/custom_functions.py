"""Runs custom autograd Functions on sharded tensors.

Autograd would attach such a Function to the wrappers, which have no graph, and its gradient would be lost. So a twin
Function runs on the shards instead, and shows the user's forward and backward DTensors and true gradients.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from shardwise._torch import patches, tensors
from shardwise.errors import ShardwiseError
from shardwise.tensor.dtensor import BEFORE_FIRST, DTensor, wrap
from shardwise.tensor.gradients import gradient_layout, inner_gradient
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import lifted
from shardwise.tensor.watching import active_watch

Layouts = Sequence[Layout | None]


def install() -> None:
    for cls in patches.intercept_functions(_apply):
        _guard(cls)
    patches.allow_foreach(DTensor)
    patches.track_checkpoint_inputs(DTensor, lambda tensor: tensor._local.requires_grad_())


BEFORE_FIRST.append(install)


def _guard(cls: Any) -> None:
    """For a Function that can still be applied without being intercepted. The twin calls the unguarded forward."""
    forward = _unguarded(cls)

    @functools.wraps(forward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, DTensor) and arg.requires_grad for arg in (*args, *kwargs.values())):
            raise ShardwiseError(
                f"{cls.__name__}.apply was stored before the first DTensor existed, so its gradient would be lost. "
                f"Write {cls.__name__}.apply(...) where it is called."
            )
        return forward(*args, **kwargs)

    vars(guarded)["unguarded"] = forward
    cls.forward = staticmethod(guarded)


def _unguarded(cls: Any) -> Callable[..., Any]:
    return getattr(cls.forward, "unguarded", cls.forward)


def shown_gradient(grad: Tensor | None, owner: Layout | None) -> Tensor | None:
    """The true gradient, from the one that autograd holds for a tensor in `owner` (None for a plain tensor)."""
    if grad is None or owner is None:
        return grad
    watch = active_watch()
    return wrap(grad, gradient_layout(owner if watch is None else watch.gradient_owner(owner)))


def taken_gradient(grad: Any, owner: Layout | None) -> Any:
    """The reverse of `shown_gradient`, for a gradient that the user gives in any layout."""
    if not isinstance(grad, Tensor):
        return grad
    if owner is None and isinstance(grad, DTensor):
        return None if grad._layout.outside else grad.full_tensor()
    if owner is None:
        return grad
    grad = grad if grad.shape == owner.shape else grad.sum_to_size(owner.shape)
    if (watch := active_watch()) is not None:
        owner = watch.gradient_owner(owner)
        grad = watch.taken_gradient(grad, owner)
    grad = lifted(grad, owner.mesh)
    if grad._mirror is not None:
        grad._mirror.refresh()
    return inner_gradient(grad._local, grad._layout, owner)


@tensors.never_compiled
def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if (watch := active_watch()) is not None:
        watch.before_custom_function((args, kwargs))
    if DTensor not in map(type, (*args, *kwargs.values())) and cls is not CheckpointFunction:
        result = patches.function_apply(cls, *args, **kwargs)
        if DTensor in map(type, _as_tuple(result)) and torch.is_grad_enabled() and any(map(_is_tracked, args)):
            raise ShardwiseError(
                f"{cls.__name__} took only plain tensors but returned a DTensor, so its gradient would be lost. "
                "Pass the DTensors that it uses as arguments of apply."
            )
        return result
    if kwargs or tensors.has_setup_context(cls):
        args = _by_position(cls, args, kwargs)
    for arg in args:
        if isinstance(arg, DTensor) and arg._mirror is not None:
            arg._mirror.refresh()
    outputs: list[Layout | None] = []
    result = patches.function_apply(_twin(cls), *_shards(args), (_layouts(args), outputs))
    inputs = {id(arg._local): arg for arg in args if isinstance(arg, DTensor)}  # a dirty input comes back as itself
    wrapped = [
        inputs.get(id(each._local), each) if isinstance(each, DTensor) else each
        for each in _wrapped(_as_tuple(result), outputs)
    ]
    return tuple(wrapped) if isinstance(result, tuple) else wrapped[0]


def _by_position(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    context = () if tensors.has_setup_context(cls) else (None,)
    bound = inspect.signature(cls.forward).bind(*context, *args, **kwargs)
    if not context:
        bound.apply_defaults()  # setup_context sees them too
    if bound.kwargs:
        raise TypeError(f"{cls.__name__}.apply cannot place {list(bound.kwargs)}. Give the arguments by position.")
    return bound.args[len(context) :]


def _twin(cls: Any) -> Any:
    """It is kept on the class, and so goes with one that was defined inside a forward."""
    if "_shardwise_twin" not in vars(cls):
        cls._shardwise_twin = _new_twin(cls)
    return cls._shardwise_twin


def _new_twin(cls: Any) -> Any:
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.sharded_inputs, ctx.sharded_outputs = args[-1]
        ctx.needs_input_grad = ctx.needs_input_grad[:-1]
        inputs = _wrapped(args[:-1], ctx.sharded_inputs)
        ctx.sharded_edges = _layouts([each for each in inputs if isinstance(each, Tensor)])
        if tensors.has_setup_context(cls):
            result = _unguarded(cls)(*inputs)
            cls.setup_context(ctx, inputs, result)
        else:
            result = _unguarded(cls)(ctx, *inputs)
        ctx.sharded_outputs.extend(_layouts(_as_tuple(result)))
        return _shards(result) if isinstance(result, tuple) else _shards([result])[0]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        method = cls.vjp if cls.backward is torch.autograd.Function.backward else cls.backward
        result = _as_tuple(method(ctx, *map(shown_gradient, grads, ctx.sharded_outputs)))
        needed = [grad if wanted else None for grad, wanted in zip(result, ctx.needs_input_grad, strict=False)]
        return *map(taken_gradient, needed, ctx.sharded_inputs), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    twin = type(cls.__name__, (torch.autograd.Function,), methods)
    patches.extend_context(twin, {name: member for name, member in vars(_Context).items() if not name.startswith("__")})
    return twin


_Node: Any = torch.autograd.function.BackwardCFunction


class _Context:
    """What a twin's `ctx` does differently: it takes and shows DTensors, and gives autograd their shards."""

    def save_for_backward(self: Any, *saved: Tensor) -> None:
        self.sharded_saved = _layouts(saved)
        _Node.save_for_backward(self, *_shards(saved))

    @property
    def saved_tensors(self: Any) -> tuple[Any, ...]:
        return _wrapped(_Node.saved_tensors.__get__(self), getattr(self, "sharded_saved", ()))

    def mark_dirty(self: Any, *dirty: Tensor) -> None:
        _Node.mark_dirty(self, *_shards(dirty))

    def mark_non_differentiable(self: Any, *constant: Tensor) -> None:
        _Node.mark_non_differentiable(self, *_shards(constant))

    def register_hook(self: Any, hook: Callable[..., Any]) -> Any:
        """A module's backward hooks are set on such a node."""
        edges, outputs = self.sharded_edges, self.sharded_outputs

        def on_shards(grad_inputs: Sequence[Any], grad_outputs: Sequence[Any]) -> Any:
            shown = tuple(map(shown_gradient, grad_inputs, edges)), tuple(map(shown_gradient, grad_outputs, outputs))
            result = hook(*shown)
            return None if result is None else tuple(map(taken_gradient, result, edges))

        return _Node.register_hook(self, on_shards)


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _layouts(values: Sequence[Any]) -> Layouts:
    return [value._layout if isinstance(value, DTensor) else None for value in values]


def _shards(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value._local if isinstance(value, DTensor) else value for value in values)


def _wrapped(values: Sequence[Any], layouts: Layouts) -> tuple[Any, ...]:
    return tuple(
        value if layout is None else wrap(value, layout) for value, layout in zip(values, layouts, strict=True)
    )
