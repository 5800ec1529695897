"""Compiles a recording, and runs it on this rank's shards."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardwise._torch import compiler
from shardwise._torch.patches import function_apply
from shardwise._torch.tensors import shares_storage
from shardwise.errors import ShardwiseError
from shardwise.tensor.aliasing import LIVE_MIRRORS
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.training.compiling.recording import Recording, shard_of

BACKEND = "inductor"

_MOST_PROGRAMS = 256
_programs: dict[Hashable, compiler.Program] = {}
"""By all that decides the kernels. Microbatches and simulated ranks are recorded one by one, but are mostly alike."""


class LocalGraph:
    def __init__(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        module, self._table, self._layouts, self._order, self._reaches = recording
        names = dict.fromkeys(node.target for node in module.graph.find_nodes(op="get_attr"))
        self._constants = [getattr(module, name) for name in names] + [self._table.handle]
        examples = [*self._constants, *map(shard_of, inputs)]
        kinds = tuple((each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in examples)
        key = (BACKEND, module.code, kinds, torch.is_grad_enabled())
        if key not in _programs:
            if len(_programs) >= _MOST_PROGRAMS:
                del _programs[next(iter(_programs))]
            replay = _replaying(module.graph, list(names), list(self._reaches))
            _programs[key] = compiler.compile_function(replay, examples, len(self._layouts), BACKEND)
        self._program = _programs[key]
        self._shared: list[int] | None = None  # the outputs whose memory the compiler uses for another tensor too
        self._gradients = [_Gradient(x.shape, x.stride(), x.dtype, x.device) for x in self._program.gradients]
        if len(self._gradients) != len(self._reaches):
            raise compiler.Uncompilable("the compiler finds other outputs to have gradients than autograd does")

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for each in inputs if LIVE_MIRRORS else ():
            if type(each) is DTensor and each._mirror is not None:
                each._mirror.refresh()
        shards = map(shard_of, inputs)
        outputs = function_apply(_CompiledFunction, self, *shards) if self._reaches else self.forward(shards)[0]
        pairs = zip(outputs, self._layouts, strict=True)
        values = [*inputs, *[shard if layout is None else wrap(shard, layout) for shard, layout in pairs]]
        return [values[place] for place in self._order]

    def forward(self, shards: Iterable[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The outputs, and what backward needs."""
        inputs, count = [*self._constants, *shards], len(self._layouts)
        with torch.no_grad(), compiler.without_autocast():  # its casts are in the graph
            results = list(self._program.forward(inputs.copy()))
            if self._shared is None:
                self._shared = [
                    place
                    for place in range(count)
                    if any(shares_storage(results[place], each) for each in (*inputs, *results[place + 1 :]))
                ]
            for place in self._shared:  # the model may write to it, and nothing would notice
                results[place] = results[place].clone()
        return results[:count], results[count:]

    def without_gradients(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [each for place, each in enumerate(outputs) if place not in self._reaches]

    def backward(self, saved: list[Tensor], given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A weight that only an unused output depends on has no gradient. Zeros would let an optimizer decay it."""
        used: frozenset[int] = frozenset()
        if len(self._reaches) > 1:
            flags = tuple([given[place] is not None for place in self._reaches][:-1])
            given = [*given[:-1], _flags_on(flags, self._gradients[-1].device)]
        for (place, reached), like in zip(self._reaches.items(), self._gradients, strict=True):
            if (grad := given[place]) is not None:
                used |= reached
            if grad is None or grad.stride() != like.strides or grad.is_conj() or grad.is_neg():
                conforming = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)
                grad = conforming.zero_() if grad is None else conforming.copy_(grad)
            saved.append(grad)
        with compiler.without_autocast():
            grads = self._program.backward(saved)[len(self._constants) :]  # type: ignore[misc]
        return [grad if place in used else None for place, grad in enumerate(grads)]


@functools.lru_cache(_MOST_PROGRAMS)
def _flags_on(flags: tuple[bool, ...], device: torch.device) -> Tensor:
    return torch.tensor(flags, dtype=torch.float32, device=device)


class _Gradient(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _CompiledFunction(torch.autograd.Function):
    """By its name, a pipeline knows that its backward cannot be split."""

    @staticmethod
    def forward(ctx: Any, graph: LocalGraph, *shards: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = graph.forward(shards)
        ctx.graph = graph
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*graph.without_gradients(outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ShardwiseError(
                "A compiled block has no second derivative. For create_graph=True, leave out compile=True."
            )
        saved = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # so that the graph can free each as soon as it has been used
        return None, *ctx.graph.backward(saved, given)


def _replaying(graph: fx.Graph, constants: list[Any], differentiable: list[int]) -> Callable[..., Any]:
    """A function of the constants and the graph's inputs, whose forward and backward are those that were recorded."""
    results: Any = graph.output_node().args[0]
    outputs, blanks, grads = results
    calls = [node for node in graph.nodes if node.op == "call_function"]
    turn = calls.index(blanks[0]) if blanks else len(calls)

    def run(nodes: list[fx.Node], values: dict[fx.Node, Any]) -> None:
        for node in nodes:
            if node not in values:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = compiler.run_node(node.target, args, kwargs)

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
            values = {node: inputs[constants.index(node.target)] for node in graph.find_nodes(op="get_attr")}
            values |= zip(graph.find_nodes(op="placeholder"), inputs[len(constants) :], strict=True)
            run(calls[:turn], values)
            ctx.values = values
            results = [values[node].clone() for node in outputs]  # no view, which could not be written to later
            ctx.mark_non_differentiable(*[each for place, each in enumerate(results) if place not in differentiable])
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
            values = dict(ctx.values)
            for blank, place in zip(blanks, differentiable, strict=True):
                like = blank.meta["val"]  # the recorded views count on its strides
                values[blank] = given[place].new_empty_strided(like.shape, like.stride()).copy_(given[place])
            run(calls[turn:], values)
            return *[None] * (len(constants) + 1), *[None if node is None else values[node] for node in grads]

    def replay(*inputs: Tensor) -> Any:
        return Replay.apply(*inputs)

    return replay
