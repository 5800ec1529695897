"""The norm layers and the recurrent layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shardwise as sw
from tests.tensor.oracle import assert_matches, grid, values, whole
from tests.tensor.rules.cases import COLUMNS, LAST, ROWS, WHOLE, table

GAINS = [((4,), None), ((4,), WHOLE)]


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


test_norms = table(
    {
        "batch norm on batch": (batch_norm, [((2, 4, 3), ROWS), *GAINS], "all_reduce all_reduce"),
        "batch norm on channels": (batch_norm, [((2, 4, 3), COLUMNS), *GAINS], ""),
        "batch norm in eval": (lambda x: F.batch_norm(x, values(4), values(4).exp()), [((2, 4, 3), ROWS)], ""),
        "group norm on batch": (group_norm, [((2, 4, 3), ROWS), *GAINS], ""),
        "group norm between groups": (group_norm, [((2, 4, 3), COLUMNS), *GAINS], ""),
        "group norm on width": (group_norm, [((2, 4, 5), LAST), *GAINS], "all_reduce all_reduce"),
        # A rank's stand-in for its empty piece has variance 0.
        "group norm without eps": (lambda x, w: F.group_norm(x, 2, w, eps=0), [((2, 4, 3), ROWS), GAINS[0]], ""),
        "instance norm": (F.instance_norm, [((2, 4, 3), ROWS)], ""),
        "layer norm of a cut dim": (lambda x: F.layer_norm(x, (5,)), [((2, 5), LAST)], "all_reduce all_reduce"),
        "softmax of a cut dim": (lambda x: x.softmax(0), [((2, 5), ROWS)], "all_reduce all_reduce"),
        "cosine_similarity": (F.cosine_similarity, [((2, 5), ROWS), ((1, 5), None)], ""),
    }
)


@pytest.mark.parametrize("placement", [ROWS, COLUMNS, LAST], ids=str)
@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=None), nn.InstanceNorm1d(4, track_running_stats=True)]
)
def test_running_statistics_are_those_of_the_whole_batch(layer, placement):
    def two_steps_then_eval(layer, place):
        outputs = [layer(place(values(rows, 4, 5) + 3)) for rows in (2, 7)]
        outputs.append(layer.eval()(place(values(4, 4, 5))))
        return [whole(each) for each in outputs], dict(layer.state_dict())

    def on_rank(rank, layer):
        return two_steps_then_eval(layer, lambda x: sw.distribute_tensor(x, grid(3), [placement]))

    layer = copy.deepcopy(layer).double()
    results = sw.simulate(on_rank, (layer,), ranks=3)
    torch.testing.assert_close(results, [two_steps_then_eval(layer, lambda x: x)] * 3)


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        nn.GRU(3, 4),
        nn.RNN(3, 4),
        nn.LSTMCell(3, 4),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_recurrent_layers_send_nothing_on_batch(layer):
    names, weights = zip(*layer.double().named_parameters(), strict=True)
    shape, dim = ((2, 3), 0) if isinstance(layer, nn.LSTMCell) else ((2, 2, 3), int(not layer.batch_first))

    def call(x, *weights):
        return torch.func.functional_call(copy.deepcopy(layer), dict(zip(names, weights, strict=True)), (x,))

    assert_matches(call, [values(*shape), *weights], [sw.Shard(dim), *[None] * len(weights)], ops=[])
