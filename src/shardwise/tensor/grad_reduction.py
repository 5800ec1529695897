"""The gradients of leaves, summed over replicas once, in buckets, when backward ends.

Autograd accumulates into the shard's `.grad`, which therefore holds only what has not been summed yet. What has been
summed rests in `Leaf.grad`. Keeping the two apart is what stops accumulation from summing anything twice.

The replicas must be summing the same leaves. A transport that compares calls is told which they are in the call's note.
On any other, a few numbers that tell the same are summed too. They stay on the host, so reading them stalls no GPU.
"""

import contextlib
import functools
import itertools
import operator
import weakref
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import collectives
from shardwise._torch.graphs import will_accumulate
from shardwise._torch.tensors import after_backward, bump_versions, current_backward, owns_storage
from shardwise.collectives.operands import buckets, check_tensor, dense, listed
from shardwise.errors import CollectiveError
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.gradients import common_axes, gradient_layout, inner_gradient, share
from shardwise.tensor.layout import Layout
from shardwise.transport.group import Finish, Group

_BUCKET_MB = 64  # bounds the staging memory of transports that need one flat buffer
_OWNER = "_shardwise_leaf"  # on a gradient's storage: the serial of the leaf that may write to it
_serials = itertools.count()
_serial_of, _name_of, _is_tracked = map(operator.attrgetter, ("serial", "name", "requires_grad"))
_SAME_PARAMETERS = (
    "Backward must reach the same parameters on every rank. If the model chooses layers by a random generator of its "
    "own, seed that alike on all ranks."
)


