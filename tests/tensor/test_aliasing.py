"""Where one device gives a view, a write to either side reaches the other; where it copies, none does."""

import contextlib

import pytest
import torch

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.tensor.oracle import assert_matches, grid, placed, values, whole

VIEWS = {
    "row": lambda x: x[1],
    "number": lambda x: x[4, 2],
    "reshape": lambda x: x.view(4, 9),
    "view of a view": lambda x: x.view(-1)[5:29].view(4, 6).t()[1:],
    "fallback": lambda x: x.unfold(0, 2, 2),
    "diagonal": lambda x: x.diagonal(),
    "detached": lambda x: x.view(9, 4).detach(),
    "data": lambda x: x.view(4, 9).data,
    "copy by reshape": lambda x: x.t().reshape(-1),
    "copy by contiguous": lambda x: x[:, :2].contiguous(),
}
PLACEMENTS = [Shard(0, (5, 0, 1)), Shard(1), Shard(0, blocks=2), Partial(), Replicate()]
pytestmark = pytest.mark.filterwarnings("ignore::shardwise.errors.FallbackWarning")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", VIEWS)
def test_writes(name, mode):
    def program(x):
        view, seen = VIEWS[name](x), []
        for write in (lambda: view.add_(1), lambda: x.mul_(2), lambda: x.data.sub_(3), lambda: view.relu_()):
            write()
            seen += [whole(x).clone(), whole(view).clone()]
        return seen

    def body(rank):
        with mode():
            for placement in PLACEMENTS:
                sharded = placed(values(6, 6), grid(3), [placement]).detach()
                torch.testing.assert_close(program(sharded), program(values(6, 6)))

    sw.simulate(body, ranks=3)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
@pytest.mark.parametrize("name", ["row", "number", "reshape", "view of a view", "diagonal"])
def test_gradients_follow_the_writes(name, placement):
    def program(x):
        x = x * 1
        view = VIEWS[name](x)
        view.mul_(3)
        x.add_(x.sum(0))
        return x, view

    assert_matches(program, [values(6, 6)], [placement])


def test_plain_targets_and_out_arguments_are_written():
    def program(x):
        plain, out = torch.zeros(5, 4, dtype=x.dtype), torch.empty_like(x)
        plain += x
        plain[1:3] = x[:2] * 2
        grown = torch.empty(0, dtype=x.dtype)
        assert torch.mul(x.detach(), 2, out=out) is out
        torch.sum(x.detach(), 0, out=grown)
        return plain, out, grown, torch.cummax(x.detach(), 0, out=(torch.empty_like(x), torch.empty_like(x).long()))

    assert_matches(program, [values(5, 4)], [Shard(0)])
