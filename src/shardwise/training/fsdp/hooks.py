"""Gives a running model its weights in the form that it computes with: gathered along fsdp, and in the compute dtype.

The parameters themselves never change. While the model runs, reading `module.weight` gives a gathered copy. A block's
copies are made together when it is called, and go when the next block's are made. So do those of each layer outside the
blocks. Any other weight is gathered when it is first read, and stays for as long as autograd needs it.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.pytree import tree_leaves
from shardwise._torch.tensors import version
from shardwise.pipelining.pipe import Pipe
from shardwise.tensor import rng
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.placements import Placement, Replicate, Shard
from shardwise.tensor.sharding import chunk_sizes
from shardwise.training.activation_checkpointing import Slot, Surroundings, recomputed
from shardwise.training.fsdp.buckets import Bundle, Weight
from shardwise.training.fsdp.prefetch import Shelf, in_backward, saving_notes
from shardwise.training.state import Entry, State

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_TOLERATED_IMBALANCE = 1.15  # an earlier dim is gathered with fewer copies, which is worth somewhat unequal shards


def fsdp_placement(entry: Entry, tp_placement: Placement, fsdp_size: int) -> Placement:
    """Where a parameter rests on the fsdp axis: cut on the first dim that shares it out about as evenly as any."""
    if not entry.shape.numel() or not entry.shape:
        return Replicate()
    blocks = [1] * len(entry.shape)
    if isinstance(tp_placement, Shard) and -len(blocks) <= tp_placement.dim < len(blocks):
        blocks[tp_placement.dim] = tp_placement.blocks  # so that fsdp cuts inside the shards that tp leaves
    lengths = [max(length // count, 1) for length, count in zip(entry.shape, blocks, strict=True)]
    largest = [chunk_sizes(length, fsdp_size)[0] / length for length in lengths]
    dim = next(dim for dim, share in enumerate(largest) if share <= _TOLERATED_IMBALANCE * min(largest))
    return Shard(dim, blocks=blocks[dim])


def check_weight_options(compute_dtype: Any, recompute: Any) -> None:
    if compute_dtype not in (None, *_HALF_DTYPES, torch.float32, torch.float64):
        raise ValueError(f"compute_dtype must be a floating dtype, such as torch.bfloat16, not {compute_dtype!r}.")
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, not {recompute!r}.")


class _Copy(NamedTuple):
    weight: Weight
    value: Tensor
    version: int | None  # when it was made


class ShardedWeights:
    """Making one hooks the model's modules."""

    def __init__(self, state: State, compute_dtype: torch.dtype | None, recompute: bool) -> None:
        self._state, self._dtype, self._recompute = state, compute_dtype, recompute
        names = state.compute_mesh.mesh_dim_names or ()
        axis = names.index("fsdp") if "fsdp" in names else None
        self._group = state.compute_mesh._group(() if axis is None else (axis,))
        self._shelf = Shelf(overlaps=axis is not None and self._group.overlaps(state.device))
        self._alone: dict[int, Bundle] = {}  # each weight that needs a copy, by the id of its shard
        self._copies: dict[int, _Copy] | None = None  # of the innermost running part, by the same ids
        self._active = axis is not None or compute_dtype is not None
        for entry, parameter in state.parameters() if self._active else ():
            assert isinstance(parameter, DTensor)
            weight = Weight(parameter, axis, compute_dtype if self._is_cast(entry) else None)
            if weight.counts or weight.dtype is not None:
                self._alone[id(parameter._local)] = Bundle(entry.names[0], [weight], self._group)
                for module, _ in entry.slots:
                    vars(module)["_parameters"] = _Parameters(module._parameters, self._shown)
        if isinstance(state.model, Pipe):
            self._hook_stages(state.model)
        elif self._active or recompute:
            self._hook_modules()

    def forward(self) -> AbstractContextManager[Any]:
        """Is entered round one forward of one stage."""
        return self._forward() if self._active else nullcontext()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Is entered round all the passes of a training step."""
        try:
            yield
        finally:
            self._shelf.end_pass()

    @contextmanager
    def _forward(self) -> Iterator[None]:
        self._shelf.end_pass()
        self._shelf.in_forward = True
        try:
            with self._showing({}), self._autocast():
                yield
        finally:
            self._shelf.in_forward = False
            self._shelf.end_pass(keep_last=True)

    def _autocast(self) -> AbstractContextManager[Any]:
        """Casts what meets the weights, such as float inputs and buffers, and keeps losses in float32."""
        return torch.autocast(self._state.device.type, self._dtype) if self._dtype in _HALF_DTYPES else nullcontext()

    def _is_cast(self, entry: Entry) -> bool:
        """A trace names its weights' dtypes, and a batch norm's must match its statistics. Autocast serves both."""
        fixed = isinstance(self._state.model, Pipe) or any(hasattr(owner, "running_mean") for owner, _ in entry.slots)
        return entry.dtype.is_floating_point and entry.dtype != self._dtype and not fixed

    def _hook_modules(self) -> None:
        blocks = {module: name for name, module in self._state.blocks.items()}
        inside = {member for block in blocks for member in block.modules()}
        if self._recompute and not blocks:
            warnings.warn(
                "recompute=True runs repeated blocks again, but this model has none, so nothing is recomputed. "
                "Use torch.utils.checkpoint on its parts.",
                stacklevel=4,
            )
        for name, module in self._state.model.named_modules():
            own = self._weights_of(module.parameters(recurse=False))
            is_layer = bool(own) and next(module.children(), None) is None
            if is_layer and self._dtype is not None and own[0].dtype is not None:
                module.register_forward_pre_hook(self._cast_input)
            if module in blocks:
                members = module.modules() if self._recompute else ()
                buffers = [(member, key) for member in members for key in member._buffers]
                forward = self._gathering(name, module.parameters(), module.forward)
                _set_forward(module, self._recomputing(forward, buffers))
            elif is_layer and module not in inside and module is not self._state.model:
                needed = not isinstance(module, nn.Embedding)  # whose backward does not read the table
                _set_forward(module, self._gathering(name, module.parameters(), module.forward, needed))

    def _hook_stages(self, pipe: Pipe) -> None:
        """A Pipe calls no modules, so its stages stand for blocks."""
        stages = []
        for index, names in enumerate(pipe._stage_state):
            used = [entry for entry in self._state.entries if entry.held and not names.isdisjoint(entry.names)]
            parameters = [getattr(*entry.slots[0]) for entry in used if entry.is_parameter]
            buffers = [slot for entry in used if not entry.is_parameter for slot in entry.slots]
            forward = self._gathering(f"stage {index}", parameters, functools.partial(pipe._run_stage, index))
            stages.append(self._recomputing(forward, buffers))
        vars(pipe)["_run_stage"] = lambda index, *args, **kwargs: stages[index](*args, **kwargs)

    def _weights_of(self, parameters: Iterable[Any]) -> list[Weight]:
        bundles = (self._alone.get(id(parameter._local)) for parameter in parameters)
        return [bundle.weights[0] for bundle in bundles if bundle is not None]

    def _cast_input(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].dtype != self._dtype:
            return args[0].to(self._dtype), *args[1:]
        return None

    def _recomputing(self, forward: Callable[..., Any], buffers: list[Slot]) -> Callable[..., Any]:
        return recomputed(forward, buffers, self._surroundings, self._state.device) if self._recompute else forward

    def _surroundings(self) -> Surroundings:
        """In the ordinary loop, backward runs after the forward's settings have ended."""
        scope = rng.scope_of(self._state.compute_mesh)
        return nullcontext if scope is None else lambda: rng.scope(*scope)

    def _gathering(
        self, name: str, parameters: Iterable[Any], forward: Callable[..., Any], needed_in_backward: bool = True
    ) -> Callable[..., Any]:
        """`forward` with the copies of `parameters` at hand for as long as it runs."""
        bundle = Bundle(name, self._weights_of(parameters), self._group)
        if not bundle.weights:
            return forward

        def regather(gradient: Tensor) -> None:
            bundle.make_room()  # for the whole gradient
            if needed_in_backward:
                self._shelf.fetch(bundle)

        def call(*args: Any, **kwargs: Any) -> Any:
            values = bundle.attached(self._shelf.fetch(bundle))
            frees = self._group.size > 1 and torch.is_grad_enabled()
            with ExitStack() as stack:
                stack.enter_context(self._showing(_copies_of(bundle, values)))
                if frees:
                    stack.enter_context(saving_notes(self._shelf, bundle, values))
                result = forward(*args, **kwargs)
            # Which weights backward reads may differ with a rank's shard, but every rank reaches the block's result.
            if frees and (shard := _first_computed(result)) is not None:
                shard.register_hook(regather)
            return result

        return call

    @contextmanager
    def _showing(self, copies: dict[int, _Copy]) -> Iterator[None]:
        outer, self._copies = self._copies, copies
        try:
            yield
        finally:
            self._copies = outer
            for weight, value, made in copies.values():
                if version(value) != made:
                    weight.write_back(value)

    def _shown(self, parameter: Any) -> Any:
        """What reading a parameter from its module gives. A stage of one rank may have put the plain shard there."""
        copies = self._copies
        if copies is None:
            if not (in_backward() and torch.is_grad_enabled()):
                return parameter
            copies = {}  # the user's own checkpoint is running a part of forward again
        key = id(parameter._local if isinstance(parameter, DTensor) else parameter)
        if key not in copies:
            bundle = self._alone.get(key)
            if bundle is None:
                return parameter
            with torch.enable_grad():  # a later reader may want the gradient
                copies |= _copies_of(bundle, bundle.attached(self._shelf.fetch_alone(bundle)))
        weight, value, _ = copies[key]
        return wrap(value, weight.layout) if isinstance(parameter, DTensor) else value


class _Parameters(dict[str, Any]):
    """A module's parameters. Attribute access looks up one name; `parameters()` iterates, and sees no copies."""

    def __init__(self, parameters: dict[str, Any], shown: Callable[[Any], Any]) -> None:
        super().__init__(parameters.items())
        self._shown = shown

    def __getitem__(self, name: str) -> Any:
        return self._shown(super().__getitem__(name))


def _copies_of(bundle: Bundle, values: list[Tensor]) -> dict[int, _Copy]:
    pairs = zip(bundle.weights, values, strict=True)
    return {id(weight.parameter._local): _Copy(weight, value, version(value)) for weight, value in pairs}


def _first_computed(result: Any) -> Tensor | None:
    for leaf in (result,) if isinstance(result, Tensor) else tree_leaves(result):
        shard = leaf._local if isinstance(leaf, DTensor) else leaf
        if isinstance(shard, Tensor) and shard.grad_fn is not None:
            return shard
    return None


def _set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    if forward != module.forward:
        vars(module)["forward"] = functools.wraps(module.forward)(forward)