class Leaf:
    """A leaf's summed gradient. Its shard's hook owns it, so it lives for as long as the graph needs it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout.with_partial(())
        self.axes = layout.replicated
        self.serial = next(_serials)  # ranks make their leaves in one order, but may reach them in different ones
        self.total: Tensor | None = None  # the summed gradient, or only its shard until somebody asks for it
        self.held = False  # by `deferred`
        self.union = False  # whether the replicas may differ in whether they reach it
        self.postponed = False  # whether its hooks wait even longer than `deferred` does
        self.expected = False  # whether any replica had a gradient left to sum when the last step was tallied
        self.early: EarlySums | None = None  # which has taken its gradient so far
        self.queue: _Queue = layout.mesh._world.state.setdefault(_Queue, _Queue())
        self.queue.made[layout.mesh] += 1
        self.name = f"leaf {self.queue.made[layout.mesh]}"  # the same on all ranks
        self.gradient_hooks: dict[int, Callable[[Any], Any]] = OrderedDict()
        self.hooks: dict[int, Callable[[Any], None]] = OrderedDict()  # post-accumulate ones
        self.owner: Any = None  # the DTensor, once a hook needs it
        self.intercepts = False  # whether the shard has a hook that runs `gradient_hooks`
        self.common: bool | None = None  # whether what arrives is a share of one value; None unless `watch` was called

    @property
    def grad(self) -> DTensor | None:
        if self.total is not None and not isinstance(self.total, DTensor):
            self.total = wrap(self.total, self.layout)
        return self.total

    def watch(self, shard: Tensor) -> None:
        """From now on, a gradient that is known to be the same on all replicas is not summed.

        That is read before autograd accumulates, since whether it then keeps the tensor or a copy may differ by rank.
        """
        if self.common is None:
            self.common, held = False, weakref.ref(shard)

            def look(grad: Tensor | None) -> None:
                alone = grad is not None and getattr(held(), "grad", grad) is None and not self.gradient_hooks
                self.common = alone and {*common_axes(grad, self.layout)} == {*self.axes}  # type: ignore[arg-type]

            shard.register_hook(look)

    def arrived(self, shard: Tensor) -> None:
        if (grad := shard.grad) is None:
            return
        # Autograd may hand two leaves views of one gradient, as for a.view(-1) + b.view(-1). We write to each in place.
        if grad.layout is torch.strided and vars(grad.untyped_storage()).setdefault(_OWNER, self.serial) != self.serial:
            grad = shard.grad = grad.clone()
        if self.held:
            return
        if not self.axes or self.common:
            shard.grad = None
            self.add(grad / share(self.layout, self.axes) if self.axes else grad)
        elif self.hooks:
            _reduce_gradients({self: shard})
        else:
            return self.queue.add(self, shard)
        if self.hooks:
            self.run_hooks()

    def hooked(self, grad: Any) -> Any:
        """What the gradient hooks make of a true gradient. They may keep what they see, so the result is a copy."""
        for hook in list(self.gradient_hooks.values()):
            grad = grad if (changed := hook(grad)) is None else changed
        return grad.clone()

    def run_hooks(self) -> None:
        for hook in list(self.hooks.values()):
            hook(self.owner)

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
        self.early: dict[object, EarlySums] = {}  # by who started them
        self.backward = -1
        self.made: Counter[DeviceMesh] = Counter()

    def add(self, leaf: Leaf, shard: Tensor) -> None:
        self.waiting[leaf] = shard
        self.flush_after_backward()

    def flush_after_backward(self) -> None:
        if self.backward != current_backward():
            self.backward = current_backward()
            after_backward(self.flush)

    def flush(self) -> None:
        waiting, self.waiting, self.backward = self.waiting, {}, -1
        early, self.early = self.early, {}
        for sums in early.values():
            sums.conclude()
        _reduce_gradients(waiting)


def tracked(tensor: DTensor) -> DTensor:
    """Gives `tensor` back, ready to collect its gradient if it is a leaf that requires one."""
    shard = tensor._local
    if tensor._leaf is None and shard.requires_grad and shard.is_leaf:
        tensor._leaf = Leaf(tensor._layout)
        shard.register_post_accumulate_grad_hook(tensor._leaf.arrived)
    return tensor


def gradient_of(tensor: DTensor) -> DTensor | None:
    """The true gradient so far, as a partial sum if some of it has not been summed. It starts no call."""
    if tensor._leaf is not None and tensor._leaf.early is not None:
        tensor._leaf.early.settle(tensor._leaf)
    leaf, unreduced = tensor._leaf, tensor._local.grad
    if unreduced is None:
        return None if leaf is None else leaf.grad
    if leaf is not None and leaf.grad is not None:
        unreduced = tensor._local.grad = unreduced + inner_gradient(leaf.grad._local, leaf.layout, tensor._layout)
        leaf.total = None
    return wrap(unreduced, gradient_layout(tensor._layout))


class EarlySums:
    """Sums that start during backward, of the gradients so far. Whatever arrives afterwards is summed by `conclude`."""

    def __init__(self, shards: dict[Leaf, Tensor]) -> None:
        self._shards = shards
        self._finishes: list[Finish] = []
        self.grads: dict[Leaf, Tensor] = {}
        self.started: set[Leaf] = set()
        self.reached: set[Leaf] = set()  # by this rank; zeros stand in for the others

    def start(self, parameters: Iterable[DTensor]) -> None:
        """All replicas give the same parameters. One that still had a gradient at the last step's end is left out."""
        leaves = (each._leaf for each in parameters if each._leaf in self._shards)
        shards = {leaf: self._shards[leaf] for leaf in leaves if leaf.axes and not leaf.expected}
        for (mesh, axes, _), kind in _kinds(shards).items():
            if mesh._group(axes).size == 1:
                continue
            for leaf in kind:
                if leaf.early is not None:  # left by a backward that failed
                    leaf.early.settle(leaf)
            grads = _taken(kind)
            self.started |= kind.keys()
            self.reached |= grads.keys()
            for leaf, shard in kind.items():
                leaf.early = self
                grad = dense(check_tensor(grads.pop(leaf))) if leaf in grads else shard.new_zeros(shard.shape)
                self.grads[leaf] = grad if owns_storage(grad) else grad.clone()  # backward may still read that memory
            sent, note = [self.grads[leaf] for leaf in kind], _note(tuple(map(_name_of, kind)))
            for bucket in buckets([tensor.nbytes for tensor in sent], _BUCKET_MB):
                self._finishes.append(mesh._group(axes).start_all_reduce(sent[bucket], sent[bucket], note=note))

    def finish(self) -> None:
        finishes, self._finishes = self._finishes, []
        for finish in finishes:
            finish()

    def discard(self) -> None:
        self.finish()
        for leaf in self.started:
            self.drop(leaf)
        self.started, self.reached = set(), set()

    def settle(self, leaf: Leaf) -> None:
        """Gives `leaf` its sum, for a reader that cannot wait for backward to end."""
        self.finish()
        if leaf in self.reached:
            leaf.add(self.drop(leaf))  # type: ignore[arg-type]

    def drop(self, leaf: Leaf) -> Tensor | None:
        leaf.early = None
        return self.grads.pop(leaf, None)

    def conclude(self, union: bool = False) -> None:
        self.finish()
        for (mesh, axes, _), kind in _kinds(self._shards).items():
            may_differ = union or not self.started.isdisjoint(kind)
            if axes and not next(iter(kind)).layout.outside and (may_differ or not mesh._group(axes).compares_calls):
                _reduce_with_tally(kind, mesh._group(axes), union, self)
            else:
                _reduce_gradients(kind)


