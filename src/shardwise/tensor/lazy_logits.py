"""Puts a head's product off until it is known what the logits are for.

Lazy logits are a DTensor without a shard. Views of their rows, casts and functions of each element stay lazy, and
cross-entropy takes them as they are. Whatever else reads the shard computes it, which never communicates.
"""

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardwise._torch.products import private_alias
from shardwise._torch.saving import active_saving_hooks, write_count
from shardwise._torch.tensors import storage_address
from shardwise.errors import ShardwiseError
from shardwise.tensor import stand_ins
from shardwise.tensor.dtensor import DTensor, without_shard
from shardwise.tensor.layout import Layout

FEWEST_CLASSES = 512
"""Smaller heads cost less than the Python that would save their work."""

_FEWEST_LOGITS = 1 << 20  # on a rank, in one microbatch; likewise

BORROWING: set["weakref.ref[Product]"] = set()
"""The products that wait with a weight that is not their own. While it is empty, the dispatch need not look."""

Function = Callable[[Tensor], Tensor]
_scope = threading.local()


class Step(NamedTuple):
    """How one lazy tensor is made from an earlier one."""

    source: int
    function: Function
    of_rows: bool  # it only moves rows, and so works on the hidden states too; or else it works on each element
    dim: int  # of the classes
    like: Tensor  # a meta tensor with the shard's shape, strides and dtype
    owner: "weakref.ref[DTensor]"


class Product:
    """`linear(hidden, weight, bias)` on this rank's shards, and all that has been made of it so far."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.steps: list[Step] = []
        self.stand_ins: dict[int, Tensor] = {}  # by step, for those that lead to a fused loss
        self.is_computed = self.was_fused = self.weight_is_copy = False
        self.hooks: list[Callable[[Any], None]] = []  # run when backward reaches the product
        self.modes, self._saving = _modes(), active_saving_hooks()
        self.writes = write_count(weight)

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Meanwhile autograd acts as it did when the model called for the product."""
        if write_count(self.weight) != self.writes:
            raise ShardwiseError(
                "A layer's weight was changed through .to_local() between the layer's call and the first use of its "
                "result. Write to the weight itself, or do so after that use."
            )
        saving = self._saving or (active_saving_hooks() and (Tensor.detach, _same))
        with (
            torch.inference_mode(self.modes[1]),
            torch.set_grad_enabled(self.modes[0]),
            torch.autocast(self.hidden.device.type, enabled=False),
            saved_tensors_hooks(*saving) if saving else contextlib.nullcontext(),
        ):
            yield

    def entered_by(self, result: Tensor) -> None:
        for hook in self.hooks if result.requires_grad else ():
            result.grad_fn.register_prehook(hook)  # type: ignore[union-attr]

    def compute(self) -> None:
        """All at once, so that views share their memory, and a write to one reaches no other."""
        BORROWING.discard(weakref.ref(self))
        with self.as_it_was():
            operands = self.hidden, self.bias, self.weight
            shards = [self.stand_ins[0] if self.stand_ins else self._linear(*operands)]
            if self.stand_ins:
                stand_ins.fill_product(shards[0], self._linear, *operands)
            for place, step in enumerate(self.steps[1:], 1):
                if place in self.stand_ins:
                    stand_ins.fill_step(self.stand_ins[place], step.function, shards[step.source], step.of_rows)
                shards.append(self.stand_ins[place] if place in self.stand_ins else step.function(shards[step.source]))
        self.is_computed = True
        shown = collections.defaultdict(list)
        for place, (step, shard) in enumerate(zip(self.steps, shards, strict=True)):
            if (owner := step.owner()) is not None:
                owner._local, owner._lazy = shard, None
                if place in self.stand_ins:
                    shown[storage_address(shard)].append(shard)
        for aliases in shown.values():
            if len(aliases) > 1:
                stand_ins.tie(aliases)

    def _linear(self, hidden: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden, weight, bias)
        self.entered_by(logits)
        return logits

    def outlast_the_step(self) -> None:
        """The optimizer may change the weight before the logits are used. A copy of it is quicker than the product."""
        if not self.weight_is_copy and not self.is_computed and self.is_wanted():
            with self.as_it_was():
                self.weight = self.weight.clone()
            self.writes = write_count(self.weight)

    def is_wanted(self) -> bool:
        return any(step.owner() is not None for step in self.steps)

    def add(self, layout: Layout, source: int, function: Function, of_rows: bool, dim: int, like: Tensor) -> DTensor:
        result = without_shard(layout, like.dtype, self.hidden.device)
        result._lazy = Lazy(self, len(self.steps), like.dtype, self.hidden.device)
        self.steps.append(Step(source, function, of_rows, dim, like, weakref.ref(result)))
        return result


