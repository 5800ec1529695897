"""Sees every op on sharded tensors during a step, and makes sure that no placeholder is ever taken for a value.

- A sum over microbatches records its term. Until the last one it gives a placeholder, which taints what it meets.
- Any other op that crosses microbatches gets whole operands: replayed from the batch if possible, else gathered.
- A stand-in for another stage's weight or output is a placeholder too.
- Reading a placeholder ends the forward, and the step then runs again, knowing more.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise._torch.modules import become
from shardwise._torch.saving import write_count
from shardwise._torch.tensors import shares_storage, storage_address
from shardwise.errors import CollectiveError
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dispatch import UNWATCHED, dispatch
from shardwise.tensor.dtensor import DTensor, rebind, wrap
from shardwise.tensor.fallback import written
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import lifted, moved, shard_of
from shardwise.tensor.redistribute_plan import part_within
from shardwise.tensor.watching import watching
from shardwise.training.microbatching import replay, taint
from shardwise.training.microbatching.axis import (
    EXPIRED,
    Crossing,
    Missing,
    Pending,
    Site,
    Whole,
    alias,
    is_timed,
    on_mesh,
)
from shardwise.training.microbatching.forward import Forward, is_free, own, owner_of
from shardwise.training.microbatching.ops import Op, mapped, op_of, tensors_in
from shardwise.training.microbatching.propagation import feeds_back, joined, may_run, result_taint, taints_of
from shardwise.training.microbatching.taint import MARKED, UNKNOWN, Level, Taint, TaintedPlain, storage_of, taint_of
from shardwise.training.microbatching.totals import Place, Totals

_SIMPLE = frozenset(
    (int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device, torch.Size, Tensor)
)

Call = Callable[..., Any]


class Watch:
    """One step's. Weights lie on `compute`, and the batch on `base`, which lacks the batch axes in a local step."""

    def __init__(self, compute: DeviceMesh, base: DeviceMesh, microbatches: int) -> None:
        self.compute, self._base = compute, base
        self.mesh = base
        self.totals = Totals(microbatches)
        self.warning: str | None = None  # the first op that gathered without being asked to
        self.draws = 0  # of keys; a random op cannot be replayed
        self._forward: Forward | None = None  # None in backward
        self._tainted = self._nested = False
        self._op: Op = op_of(torch.sum)  # the outermost one, and what it is doing:
        self._may_sum = False
        self._on_placeholders: Taint | None = None
        self._made: tuple[Taint, Hashable] | None = None  # the taint and the key of its total
        self._marked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._fills: set[Site] = set()  # where blocks have written to plain tensors

    # The step calls these.

    @contextmanager
    def running(self, mesh: DeviceMesh, forward: Forward | None) -> Iterator[None]:
        """Is entered round a forward, or with None round a backward."""
        self.mesh, self._forward, self._nested = mesh, forward, False
        try:
            with watching(mesh._world, self):
                yield
            if forward is not None and any(write_count(tensor) != count for tensor, count in forward.copies):
                raise Whole(f"a write to the view from {forward.gathered}")
            if forward is not None and (where := forward.unshard()):
                raise Whole(where)
            if forward is not None and (where := forward.give_back()):
                raise Pending(where)
        except Crossing:
            if forward is not None:
                raise
            raise Whole("a gradient's hook, a custom backward or a recomputation") from None
        finally:
            if forward is not None:
                forward.linear.level = Level.UNKNOWN
                forward.unshard()
                forward.give_back()
            self._forward = None
            for tensor in list(self._marked.values()):
                if type(tensor) is TaintedPlain and not taint.is_placeholder(tensor):
                    taint.clear(tensor)

    def on_trial(self) -> AbstractContextManager[None]:
        """Meanwhile ops get the same operands, but record nothing, and any that crosses microbatches raises Whole."""
        return Watch(self.compute, self._base, 1).running(self.mesh, None)

    @property
    def is_local(self) -> bool:
        return self._base is not self.compute

    def expect_stand_ins(self) -> None:
        self._tainted = True

    def enter_block(self) -> None:
        if (forward := self._forward) is not None:
            forward.blocks += 1
            if forward.gathered is not None:  # or every microbatch would run the block on all samples
                raise Whole(forward.gathered)

    def leave_block(self) -> None:
        if self._forward is not None:
            self._forward.blocks -= 1

    def require(self, tensor: Tensor, most: Level = Level.DERIVED) -> None:
        """Ends the forward if `tensor` is less known than that."""
        found = taint_of(tensor)
        if found is not None and found.level > most:
            self._stop(found)

    def kept(self, tensor: Tensor) -> Tensor:
        """A tensor that the model keeps beyond the step, for all microbatches and without time."""
        return self._outermost(op_of(torch.Tensor.detach), self._timeless, tensor, False)

    def close(self) -> None:
        """Gives the placeholders that the user has kept, as for a log, their values."""
        for tensor in list(self._marked.values()):
            if type(tensor) is TaintedPlain:
                taint.reclass(tensor, taint.ExpiredPlain)
            elif type(tensor) is DTensor and taint.is_placeholder(tensor):
                recipe = replay.recipe_of(tensor)
                value = None if recipe is None else recipe.value()
                if value is None:
                    taint.reclass(tensor, taint.Expired)
                else:
                    value = lifted(value, self._base)
                    rebind(tensor, value._local.clone(), value._layout)
            elif type(tensor) is DTensor and not is_timed(tensor):
                taint.clear(tensor)
                rebind(tensor, tensor._local, tensor._layout.timeless)

    # The tensor layer calls these.

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], timeless: bool = False) -> Any:
        """Runs an op. With `timeless`, it shows shards or layouts to the user, who knows nothing of time."""
        op = op_of(func)
        is_usual = op.usual or (op.reduces and _keeps_samples_apart(args))
        if is_usual and (given := self._usual_operands(args, kwargs)) is not None:
            nested, self._nested = self._nested, True
            try:
                return dispatch(DTensor, func, UNWATCHED, given, kwargs)
            except Crossing:
                if nested:
                    raise
            finally:
                self._nested = nested
        if op.transparent:
            return self._dispatch(op, func, args, kwargs, tensors_in((args, kwargs)) if self._tainted else ())
        if not self._nested:
            return self._outermost(op, self._watched, func, args, kwargs, timeless)
        operands = tensors_in((args, kwargs))
        if op.reads and self._tainted:
            for each in operands:
                self.require(each)
        return self._run(op, func, args, kwargs, operands)

    def total(self, shard: Tensor, op: str) -> Tensor:
        """The running op reduces `shard` over the microbatches."""
        forward = self._forward
        if not self._may_sum or forward is None:
            raise Crossing(EXPIRED)
        self._may_sum = False
        value, found, key = forward.cross(forward.next_crossing(), shard, op, self._on_placeholders is not None)
        self._made = found, key
        return value

    def unnested(self, function: Call, values: DTensor, counts: Any) -> Any:
        """Lets a loss's rule end in ops on what it has made, which are watched as if the user had called them."""
        if self._on_placeholders is not None:
            self._taint(values, UNKNOWN if self._on_placeholders.level == Level.LINEAR else self._on_placeholders)
            if type(counts) is DTensor and counts._recipe is None:
                self._taint(counts, taint_of(values))  # type: ignore[arg-type]
        self._nested, op = False, self._op
        try:
            return function()
        finally:
            self._nested, self._op, self._may_sum, self._on_placeholders, self._made = True, op, False, None, None

    def known(self, tensor: Tensor) -> Tensor | None:
        """The value for all microbatches, if it can be had at once. Do not write to it."""
        if not is_timed(tensor):
            return alias(tensor, self._base) if type(tensor) is DTensor else tensor
        recipe = replay.recipe_of(tensor)  # type: ignore[arg-type]
        return None if recipe is None or taint.is_placeholder(tensor) else recipe.value()

    def before_custom_function(self, args: tuple[Any, ...]) -> None:
        """Its backward may be anything, so a total must be known."""
        for each in tensors_in(args) if self._tainted and not self._nested else ():
            if (found := taint_of(each)) is not None and found.level == Level.LINEAR:
                self._stop(found)

    def gradient_owner(self, owner: Layout) -> Layout:
        """Each microbatch has only a term of the gradient of a value that they share, and the user must see that."""
        shared = self.mesh._time is not None and self._base is self.compute and owner.mesh is self._base
        return on_mesh(owner, self.mesh) if shared else owner

    def taken_gradient(self, grad: Tensor, owner: Layout) -> Tensor:
        if type(grad) is DTensor:
            grad = self._lifted(grad, owner.mesh)
        if owner.mesh._time in owner.replicated and not is_timed(grad):
            raise Crossing(EXPIRED)
        return grad

    # One op.

    def _usual_operands(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """The arguments of nearly all calls, which need only their weights lifted: activations, and nothing tainted."""
        mesh, given, activations = self.mesh, args, False
        for place, each in enumerate(args):
            kind = type(each)
            if kind is DTensor:
                if not each._lazy and storage_address(each._local) in MARKED:
                    return None
                if each._layout.mesh is mesh:
                    activations = activations or each._recipe is None
                elif each._layout.mesh is self._base:
                    given = (*given[:place], alias(each, mesh), *given[place + 1 :])
                else:
                    return None
            elif kind is tuple or kind is list:
                if not _SIMPLE.issuperset(map(type, each)):  # as for `cat`
                    if self._usual_operands(each, {}) is not each:
                        return None
                    activations = True
            elif kind not in _SIMPLE:
                return None
        simple = not kwargs or (
            _SIMPLE.issuperset(map(type, kwargs.values())) and "out" not in kwargs and not kwargs.get("inplace")
        )
        return given if activations and simple else None

    def _outermost(self, op: Op, function: Call, *args: Any) -> Any:
        self._nested, self._op = True, op
        try:
            return function(*args)
        finally:
            self._nested, self._may_sum, self._on_placeholders = False, False, None

    def _watched(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], timeless: bool) -> Any:
        op, operands = self._op, tensors_in((args, kwargs))
        targets = tensors_in([args[0]]) if op.in_place and args else written(func, args, kwargs) if kwargs else []
        taints = taints_of(op, args, operands) if self._tainted else []
        found = joined(taints) if any(taints) else None
        if found is not None and found.level > Level.DERIVED:
            in_block = found.level == Level.MISSING and self._forward is not None and self._forward.blocks
            untracked_write = targets and not any(each.requires_grad for each in operands)
            if self._forward is not None and found.level < Level.MISSING and untracked_write:
                self._forward.borrow(targets[0], self._where())
            if in_block or not may_run(op, (func, args, kwargs), operands, taints, targets):
                self._stop(found)
            found = result_taint(op, kwargs, operands, taints)
        if self.mesh._time is not None:
            sets_itself = op.name.removesuffix("_") == "set" and args[-1] is args[0]  # as a new parametrization does
            self._check(op, [] if sets_itself else targets)
            in_time = timeless and any(
                type(each) is DTensor and each._layout.mesh._time is not None for each in operands
            )
            if in_time or (found is not None and feeds_back(operands, taints)):
                return self._without_time(func, args, kwargs, operands, targets, asked=timeless)
            self._may_sum = op.reduces and _sums_here(operands[0])
        self._on_placeholders, self._made, attach = None, None, None
        if found is not None and found.level > Level.DERIVED:
            self._on_placeholders = found
            if found.level < Level.MISSING and _needs_no_peer(operands):
                attach = replay.prepare(func, args, kwargs, bool(targets), copies=True)
        fills = op.in_place and bool(targets) and is_free(targets[0])  # asked now, since a failed try leaves views
        try:
            result = self._run(op, func, args, kwargs, operands)
        except Crossing:
            if not any(is_timed(each) and each._layout.mesh is self.mesh for each in operands):
                raise
            if fills and self._shard_target(operands):
                return self._watched(func, args, kwargs, timeless)
            return self._without_time(func, args, kwargs, operands, targets, asked=False)
        except Exception as error:
            if found is None or found.level == Level.DERIVED or isinstance(error, CollectiveError):
                raise
            self._stop(found)  # the placeholder's numbers may be the cause
        if found is not None or self._made is not None:
            self._mark(targets or tensors_in((result,)), operands, targets, found, attach)
        elif self.mesh._time is not None and not targets:
            self._note_new(result, operands)
        return result

    def _run(self, op: Op, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Any]) -> Any:
        """Brings the operands to one mesh, runs the rule, and gives the results their recipes."""
        mesh, mixed, recipes = None, False, self.mesh._time is not None
        for each in operands:
            if type(each) is DTensor:
                recipes = recipes and each._recipe is not None
                own_mesh = each._layout.mesh
                mixed = mixed or (mesh is not None and own_mesh is not mesh)
                if mesh is None or own_mesh is self.mesh or (own_mesh is self._base and mesh is not self.mesh):
                    mesh = own_mesh
        first, draws = args[0] if args else None, self.draws
        recipes = recipes and not (self._tainted and any(map(taint.is_placeholder, operands)))
        attach = recipes and "out" not in kwargs and replay.prepare(func, args, kwargs, op.in_place, copies=False)
        if mixed:
            mesh = mesh if mesh is self._base else self.mesh
            args, kwargs = mapped(lambda each: self._lifted(each, mesh), (args, kwargs), DTensor)
        result = self._dispatch(op, func, args, kwargs, operands if self._tainted else ())
        if mixed and op.in_place and result is args[0]:
            result = first
        if attach and draws == self.draws and not kwargs.get("inplace"):
            outputs = tensors_in((first if op.in_place else result,))
            if not any(type(each) is DTensor and each._local.requires_grad for each in outputs):
                attach(outputs)
        return result

    def _dispatch(self, op: Op, func: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        marked = [each for each in operands if type(each) is TaintedPlain]
        if not marked:
            return func(*args, **kwargs) if op.shows_shards else dispatch(DTensor, func, UNWATCHED, args, kwargs)
        if op.transparent and not op.ruled:
            return torch.overrides.redispatch_function(func, (TaintedPlain,), args, kwargs)
        for each in marked:
            taint.reclass(each, Tensor)
        try:
            sharded = any(type(each) is DTensor for each in operands)
            return self._dispatch(op, func, args, kwargs, ()) if sharded else func(*args, **kwargs)
        finally:
            for each in marked:
                taint.reclass(each, TaintedPlain)

    def _lifted(self, tensor: DTensor, mesh: DeviceMesh) -> DTensor:
        layout, compute = tensor._layout, self.compute
        if layout.mesh is mesh:
            return tensor
        if layout.mesh._time is not None and layout.mesh._base in (compute, self._base):
            if is_timed(tensor):
                raise Crossing(EXPIRED)
        elif layout.mesh is not self._base:
            if (layout.mesh.shape, layout.mesh._ranks) != (compute.shape, compute._ranks):
                return tensor
            apart = [axis for axis, size in enumerate(compute.shape) if size != self._base.shape[axis]]
            if any(axis in layout.homes or axis in layout.partial for axis in apart):
                tensor = moved(tensor, layout.unsharded(apart).with_partial(set(layout.partial) - set(apart)))
        return alias(tensor, mesh)

    def _check(self, op: Op, targets: list[Any]) -> None:
        if self._forward is None:
            return
        if op.differentiates:
            raise Whole(self._where())
        for each in targets:
            shared = type(each) is DTensor and each._layout.mesh._time is None and taint_of(each) is None
            if shared and owner_of(each) not in (True, self._forward):
                raise Whole(f"a write to a weight by {self._where()}")  # every microbatch would repeat it

    def _note_new(self, result: Any, operands: list[Any]) -> None:
        if type(result) is DTensor and result._layout.mesh._time is not None:
            return
        for each in tensors_in((result,), DTensor):
            if not any(type(old) is DTensor and shares_storage(each._local, old._local) for old in operands):
                own(each, self._forward)

    # Taint.

    def _mark(self, outputs: list[Any], operands: list[Any], targets: list[Any], found: Any, attach: Any) -> None:
        if self._made is not None and self._on_placeholders is None:
            found, key = self._made
            attach = lambda tensors: replay.attach(tensors[0], self._recipe_for(key, tensors[0]))  # noqa: E731
        others = [storage_of(each) for each in operands if taint_of(each) is None and not targets]
        for each in outputs:
            if not any(storage_of(each) is storage for storage in others):  # as y.type_as(x) may be y itself
                old = taint_of(each)
                self._taint(each, old if old is not None and old.level > found.level else found)
        if attach is not None and found.level > Level.DERIVED:
            attach(outputs)

    def _taint(self, tensor: Tensor, found: Taint) -> Tensor:
        self._tainted = True
        self._marked[id(tensor)] = tensor
        return taint.mark(tensor, found)

    def _recipe_for(self, key: Hashable, like: DTensor) -> replay.Recipe:
        known, layout, dtype = self.totals.known, like._layout.timeless, like.dtype
        return replay.Recipe(
            lambda: wrap(known[key].to(dtype).view(layout.local_shape), layout) if key in known else None
        )

    def _stop(self, found: Taint) -> NoReturn:
        if found.level == Level.MISSING:
            raise Missing(found.causes)
        in_block = self._forward is None or self._forward.blocks  # where each block would cost a pass of its own
        raise (Whole if in_block else Pending)(self._where())

    def _where(self) -> str:
        return f"{self._op.name} at {Site.here()}"

    # Crossings.

    def _shard_target(self, operands: list[Any]) -> bool:
        """Lets a block fill a plain `torch.zeros(batch, ...)` in place, by making that very object a DTensor."""
        target, forward, site = operands[0], self._forward, Site.here()
        in_block = site in self._fills if forward is None else forward.blocks  # backward may recompute one
        if not in_block or target.requires_grad or not target.is_contiguous():
            return False
        for source in (each._layout for each in operands if is_timed(each) and self.known(each) is None):
            dim = source.homes.get(self.mesh._time)
            if dim is not None and source.mesh is self.mesh and source.shape[dim] in target.shape:
                layout = Layout(self.mesh, target.shape)
                layout = layout.with_sharding(target.shape.index(source.shape[dim]), source.shardings[dim])
                other = wrap(shard_of(target, layout).clone(memory_format=torch.contiguous_format), layout)
                become(target, other)
                if forward is not None:
                    forward.note_sharded(target, other, self._where())
                    self._fills.add(site)
                return True
        return False

    def _without_time(
        self, func: Any, args: Any, kwargs: Any, operands: list[Any], targets: list[Any], asked: bool
    ) -> Any:
        if any(map(is_timed, targets)):
            raise Whole(self._where())
        self._may_sum, self._on_placeholders = False, None
        wholes = {id(each): each for each in operands}
        # Making whole only what can be replayed costs no pass, and may be enough.
        cheap = [each for each in wholes.values() if is_timed(each) and not (asked or self.known(each) is None)]
        if cheap and len(cheap) < sum(map(is_timed, wholes.values())):
            wholes |= {id(each): self._timeless(each, True) for each in cheap}
        else:
            wholes = {key: self._timeless(each, True, asked) for key, each in wholes.items()}
        args, kwargs = mapped(lambda each: wholes[id(each)], (args, kwargs))
        result = self._watched(func, args, kwargs, False)
        if self._forward is not None:
            outputs = [storage_of(each) for each in tensors_in((result,))]
            for each in filter(is_timed, operands):
                if wholes[id(each)] is not each and any(storage_of(wholes[id(each)]) is storage for storage in outputs):
                    self._forward.copies += [(one._local, write_count(one._local)) for one in (each, wholes[id(each)])]
        return targets[0] if targets and result is wholes[id(targets[0])] else result

    def _timeless(self, tensor: Any, for_an_op: bool, asked: bool = True) -> Any:
        if type(tensor) is not DTensor or tensor._layout.mesh._time is None:
            return tensor
        layout = tensor._layout
        if not is_timed(tensor):
            return alias(tensor, layout.mesh._base)
        if layout.mesh is not self.mesh:
            raise Crossing(EXPIRED)
        forward = self._forward
        crossing = forward and forward.next_crossing()
        if (value := self.known(tensor)) is not None:
            copy: Any = lifted(value, self._base).clone()
            own(copy, self._forward)
            return replay.attach(copy, replay.Recipe(lambda: value))
        if forward is None:
            raise Whole(self._where())
        if tensor._mirror is not None:
            tensor._mirror.refresh()
        whole, old = layout.timeless, taint_of(tensor)
        op: str | Place = "sum"
        if self.mesh._time in layout.homes:
            if len(whole.homes) + 1 < len(layout.homes):  # other axes shard the microbatch's shards
                raise Whole(self._where())
            op = Place(whole.local_shape, part_within(layout, whole))
            if for_an_op and not (old and old.level == Level.MISSING):
                forward.note_gather(whole, self._where())
                self.warning = self.warning or (None if asked else self._where())
        unknown = old is not None and old.level > Level.DERIVED
        value, found, _ = forward.cross(crossing, tensor._local, op, unknown)
        return self._taint(wrap(value, whole), old if old and unknown else found)


def _sums_here(operand: Any) -> bool:
    """Otherwise a reduction gets the whole operand: replayed, or as the total of its terms."""
    if type(operand) is not DTensor or operand._layout.mesh._time not in operand._layout.homes:
        return False
    return replay.recipe_of(operand) is None or taint.is_placeholder(operand)


def _keeps_samples_apart(args: tuple[Any, ...]) -> bool:
    """Whether a reduction is like a norm's `x.mean(-1)`, over one dim that the microbatches have whole."""
    if len(args) < 2 or type(args[0]) is not DTensor or type(args[1]) is not int:
        return False
    layout = args[0]._layout
    home = None if layout.mesh._time is None else layout.homes.get(layout.mesh._time)
    return home is not None and args[1] not in (home, home - len(layout.shape))


def _needs_no_peer(operands: list[Any]) -> bool:
    """Whether the op could be replayed after the step, when a rank may be the only one that has kept its result."""
    return all(not is_timed(each) and each._layout.timeless.is_whole for each in operands if type(each) is DTensor)