def sum_early(owner: object, chosen: Sequence[DTensor], parameters: Callable[[], Iterable[DTensor]]) -> None:
    """In a backward outside `deferred`, starts the sums of `chosen`, which are among the owner's `parameters`."""
    if torch.is_grad_enabled() or not any(_waits(each) and will_accumulate(each._local) for each in chosen):
        return
    queue = next(filter(_waits, chosen))._leaf.queue
    if owner not in queue.early:
        queue.early[owner] = EarlySums({each._leaf: each._local for each in parameters() if _waits(each)})
    queue.flush_after_backward()
    queue.early[owner].start(each for each in chosen if _waits(each))


def _waits(tensor: DTensor) -> bool:
    """Whether its gradient is summed when backward ends, and nobody sees it before."""
    leaf = tensor._leaf
    if leaf is None or not tensor._local.requires_grad:
        return False
    return bool(leaf.axes) and leaf.common is None and not (leaf.held or leaf.hooks or leaf.gradient_hooks)


@contextlib.contextmanager
def deferred(parameters: Iterable[DTensor], union: bool = False) -> Iterator[EarlySums]:
    """Lets several backward passes accumulate on this rank, and sums the parameters' gradients once, at the end.

    With `union`, the replicas may reach different parameters: one that missed a parameter adds zeros to it.
    """
    free = [each for each in parameters if (leaf := tracked(each)._leaf) is not None and not leaf.held]
    shards = {each._leaf: each._local for each in free}
    with as_one_backward(each for each in free if each._leaf.gradient_hooks or each._leaf.hooks):
        for leaf in shards:
            leaf.held, leaf.union = True, union
        early = EarlySums(shards)
        try:
            yield early
        finally:
            for leaf in shards:
                leaf.held = leaf.union = False
        early.conclude(union)


@contextlib.contextmanager
def as_one_backward(parameters: Iterable[DTensor]) -> Iterator[None]:
    """Meanwhile `.grad` holds only what is new, and no hook runs. A failure restores the earlier gradients.

    At the end the gradient hooks see what is new, the earlier gradients are added, and the post-accumulate hooks run.
    """
    free = [each for each in parameters if (leaf := tracked(each)._leaf) is not None and not leaf.postponed]
    earlier = [gradient_of(each) for each in free]
    for each in free:
        each._leaf.postponed, each._leaf.total, each._local.grad = True, None, None
    try:
        yield
        reached = [each for each in reversed(free) if each._leaf.total is not None]
        with torch.no_grad():
            for each in reached:
                if each._leaf.gradient_hooks:
                    each.grad = each._leaf.hooked(each.grad)
    except BaseException:
        for each, gradient in zip(free, earlier, strict=True):
            each.grad, each._leaf.expected = gradient, False  # the ranks may have got unequally far
        raise
    finally:
        for each in free:
            each._leaf.postponed = False
    with torch.no_grad():
        for each, gradient in zip(free, earlier, strict=True):
            if gradient is not None:
                each.grad = gradient if each.grad is None else gradient.add_(each.grad)
        for each in reached:
            each._leaf.run_hooks()


def _kinds(shards: dict[Leaf, Tensor]) -> dict[tuple[Any, ...], dict[Leaf, Tensor]]:
    kinds: dict[tuple[Any, ...], dict[Leaf, Tensor]] = {}
    for leaf in sorted(shards, key=_serial_of):
        kinds.setdefault((leaf.layout.mesh, leaf.axes, shards[leaf].device), {})[leaf] = shards[leaf]
    return kinds


def _taken(shards: dict[Leaf, Tensor]) -> dict[Leaf, Tensor]:
    grads = {}
    for leaf, shard in shards.items():
        if (grad := shard.grad) is not None:
            grads[leaf], shard.grad = grad, None
    return grads