class Lazy(NamedTuple):
    """What a DTensor has in place of its shard. Each method that makes another gives None where that cannot wait."""

    product: Product
    place: int
    dtype: torch.dtype
    device: torch.device

    @property
    def step(self) -> Step:
        return self.product.steps[self.place]

    @property
    def may_wait(self) -> bool:
        return _modes() == self.product.modes and nobody_counts_saved()

    def compute(self) -> None:
        self.product.compute()

    def with_rows(self, function: Function, layout: Layout, dim: int | None = None) -> DTensor | None:
        """After a view or a copy that keeps each row whole, and leaves the classes in `dim`."""
        if not self.may_wait:
            return None
        dim = self.step.dim if dim is None else dim
        return self.product.add(layout, self.place, function, True, dim, function(self.step.like))

    def rearranged(self, function: Function, layout: Layout) -> DTensor | None:
        marks = [2 if dim == self.step.dim else 1 for dim in range(self.step.like.ndim)]
        return self.with_rows(function, layout, function(torch.empty(marks, device="meta")).shape.index(2))

    def sliced(self, index: tuple[Any, ...], old: Layout, new: Layout) -> DTensor | None:
        dim = self.step.dim
        if not all(type(each) is slice for each in index) or old.shape[dim] != new.shape[dim]:
            return None
        index = tuple(slice(None) if place == dim else each for place, each in enumerate(index))
        return self.with_rows(lambda shard: shard[index], new) if old.shardings[dim] == new.shardings[dim] else None

    def reshaped(self, old: Layout, new: Layout, copies: bool) -> DTensor | None:
        if not new.shape or (old.shape[-1], old.shardings[-1]) != (new.shape[-1], new.shardings[-1]):
            return None
        if self.step.dim != len(old.shape) - 1 or not (copies or self.step.like.is_contiguous()):
            return None
        rows = new.local_shape[:-1]

        def function(shard: Tensor) -> Tensor:
            shard = shard.clone(memory_format=torch.contiguous_format) if copies else shard
            return shard.reshape(*rows, shard.shape[-1])

        return self.with_rows(function, new, len(rows))

    def with_elements(self, function: Function, layout: Layout, dtype: torch.dtype) -> DTensor | None:
        """After a function of each element alone, which gives `dtype`."""
        if not (dtype.is_floating_point and self.may_wait):
            return None
        like = torch.empty_like(self.step.like, dtype=dtype)
        return self.product.add(layout, self.place, function, False, self.step.dim, like)

    def factors(self) -> tuple[Tensor, list[Function]]:
        """The hidden states as a matrix with the rows in these logits' order, and what is done to each logit."""
        hidden, chain = self.product.hidden, [self.product.steps[place] for place in self._path()]
        for step in chain:
            hidden = step.function(hidden) if step.of_rows else hidden
        return as_rows(hidden, self.step.dim), [step.function for step in chain if not step.of_rows]

    def stand_ins(self) -> list[Tensor]:
        """New ones, from the product to these logits; or none, if no gradient is wanted."""
        product = self.product
        last = stand_ins.stand_in(product.steps[0].like, product.hidden, product.bias, product.weight)
        if last.requires_grad:
            product.stand_ins[0] = last
            for place in self._path():
                product.stand_ins[place] = last = stand_ins.stand_in(product.steps[place].like, last)
        return list(product.stand_ins.values())

    def _path(self) -> list[int]:
        """The steps that lead here from the product."""
        path, place = [], self.place
        while place:
            path.append(place)
            place = self.product.steps[place].source
        return path[::-1]


