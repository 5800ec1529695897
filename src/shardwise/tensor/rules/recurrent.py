"""Recurrent layers and their cells, on batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.rules.labelled import run_filled
from shardwise.tensor.rules.random import with_agreed_seed
from shardwise.tensor.solver import Dims, Labels, Shapes


def _recurring(shapes: Shapes, input: Dims, state: Dims, states: int, outputs: int) -> Labels:
    """For an input, its states, and then weights. The last `states` of the outputs are the new states."""
    weights = [(None,) * len(shape or ()) for shape in shapes[1 + states :]]
    return Labels([input, *[state] * states, *weights], [*[input] * outputs, *[state] * states])


def _states(hx: Any) -> Sequence[Tensor]:
    return [hx] if isinstance(hx, Tensor) else hx


@rule("torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu")
def layer(func: Op, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or isinstance(args[3], list | tuple):  # a packed sequence has one more argument before the weights
        return with_agreed_seed(func, *args, **kwargs)
    input, hx, weights, *options = args
    _, layers, dropout, training, _, batch_first = options
    if dropout and training and layers > 1:
        return with_agreed_seed(func, *args)
    count = len(_states(hx))

    def on_shards(shard: Tensor, *rest: Tensor) -> Any:
        return func(shard, rest[0] if isinstance(hx, Tensor) else rest[:count], rest[count:], *options)

    steps = ("batch", None, None) if batch_first else (None, "batch", None)
    return run_filled(_recurring, on_shards, (input, *_states(hx), *weights), steps, (None, "batch", None), count, 1)


@rule("torch.lstm_cell torch.gru_cell torch.rnn_tanh_cell torch.rnn_relu_cell")
def cell(func: Op, input: Tensor, hx: Any, /, *weights: Tensor | None) -> Any:
    count = len(_states(hx))

    def on_shards(shard: Tensor, *rest: Tensor) -> Any:
        return func(shard, rest[0] if isinstance(hx, Tensor) else rest[:count], *rest[count:])

    dims = ("batch", None)
    return run_filled(_recurring, on_shards, (input, *_states(hx), *weights), dims, dims, count, 0)
