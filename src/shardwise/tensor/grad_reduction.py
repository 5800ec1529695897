"""The gradients of leaves, summed over replicas once, in buckets, when backward ends.

Autograd accumulates into the shard's `.grad`, which therefore holds only what has not been summed yet. What has been
summed rests in `Leaf.grad`. Keeping the two apart is what stops accumulation from summing anything twice.
"""

import contextlib
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from shardwise import collectives
from shardwise._torch.tensors import after_backward, current_backward
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.gradients import gradient_layout, inner_gradient
from shardwise.tensor.layout import Layout

_BUCKET_MB = 64  # bounds the staging memory of transports that need one flat buffer
_OWNER = "_shardwise_leaf"  # on a gradient's storage: the serial of the leaf that may write to it
_serials = itertools.count()
_serial_of = operator.attrgetter("serial")


class Leaf:
    """A leaf's summed gradient. Its shard's hook owns it, so it lives for as long as the graph needs it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout.with_partial(())
        self.axes = layout.replicated
        self.serial = next(_serials)  # ranks make their leaves in one order, but may reach them in different ones
        self.total: Tensor | None = None  # the summed gradient, or only its shard until somebody asks for it
        self.held = False
        self.queue: _Queue = layout.mesh._world.state.setdefault(_Queue, _Queue())
        self.hooks: OrderedDict[int, Callable[[], None]] = OrderedDict()

    @property
    def grad(self) -> DTensor | None:
        if self.total is not None and not isinstance(self.total, DTensor):
            self.total = wrap(self.total, self.layout)
        return self.total

    def arrived(self, shard: Tensor) -> None:
        if (grad := shard.grad) is None:
            return
        # Autograd may hand two leaves views of one gradient, as for a.view(-1) + b.view(-1). We write to each in place.
        if grad.layout is torch.strided and vars(grad.untyped_storage()).setdefault(_OWNER, self.serial) != self.serial:
            grad = shard.grad = grad.clone()
        if self.held:
            return
        if not self.axes:
            shard.grad = None
            self.add(grad)
        elif self.hooks:
            _reduce_gradients({self: shard})
        else:
            self.queue.add(self, shard)
        for hook in list(self.hooks.values()):
            hook()

    def add(self, grad: Tensor) -> None:
        if self.total is None:
            self.total = grad
            return
        earlier = self.total._local if isinstance(self.total, DTensor) else self.total
        with torch.set_grad_enabled(grad.requires_grad):
            if grad.requires_grad:
                self.total = earlier + grad
            else:
                earlier.add_(grad)


class _Queue:
    """One rank's leaves that wait for backward to end."""

    def __init__(self) -> None:
        self.waiting: dict[Leaf, Tensor] = {}
        self.backward = -1

    def add(self, leaf: Leaf, shard: Tensor) -> None:
        self.waiting[leaf] = shard
        if self.backward != current_backward():
            self.backward = current_backward()
            after_backward(self.flush)

    def flush(self) -> None:
        waiting, self.waiting, self.backward = self.waiting, {}, -1
        _reduce_gradients(waiting)


def tracked(tensor: DTensor) -> DTensor:
    """Gives `tensor` back, ready to collect its gradient if it is a leaf that requires one."""
    shard = tensor._local
    if tensor._leaf is None and shard.requires_grad and shard.is_leaf:
        tensor._leaf = Leaf(tensor._layout)
        shard.register_post_accumulate_grad_hook(tensor._leaf.arrived)
    return tensor


def gradient_of(tensor: DTensor) -> DTensor | None:
    """The true gradient so far, as a partial sum if some of it has not been summed. It never communicates."""
    leaf, unreduced = tensor._leaf, tensor._local.grad
    if unreduced is None:
        return None if leaf is None else leaf.grad
    if leaf is not None and leaf.grad is not None:
        unreduced = tensor._local.grad = unreduced + inner_gradient(leaf.grad._local, leaf.layout, tensor._layout)
        leaf.total = None
    return wrap(unreduced, gradient_layout(tensor._layout))


@contextlib.contextmanager
def deferred(parameters: Iterable[DTensor]) -> Iterator[None]:
    """Lets several backward passes accumulate on this rank, and sums the parameters' gradients once, at the end."""
    shards = {leaf: each._local for each in parameters if (leaf := tracked(each)._leaf) is not None and not leaf.held}
    for leaf in shards:
        leaf.held = True
    try:
        yield
    finally:
        for leaf in shards:
            leaf.held = False
    reached = [leaf for leaf, shard in shards.items() if shard.grad is not None]
    _reduce_gradients(shards)
    for hook in [hook for leaf in reached for hook in leaf.hooks.values()]:
        hook()


def _reduce_gradients(shards: dict[Leaf, Tensor]) -> None:
    kinds: dict[tuple, dict[Leaf, Tensor]] = {}
    for leaf in sorted(shards, key=_serial_of):
        grad, shards[leaf].grad = shards[leaf].grad, None
        if grad is not None:
            kinds.setdefault((leaf.layout.mesh, leaf.axes, grad.device), {})[leaf] = grad
    for (mesh, axes, _), grads in kinds.items():
        for leaf, grad in zip(grads, _summed(list(grads.values()), mesh, axes), strict=True):
            leaf.add(grad)


def _summed(grads: list[Tensor], mesh: DeviceMesh, axes: tuple[int, ...]) -> list[Tensor]:
    if not axes or grads[0].is_meta:
        return grads
    group = mesh._group(axes)
    if len(grads) == 1 and not grads[0].requires_grad:
        return [collectives.all_reduce(grads[0], group=group, out=grads[0])]
    in_place = not any(grad.requires_grad for grad in grads)
    with torch.set_grad_enabled(not in_place):
        return collectives.all_reduce(grads, group=group, out=grads if in_place else None, bucket_mb=_BUCKET_MB)
