"""The `start_` calls of a Group: several at once, among blocking ones, and waited for in any order."""

import pytest
import torch

import shardwise as sw
from shardwise.runtime.world import current


def start_everything(rank, device="cpu"):
    group = current().everyone

    def values(member, dtype=torch.float64):
        return (torch.arange(6, device=device) + member).to(dtype)

    total = sum(values(member) for member in range(3))
    summed, narrow, share, whole, dealt = (torch.empty(n, device=device).double() for n in (6, 6, rank + 1, 6, 6))
    narrow, told = narrow.to(torch.float8_e4m3fn), values(rank)
    waits = [
        group.start_all_reduce([values(rank)], [summed], "avg", 3.0),
        group.start_all_reduce([values(rank, narrow.dtype)], [narrow], "max"),
        group.start_reduce_scatter([values(rank)], [share], [[1, 2, 3]]),
        group.start_all_gather([values(rank)[: rank + 1]], [whole], [[1, 2, 3]]),
        group.start_all_to_all(values(rank), dealt, [2] * 3, [2] * 3),
        group.start_broadcast([told], 1),
        group.start_barrier(),
    ]
    assert group.exchange(bytes([rank]), "between") == [b"\0", b"\1", b"\2"]
    for wait in waits[:: 1 if rank else -1]:
        wait()
    torch.testing.assert_close(summed, total)
    assert narrow.double().tolist() == values(2).tolist()
    assert share.tolist() == total.split([1, 2, 3])[rank].tolist()
    assert whole.tolist() == [0, 1, 2, 2, 3, 4]
    assert dealt.tolist() == [2 * rank + member + i for member in range(3) for i in range(2)]
    assert told.tolist() == values(1).tolist()


def test_simulated():
    sw.simulate(start_everything, ranks=3)


@pytest.mark.parametrize("transport", ["shm", pytest.param("gloo", marks=pytest.mark.slow)])
def test_processes(transport, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    sw.launch(start_everything, ranks=3)
