"""Gives a running model its weights as it computes with them: all-gathered along fsdp, and in the compute dtype.

The parameters themselves never change. While the model runs, reading `module.weight` gives a gathered copy. A block's
copies are made together when it is called, and go when the next block's are made. So do those of each layer outside the
blocks. Any other weight is gathered when it is first read, and stays for as long as autograd needs it.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.pytree import tree_leaves
from shardwise._torch.tensors import shares_storage, version
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.training.fsdp.buckets import Bucket, Weight
from shardwise.training.fsdp.prefetch import PrefetchCache, in_backward, saving_notes
from shardwise.training.state import State


class _Copy(NamedTuple):
    weight: Weight
    value: Tensor
    version: int | None  # when it was made


class GatheredWeights:
    """Making one hooks the modules whose parameters are sharded along fsdp, or named in `cast`."""

    def __init__(
        self, state: State, cast: Container[str], compute_dtype: torch.dtype | None, keep_gathered: bool
    ) -> None:
        self._keep_gathered = keep_gathered
        names = state.compute_mesh.mesh_dim_names or ()
        axis = names.index("fsdp") if "fsdp" in names else None
        self._group = state.compute_mesh._group(() if axis is None else (axis,))
        self._cache = PrefetchCache(overlaps=axis is not None and self._group.overlaps(state.device))
        self._alone: dict[int, Bucket] = {}  # each weight that needs a copy, by the id of its shard
        self._copies: dict[int, _Copy] | None = None  # of the innermost running part, by the same ids
        self._removed: list[Callable[[], None]] = []  # each puts back a parameter that the running part has deleted
        held = sum(parameter._local.nbytes for _, parameter in state.parameters())
        for info, parameter in state.parameters():
            weight = Weight(parameter, axis, compute_dtype if info.names[0] in cast else None)
            if weight.counts or weight.dtype is not None:
                weight.weigh_against(held)
                self._alone[id(parameter._local)] = Bucket(info.names[0], [weight], self._group)
                for module, _ in info.slots:
                    vars(module)["_parameters"] = _Parameters(module, self._shown, self._note_removal)

    def forward(self) -> AbstractContextManager[Any]:
        """Is entered round one forward of one stage."""
        return self._forward() if self._alone else nullcontext()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Is entered round all the passes of a training step."""
        self._cache.begin_step(self._keep_gathered)
        try:
            yield
            self._cache.end_pass()
        finally:
            self._cache.end_step()

    @contextmanager
    def _forward(self) -> Iterator[None]:
        self._cache.begin_forward()
        try:
            with self._showing({}):
                yield
        except Exception:
            self._cache.drop()
            raise
        finally:
            self._cache.end_forward()
        self._cache.end_pass(keep_last=True)

    def gathering(
        self, forward: Callable[..., Any], name: str, parameters: Iterable[Any], needed_in_backward: bool
    ) -> Callable[..., Any]:
        """`forward` with the copies of `parameters` at hand for as long as it runs. A lookup's backward needs none."""
        alone = (self._alone.get(id(parameter._local)) for parameter in parameters)
        bucket = Bucket(name, [each.weights[0] for each in alone if each is not None], self._group)
        if not bucket.weights:
            return forward

        def regather(gradient: Tensor) -> None:
            bucket.make_room()  # for the whole gradient
            if needed_in_backward:
                self._cache.fetch(bucket)

        def call(*args: Any, **kwargs: Any) -> Any:
            values = bucket.attached(self._cache.fetch(bucket), self._cache.turns)
            frees = self._group.size > 1 and torch.is_grad_enabled() and not self._keep_gathered
            saving = saving_notes(self._cache, bucket, values) if frees else nullcontext()
            with self._showing(_copies_of(bucket, values)), saving:
                result = forward(*args, **kwargs)
            # Which weights backward reads may differ with a rank's shard, but every rank reaches the block's result.
            if frees and type(result) is DTensor and result._lazy:
                product = result._lazy.product
                product.hooks.append(regather)
                product.weight_is_copy |= any(
                    weight.counts and shares_storage(product.weight, value)
                    for weight, value in zip(bucket.weights, values, strict=True)
                )
            elif frees and (shard := first_computed(result)) is not None:
                shard.register_hook(regather)
            return result

        return call

    @contextmanager
    def _showing(self, copies: dict[int, _Copy]) -> Iterator[None]:
        outer, self._copies, removed = self._copies, copies, len(self._removed)
        try:
            yield
        finally:
            self._copies = outer
            while len(self._removed) > removed:
                self._removed.pop()()
            for weight, value, made in copies.values():
                if version(value) != made:
                    weight.write_back(value)
                    self._cache.forget_kept()

    def _note_removal(self, module: nn.Module, name: str, parameter: Any) -> None:
        """A parametrization that lasts for one call, as peft's on experts, takes a copy out and puts that back."""
        if self._copies is None:
            return
        shown, order = self._shown(parameter), list(module._parameters)

        def put_back() -> None:
            found = module._buffers.get(name, module._parameters.get(name))
            if found is not None and _shard(found) is _shard(shown):
                module._buffers.pop(name, None)
                table = dict(module._parameters.items()) | {name: parameter}
                module._parameters.clear()
                module._parameters.update({key: table[key] for key in (*order, *table) if key in table})

        self._removed.append(put_back)

    def _shown(self, parameter: Any) -> Any:
        """What reading a parameter from its module gives. A stage of one rank may have put the plain shard there."""
        copies = self._copies
        if copies is None:
            if not (in_backward() and torch.is_grad_enabled()):
                return parameter
            copies = {}  # the user's own checkpoint is running a part of forward again
        key = id(_shard(parameter))
        if key not in copies:
            bucket = self._alone.get(key)
            if bucket is None:
                return parameter
            with torch.enable_grad():  # a later reader may want the gradient
                copies |= _copies_of(bucket, bucket.attached(self._cache.fetch_alone(bucket)))
        weight, value, _ = copies[key]
        return wrap(value, weight.layout) if isinstance(parameter, DTensor) else value


class _Parameters(dict[str, Any]):
    """A module's parameters. Attribute access looks up one name; `parameters()` iterates, and sees no copies."""

    def __init__(self, module: nn.Module, shown: Callable[[Any], Any], note_removal: Callable[..., None]) -> None:
        super().__init__(module._parameters.items())
        self._module, self._shown, self._note_removal = module, shown, note_removal

    def __delitem__(self, name: str) -> None:
        self._note_removal(self._module, name, super().__getitem__(name))
        super().__delitem__(name)

    def __getitem__(self, name: str) -> Any:
        return self._shown(super().__getitem__(name))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy of a module is no part of the running model, so it has an ordinary dict."""
        return dict, (), None, None, iter(self.items())


def stop_gathering(modules: Iterable[nn.Module]) -> None:
    """Undoes what making a `GatheredWeights` did."""
    for module in modules:
        if isinstance(module._parameters, _Parameters):
            vars(module)["_parameters"] = dict(module._parameters.items())


def _shard(value: Any) -> Any:
    return value._local if isinstance(value, DTensor) else value


def _copies_of(bucket: Bucket, values: list[Tensor]) -> dict[int, _Copy]:
    pairs = zip(bucket.weights, values, strict=True)
    return {id(weight.parameter._local): _Copy(weight, value, version(value)) for weight, value in pairs}


def first_computed(result: Any) -> Tensor | None:
    """The shard by which backward enters the block that gave `result`."""
    for leaf in (result,) if isinstance(result, Tensor) else tree_leaves(result):
        shard = _shard(leaf)
        if isinstance(shard, Tensor) and shard.grad_fn is not None:
            return shard
    return None
