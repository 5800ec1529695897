"""Runs a weightless copy of a model to learn which values and weights each of its blocks depends on."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise._torch.aten import WEIGHT_NORM_KERNEL
from shardwise._torch.op_watching import Op, WatchOps, in_custom_function
from shardwise._torch.pytree import tree_map
from shardwise.tensor.rules.reduction import wide
from shardwise.training.microbatching.module_state import ModuleState
from shardwise.training.microbatching.ops import tensors_in
from shardwise.training.models.blocks import Block, find_blocks
from shardwise.training.models.signature import is_cache, keep_padding
from shardwise.training.multiplications import PRODUCTS, multiplications
from shardwise.training.pipeline.caches import blank
from shardwise.training.pipeline.side_effects import Containers, modules_in_reach
from shardwise.training.pipeline.stubs import Source, Stubs, pack, unpack
from shardwise.training.rng import host_state, set_host_state
from shardwise.training.state import TensorInfo
from shardwise.training.weightless import weightless_copy

_SHAPE_ONLY = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_NOT_WORTH_RUNNING = {*PRODUCTS, "_grouped_mm", "convolution", _ATTENTION}


@dataclass
class Flow:
    """One forward. `reads` and `costs` have an item for each call of a block, and a last one for the result."""

    calls: list[str] = field(default_factory=list)  # the blocks' names
    reads: list[set[Source]] = field(default_factory=lambda: [set()])
    costs: list[int] = field(default_factory=lambda: [0])  # multiplications, with those since the previous block
    first_use: dict[int, int] = field(default_factory=dict)  # for each weight, the item in which an op first took it
    hidden: list[str] = field(default_factory=list)  # blocks that ran inside a custom autograd.Function


class Skeleton:
    """A copy of a model whose parameters are zeros that take no memory. It serves the plan, and then the stages."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._original, self.device = model, device
        self._model: Any = None

    def build(self) -> nn.Module:
        """Makes the copy, once. The model must still have all its parameters."""
        if self._model is None:
            values = functools.partial(self._values, set(map(id, self._original.buffers())))
            try:
                model = weightless_copy(self._original, self._zeros, values, hooks=True)
            except Exception as error:
                raise ValueError(
                    "A pipeline tries a copy of the model to see how its blocks depend on each other, but "
                    f"copy.deepcopy failed: {error}. Keep that attribute outside the model."
                ) from error
            keep_padding(model)
            blocks = find_blocks(model)
            self._stubs, self._reach = Stubs(blocks), modules_in_reach(dict(model.named_modules()), blocks)
            self._model, self._tensors = model, dict((*model.named_parameters(), *model.named_buffers()))
        return self._model

    def trial(self, infos: Sequence[TensorInfo], inputs: Mapping[str, Any]) -> Flow:
        """Like `trace`, but the copy keeps nothing of these inputs, such as a mask for their length."""
        state = ModuleState(dict(self.build().named_modules()))
        try:
            return self.trace(infos, (), inputs)
        finally:
            state.finish(None)

    def trace(
        self,
        infos: Sequence[TensorInfo],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        after_block: Callable[[], None] = lambda: None,
    ) -> Flow:
        """The flow for these plain inputs, in the original's present mode. It numbers weights as `infos` does."""
        modes = {name: module.training for name, module in self._original.named_modules()}
        for name, module in self.build().named_modules():
            module.training = modes.get(name, module.training)
        tensors = self._tensors | dict(self._model.named_buffers())
        tracer = _Tracer([tensors[info.names[0]] for info in infos], self._reach, after_block)
        kwargs = {key: blank(value) if is_cache(value) else value for key, value in kwargs.items()}
        generators = host_state()
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices), torch.enable_grad(), self._stubs.diverting(tracer.visit):
            try:
                with saved_tensors_hooks(_described, _zeros_as), WatchOps(tracer.on_op):
                    result = self._model.forward(*args, **kwargs)
            except Exception as error:
                error.add_note("This came from a pipeline's dry run, on a copy of the model whose weights are zeros.")
                raise
            finally:
                set_host_state(generators)
            tracer.read(pack(result).tensors)
        return tracer.flow

    def _zeros(self, _: str, parameter: Tensor) -> Tensor:
        return nn.Parameter(_zeros_as((parameter.shape, parameter.dtype, self.device)), parameter.requires_grad)

    def _values(self, buffers: set[int], tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=self.device)
        return tensor.detach().to(self.device if id(tensor) in buffers else tensor.device, copy=True)


def _described(tensor: Tensor) -> tuple[Any, ...]:
    """The graph is built as in training, since hooks may count on it, but it keeps no activations."""
    return tensor.shape, tensor.dtype, tensor.device


