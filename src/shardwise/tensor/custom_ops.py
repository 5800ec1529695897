"""Users' own ops: `local_map` runs one on the shards, and `register_rule` labels its dims."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise._torch.pytree import tree_flatten, tree_unflatten
from shardwise._torch.tensors import OpOverload, OpOverloadPacket, never_compiled
from shardwise.tensor.constructors import learned_layout
from shardwise.tensor.dispatch import RULES
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.operands import lifted, mesh_of, result_of
from shardwise.tensor.placements import Placement
from shardwise.tensor.redistribute import connected
from shardwise.tensor.reduce_ops import as_sums, with_reduce_ops
from shardwise.tensor.solver import equation, run
from shardwise.tensor.watching import shows_shards


def local_map(fn: Callable[..., Any], out_placements: Any) -> Callable[..., Any]:
    """Makes a function of DTensors from `fn`, a function of their shards.

    `out_placements` is the placements of the one output, or has an entry for each output: placements, or None for a
    value that is not a tensor. The ranks' gradients for a replicated or plain input are summed.
    """
    single = out_placements is None or all(isinstance(each, Placement) for each in out_placements)
    per_output: Sequence[Any] = [out_placements] if single else out_placements

    @functools.wraps(fn)
    @never_compiled
    @shows_shards
    def mapped(*args: Any, **kwargs: Any) -> Any:
        values, structure = tree_flatten((args, kwargs))
        if DTensor not in map(type, values):
            return fn(*args, **kwargs)
        mesh = mesh_of(values)
        mirrors = [value._mirror for value in values if isinstance(value, DTensor) and value._mirror is not None]
        for mirror in mirrors:
            mirror.refresh()
        shards = [lifted(value, mesh)._local if isinstance(value, Tensor) else value for value in values]
        args, kwargs = tree_unflatten(shards, structure)
        outputs, structure = tree_flatten(fn(*args, **kwargs))
        for mirror in mirrors:
            mirror.refresh()  # which carries back what `fn` wrote
        if len(outputs) != len(per_output):
            raise ValueError(f"The function gave {len(outputs)} outputs, but out_placements has {len(per_output)}.")
        results = []
        for output, placements in zip(outputs, per_output, strict=True):
            if isinstance(output, Tensor) != (placements is not None):
                raise ValueError("out_placements needs placements for each tensor output, and None for any other.")
            if placements is not None:
                layout, output = learned_layout(output, mesh, as_sums(placements)), connected(output, shards)
                plain_sum = as_sums(placements) == tuple(placements)
                output = result_of(output, layout) if plain_sum else with_reduce_ops(wrap(output, layout), placements)
            results.append(output)
        return tree_unflatten(results, structure)

    return mapped


def register_rule(op: Callable[..., Any], labels: str) -> None:
    """Teaches the library an op, by labels for the dims of its tensors and outputs, like `"b i, o i -> b o"`.

    Dims with one label are sharded alike, and a label that no output has is summed over. `_` is a dim that must stay
    whole, and `...` stands for any number of dims. `op` is a `torch.library` op, or any function that honours
    `__torch_function__`.
    """
    labeller = equation(labels)
    wanted = labels.partition("->")[0].count(",") + 1

    def labelled(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values, structure = tree_flatten((args, kwargs))
        places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
        if len(places) != wanted:
            raise ValueError(f"The rule {labels!r} labels {wanted} tensors, but the call has {len(places)}.")

        def on_shards(*shards: Tensor) -> Any:
            swapped = dict(zip(places, shards, strict=True))
            args, kwargs = tree_unflatten([swapped.get(place, value) for place, value in enumerate(values)], structure)
            return func(*args, **kwargs)

        return run(labeller, on_shards, [values[place] for place in places])

    op = getattr(op, "_opoverload", op)
    if not callable(op):
        raise TypeError(f"register_rule takes an op, such as torch.ops.mylib.myop, not {op!r}.")
    spellings = [op]
    if isinstance(op, OpOverloadPacket):
        spellings += [getattr(op, name) for name in op.overloads()]
    elif isinstance(op, OpOverload) and len(op.overloadpacket.overloads()) == 1:
        spellings.append(op.overloadpacket)
    RULES.update(dict.fromkeys(spellings, labelled))
