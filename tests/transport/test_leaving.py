"""Ranks that exit, raise or are killed, in a job with no launcher that would end the others."""

import os
import re

import pytest

from tests.runtime.processes import python, script

# Ranks 1 to 3 go, each in its own way, and rank 0 calls on each. Rank 3 leaves a child that holds its files open.
JOB = """
    import os, signal, sys, time, torch, torch.distributed as dist
    import shardwise as sw

    rank = next((rank for rank in (1, 2, 3) if os.fork() == 0), 0)
    dist.init_process_group("shardwise", store=dist.FileStore(sys.argv[1], 4), rank=rank, world_size=4)
    pairs = {peer: dist.new_group([0, peer]) for peer in (1, 2, 3)}
    sw.collectives.barrier()
    if rank == 1:
        sw.collectives.send(torch.ones(2_000_000), 0)
        sys.exit()
    if rank == 2:
        raise KeyError("missing")
    if rank == 3:
        if os.environ["SHARDWISE_TRANSPORT"] == "shm" and os.fork() == 0:
            time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)

    time.sleep(0.5)
    print(sw.collectives.recv(1).sum().item())
    for peer, pair in pairs.items():
        for call in (lambda: dist.all_reduce(torch.ones(3), group=pair), lambda: sw.collectives.recv(peer)):
            start = time.monotonic()
            try:
                call()
            except sw.CollectiveError as error:
                print(time.monotonic() - start < 2, repr(str(error)))
"""


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_lost_peer_is_named_with_its_fate(transport, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    segments = set(os.listdir("/dev/shm"))
    code, output, errors = python(script(tmp_path, JOB), tmp_path / "store")
    assert code == 0, errors
    total, *lines = output.splitlines()
    assert total == "2000000.0"  # a message outlives its sender
    fates = ["rank 1 has exited", "rank 2 raised KeyError", "rank 3 was killed"]
    for line, fate in zip(lines[::2], fates, strict=True):
        assert re.match(rf"True .{fate}.*rank 0: all_reduce\(sum\) float32\[3\].*script\.py:\d+", line), line
    assert len(lines) == 6 and all(re.match(r"True .*rank \d (has exited|raised|was killed)", line) for line in lines)
    assert set(os.listdir("/dev/shm")) <= segments
