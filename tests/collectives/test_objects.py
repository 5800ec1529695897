import dataclasses
import threading

import pytest
import torch

import shardwise as sw
from shardwise import collectives


def pass_round(rank):
    @dataclasses.dataclass
    class Sample:
        tokens: torch.Tensor
        name: str

    def tree(owner):
        shared = torch.arange(6.0).view(2, 3).t() + owner
        scalars = (torch.tensor(True), torch.tensor(1j).conj(), torch.empty(0, 2), None, 4)
        return {"sample": Sample(shared, "a"), "again": shared, "scalars": scalars}

    group = [2, 0, 1]
    member = group.index(rank)
    sent = tree(rank)
    sent["again"].requires_grad_()
    collectives.send(sent, (member + 1) % 3, group=group)
    collectives.send("second", (member + 1) % 3, group=group)
    sent["again"].detach().zero_()

    got, expected = collectives.recv((member - 1) % 3, group=group), tree(group[member - 1])
    assert got["sample"].tokens is got["again"]
    assert not got["again"].requires_grad
    torch.testing.assert_close((got["again"], got["scalars"]), (expected["again"], expected["scalars"]))
    assert collectives.recv((member - 1) % 3, group=group) == "second"
    collectives.barrier(("any", 1), group=group)
    answers = collectives.all_gather_object({"text": "x" * rank * 1000, "rank": torch.tensor(rank)}, group=group)
    assert [(len(each["text"]), each["rank"].item()) for each in answers] == [(2000, 2), (0, 0), (1000, 1)]


def test_any_value_arrives_whole_and_in_order():
    sw.simulate(pass_round, ranks=3)


def test_gathered_objects_are_copies():
    mine = [1]
    assert sw.simulate(lambda rank: collectives.all_gather_object(mine)[rank].append(2), ranks=2) == [None, None]
    assert mine == [1]


@pytest.mark.parametrize("call", [collectives.all_gather_object, lambda value: collectives.send(value, 0)])
def test_a_value_that_cannot_be_sent(call):
    with pytest.raises(TypeError, match="cannot be sent"):
        call({"lock": threading.Lock()})


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn, torch.bfloat16])
def test_a_gathered_object_holds_tensors_of_any_dtype_without_the_rest_of_their_storage(dtype):
    def work(rank):
        with sw.record() as log:
            gathered = collectives.all_gather_object({"part": torch.full((100_000,), rank).to(dtype)[:2]})
        assert log[0].nbytes < 1000
        return [(each["part"].dtype, each["part"].tolist()) for each in gathered]

    assert sw.simulate(work, ranks=2) == [[(dtype, [0, 0]), (dtype, [1, 1])]] * 2