def _zeros_as(description: tuple[Any, ...]) -> Tensor:
    shape, dtype, device = description
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


class _Tracer:
    """Follows every value's sources. They are kept by storage, so that views and writes need no more care."""

    def __init__(self, weights: Sequence[Tensor], reach: Mapping[str, Any], after_block: Callable[[], None]) -> None:
        self.flow, self._reach, self._after_block = Flow(), reach, after_block
        self._sources: weakref.WeakKeyDictionary[Any, frozenset[Source]] = weakref.WeakKeyDictionary()
        self._steering: set[Source] = set()  # of values that reached Python, and may decide all that follows
        self._inside = False
        for index, weight in enumerate(weights):
            self._sources[weight.untyped_storage()] = frozenset([Source("weight", index)])

    def visit(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flow = self.flow
        if self._inside:  # one block calls another, which is then a part of it
            return block.module(*args, **kwargs)
        if in_custom_function():
            flow.hidden.append(block.name)
        self._inside = True
        containers = Containers(self._reach[block.name], args, kwargs)
        containers.remember()
        output = self._passed_on(block.module(*args, **kwargs), "output", containers)
        containers.apply(self._passed_on(containers.edits(), "side", containers))
        for cache in containers.caches:  # its tensors stay on their stage
            vars(cache).update(vars(blank(cache)))
        self._inside = False
        self._after_block()
        flow.calls.append(block.name)
        flow.reads.append(set())
        flow.costs.append(0)
        return output

    def _passed_on(self, value: Any, kind: str, containers: Containers) -> Any:
        """A copy with a source of its own, since an output may also be an input, or be kept by the block."""
        outline, tensors = pack(value, known=containers.paths)
        self.read(tensors)
        tensors = [tensor.clone() for tensor in tensors]
        for storage in _storages(tensors):
            self._sources[storage] = frozenset([Source(kind, len(self.flow.calls))])
        return unpack(outline, tensors, known=containers.objects)

    def read(self, values: Iterable[Any]) -> None:
        self.flow.reads[-1] |= self._sources_of(values) | self._steering

    def on_op(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name in _NOT_WORTH_RUNNING:
            result = _zeros_for(op, args, kwargs)
        elif op.name == WEIGHT_NORM_KERNEL:
            result = torch.zeros_like(args[0]), torch.zeros_like(args[1])
        elif any(isinstance(each, Tensor) and 0 in each.stride() for each in op.written):
            result = op.written[0]  # a weight, whose zeros have no memory to write to
        else:
            result = op.run(*args, **kwargs)
        if op.is_view or op.name in _SHAPE_ONLY:
            return result
        self.flow.costs[-1] += multiplications(op.name, args, result)
        sources = self._sources_of(tensors_in((args, kwargs)))
        for kind, index in sources:
            if kind == "weight":
                self.flow.first_use.setdefault(index, len(self.flow.calls))
        if self._inside and sources:
            self.flow.reads[-1] |= sources
            sources = frozenset([Source("hidden", len(self.flow.calls))])
        elif op.name in _SHAPED_BY_VALUES or isinstance(result, int | float | complex):
            self._steering |= sources
        for storage in _storages(tensors_in((result, op.written))):
            self._sources[storage] = self._sources.get(storage, frozenset()) | sources
        return result

    def _sources_of(self, values: Iterable[Any]) -> frozenset[Source]:
        return frozenset().union(*(self._sources.get(storage, ()) for storage in _storages(values)))


def _storages(values: Iterable[Any]) -> list[Any]:
    return [value.untyped_storage() for value in values if isinstance(value, Tensor) and value.layout is torch.strided]


def _zeros_for(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.name in PRODUCTS:
        left, right = args[PRODUCTS[op.name] :][:2]
        return left.new_zeros((*left.shape[:-1], right.shape[-1]))
    if op.name == "_grouped_mm":  # its meta kernel refuses a weight's zero strides too
        left, right = args[:2]
        groups = args[2].shape if left.ndim == right.ndim == 2 else left.shape[:-2] if right.ndim == 3 else ()
        return left.new_zeros((*groups, left.shape[-2], right.shape[-1]))
    if op.name == _ATTENTION:  # whose meta kernel is slow
        query = args[0]
        return torch.zeros_like(query), query.new_zeros(query.shape[:-1], dtype=wide(query.dtype))
    meta_args, meta_kwargs = tree_map(
        lambda each: each.to("meta") if isinstance(each, Tensor) else each, (args, kwargs)
    )
    return tree_map(lambda each: torch.zeros_like(each, device=args[0].device), op.run(*meta_args, **meta_kwargs))