def as_rows(tensor: Tensor, dim: int) -> Tensor:
    moved = tensor.movedim(dim, -1)
    return moved.reshape(moved.shape[:-1].numel(), moved.shape[-1])


@contextlib.contextmanager
def lazy_heads(shapes: Collection[tuple[int, ...]], outlast: bool) -> Iterator[None]:
    """Meanwhile, this rank's products with matrices of these shapes, classes by width, are put off.

    With `outlast`, the logits are likely to be kept beyond that, and with them a copy of the weight.
    """
    outer, made = getattr(_scope, "current", None), weakref.WeakSet[Product]()
    _scope.current = shapes, made, outlast
    try:
        yield
    finally:
        _scope.current = outer
        for product in list(made):
            BORROWING.discard(weakref.ref(product))
            product.outlast_the_step()


def is_head(classes: int, width: int) -> bool:
    scope = getattr(_scope, "current", None) if classes >= FEWEST_CLASSES else None
    return scope is not None and (classes, width) in scope[0] and nobody_counts_saved()


def lazy_product(hidden: Tensor, weight: Tensor, bias: Tensor | None, layout: Layout) -> DTensor | None:
    ranks = math.prod(layout.mesh.shape[axis] for axis in layout.axes(*range(hidden.ndim - 1)))
    if layout.shape.numel() < _FEWEST_LOGITS * ranks:
        return None
    if _scope.current[2] and 3 * layout.shape[:-1].numel() < ranks * hidden.shape[-1]:
        return None  # the logits, their softmax and their gradient together are smaller than that copy
    shards, kind = [hidden, weight] if bias is None else [hidden, weight, bias], hidden.device.type
    if not all(map(is_plain, shards)):
        return None
    dtypes = {each.dtype for each in shards}
    if torch.is_autocast_enabled(kind) and torch.float64 not in dtypes:
        dtypes = {torch.get_autocast_dtype(kind)}
    fits = hidden.shape[-1] == weight.shape[1] and (bias is None or len(bias) == len(weight))
    if not fits or len(dtypes) > 1 or any(each.device != hidden.device for each in shards):
        return None  # PyTorch has the message
    dtype = dtypes.pop()
    # The small operands are copied, since the model is free to write to them. So each has a node of its own.
    hidden = hidden.to(dtype, copy=True, memory_format=torch.contiguous_format)
    weight = private_alias(weight.to(dtype)) if torch.is_grad_enabled() else weight.detach().to(dtype)
    product = Product(hidden, weight, None if bias is None else bias.to(dtype, copy=True))
    _scope.current[1].add(product)
    BORROWING.add(weakref.ref(product, BORROWING.discard))
    like = torch.empty(layout.local_shape, dtype=dtype, device="meta")
    return product.add(layout, 0, _same, False, hidden.ndim - 1, like)


def before_use_of(values: Iterable[Any]) -> None:
    """Computes the products whose weight is among an op's operands, since the op may write to it."""
    operands = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    used = {storage_address(each._local) for each in operands if type(each) is DTensor and each._lazy is None}
    for product in [each() for each in list(BORROWING)] if used else ():
        if product is not None and storage_address(product.weight) in used and product.is_wanted():
            product.compute()


def is_plain(shard: Tensor) -> bool:
    """Whether it holds real numbers, and is no stand-in of the compiler's."""
    return type(shard) in (Tensor, torch.nn.Parameter) and shard.is_floating_point() and shard.layout == torch.strided


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def nobody_counts_saved() -> bool:
    """Activation checkpointing needs its part of a forward to save the same tensors when it runs again."""
    hooks = active_saving_hooks()
    return hooks is None or getattr(hooks[0], "needs_no_order", False)


def _same(tensor: Tensor) -> Tensor:
    return tensor