def _reduce_gradients(shards: dict[Leaf, Tensor]) -> None:
    for (mesh, axes, _), grads in _kinds(_taken(shards)).items():
        summed = list(grads.values())
        if axes and not summed[0].is_meta:
            summed = _summed(summed, tuple(map(_name_of, grads)), mesh._group(axes))
        for leaf, grad in zip(grads, summed, strict=True):
            leaf.add(grad)


def _summed(grads: list[Tensor], names: tuple[str, ...], group: Group) -> list[Tensor]:
    differentiable = any(map(_is_tracked, grads))
    if group.compares_calls and not differentiable:
        _all_reduce(grads, group, _note(names))
        return grads
    own = stamp(names)
    total = own.clone()
    _all_reduce_beside([] if differentiable else grads, total, group)
    check_stamps(total, own, group)
    if not differentiable:
        return grads
    with torch.enable_grad():
        return collectives.all_reduce(grads, group=group, bucket_mb=_BUCKET_MB)


@functools.lru_cache(256)
def _note(names: tuple[str, ...]) -> str:
    return f"gradients {zlib.crc32(repr(names).encode()):08x}, the first of {names[0]}"


def stamp(names: Sequence[Any]) -> Tensor:
    """A hash and its square. Their sums over some ranks are multiples of them only if all have the same hash."""
    code = zlib.crc32(repr(names).encode()) >> 8
    return torch.tensor([code, code * code], dtype=torch.int64, device="cpu")


def check_stamps(total: Tensor, own: Tensor, group: Group) -> None:
    if not torch.equal(total, own * group.size):
        raise CollectiveError(f"Ranks {list(group.ranks)} have gradients of different parameters. {_SAME_PARAMETERS}")


def _reduce_with_tally(shards: dict[Leaf, Tensor], group: Group, union: bool, early: EarlySums) -> None:
    """Sums the leaves that the last step reached, with a count of who reached each leaf now, and then any others.

    So the replicas make the same calls whatever they reached, and only one if that is what they reached before.
    """
    grads = _taken(shards)

    def filled(leaves: Iterable[Leaf]) -> list[Tensor]:
        grads.update({leaf: torch.zeros_like(shards[leaf]) for leaf in leaves if leaf not in grads})
        return [grads[leaf] for leaf in leaves]

    rows = [[leaf in grads for leaf in shards], [leaf in grads or leaf in early.reached for leaf in shards]]
    tally = torch.tensor(rows, dtype=torch.int32, device="cpu")
    _all_reduce_beside(filled([leaf for leaf in shards if leaf.expected]), tally, group)
    left, counts = (dict(zip(shards, row, strict=True)) for row in tally.tolist())
    if not union and (odd := next((leaf for leaf, count in counts.items() if 0 < count < group.size), None)):
        raise CollectiveError(
            f"Only {counts[odd]} of the ranks {list(group.ranks)} have a gradient of {odd.name}. {_SAME_PARAMETERS}"
        )
    _all_reduce(filled([leaf for leaf in shards if left[leaf] and not leaf.expected]), group)
    for leaf in shards:
        leaf.expected = left[leaf] > 0
        if (summed := early.drop(leaf)) is not None and counts[leaf]:
            leaf.add(summed)
        if left[leaf]:
            leaf.add(grads[leaf])


def _all_reduce_beside(grads: list[Tensor], numbers: Tensor, group: Group) -> None:
    """`numbers` are on the host, and travel with the gradients if those are too."""
    for tensors in [[*grads, numbers]] if all(grad.is_cpu for grad in grads) else [grads, [numbers]]:
        _all_reduce(tensors, group)


def _all_reduce(tensors: list[Tensor], group: Group, note: str | None = None) -> None:
    try:
        if not (len(tensors) == 1 and group.repeat((_all_reduce, note), tensors[0], tensors[0])):
            _all_reduce_anew(tensors, group, note)
    except CollectiveError as error:
        error.add_note(f"This was the sum of the replicas' gradients. {_SAME_PARAMETERS}")
        raise
    bump_versions(tensors)


def _all_reduce_anew(tensors: list[Tensor], group: Group, note: str | None) -> None:
    sent = [dense(tensor) for tensor in listed(tensors)]
    for bucket in buckets([tensor.nbytes for tensor in sent], _BUCKET_MB):
        group.all_reduce(part := sent[bucket], part, note=note)
    if len(sent) == 1:
        group.remember((_all_reduce, note), sent[0], sent[0])
    for tensor, summed in zip(tensors, sent, strict=True):
        if summed is not tensor:
            tensor.copy_(summed)
