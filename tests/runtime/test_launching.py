import contextlib
import importlib.util
import os
import signal
import sys
import time
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import collectives
from tests.runtime.processes import Command, python, script

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


def listening_addresses(*pids):
    sockets = set()
    for pid in pids:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(link))
    tables = [path.read_text() for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_a_closure_runs_as_the_caller_would_run_it(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    offset = torch.tensor(100.0)

    def work(rank, x):
        total = torch.tensor(rank + 1.0)
        dist.all_reduce(total)
        pair = dist.new_group([0, 1])
        with pytest.raises(sw.FallbackWarning):
            warnings.warn("slow", sw.FallbackWarning, stacklevel=1)
        return {
            "value": (x.requires_grad_() * rank + offset)[::2],
            "rare": [torch.tensor([rank], dtype=dtype) for dtype in (torch.uint32, torch.bfloat16, torch.bool)],
            "empty": torch.empty(0, 3),
            "sums": (total.item(), collectives.all_reduce(total, group=pair).item()),
            "random": torch.rand(1).item(),
            "threads": torch.get_num_threads(),
            "listening": listening_addresses(os.getpid(), os.getppid()),
            "pids": (os.getpid(), os.getppid()),
        }

    results = sw.launch(work, (torch.arange(4.0),))
    following = torch.rand(1).item()
    assert [result["value"].tolist() for result in results] == [[100, 100], [100, 102]]
    assert [(x.dtype, x.item()) for x in results[1]["rare"]] == [
        (torch.uint32, 1),
        (torch.bfloat16, 1),
        (torch.bool, 1),
    ]
    for result in results:
        assert (result["sums"], result["random"], result["empty"].shape) == ((3, 6), following, (0, 3))
        assert 1 <= result["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)
        assert result["listening"]
        assert result["listening"] <= LOOPBACK
        assert not any(Path(f"/proc/{pid}").exists() for pid in result["pids"])


def fail_on_rank_1(rank, how, clock):
    """Rank 0 is waiting for rank 1 when it fails, and rank 2 is busy."""
    collectives.barrier()
    if rank == 1:
        clock.write_text(str(time.monotonic()))
        if how == "raise":
            raise KeyError("the real cause")
        if how == "exit":
            os._exit(3)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2:
        time.sleep(600)
    if how == "kill":
        dist.recv(torch.empty(1), 1)
    collectives.recv(1)


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "in fail_on_rank_1.*KeyError: 'the real cause'"), ("kill", "SIGKILL"), ("exit", "exited with code 3")],
)
def test_the_first_failure_ends_the_job_at_once(how, message, tmp_path):
    with pytest.raises(sw.RankError, match=f"(?s)rank 1 .*{message}") as caught:
        sw.launch(fail_on_rank_1, (how, tmp_path / "clock"), ranks=3)
    assert caught.value.rank == 1
    assert time.monotonic() - float((tmp_path / "clock").read_text()) < 5


def test_a_timeout_names_the_late_rank():
    def work(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        collectives.barrier()

    with pytest.raises(sw.RankError, match=r"timed out after 1 s of waiting for rank 1"):
        sw.launch(work, timeout=1)


def test_a_module_off_the_path_is_found_but_its_result_cannot_come_back(tmp_path, monkeypatch):
    path = script(tmp_path, "import threading\ndef work(rank): return threading.Lock()")
    spec = importlib.util.spec_from_file_location("not.on.the_path", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "not", types.ModuleType("not"))
    monkeypatch.setitem(sys.modules, spec.name, module)
    with pytest.raises(sw.RankError, match="The result cannot be sent back"):
        sw.launch(module.work, ranks=1)


def test_a_script_with_or_without_a_guard(tmp_path):
    text = """
        import dataclasses, torch, shardwise as sw

        @torch.library.custom_op("demo::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        @dataclasses.dataclass
        class Answer:
            value: int

        def work(rank):
            return Answer(twice(torch.tensor(rank)).item())

        if __name__ == "__main__":
            assert sw.launch(work) == [Answer(0), Answer(2)]
    """
    assert python(script(tmp_path, text))[0::2] == (0, "")
    text = """
        import shardwise as sw
        print("once")
        base = 5
        def work(rank):
            return base + rank
        print(sw.launch(work))
    """
    assert python(script(tmp_path, text)) == (0, "once\n[5, 6]\n", "")


def test_a_module_that_launches_when_it_is_imported(tmp_path):
    script(tmp_path, "import shardwise as sw\ndef work(rank): ...\nsw.launch(work)", "eager.py")
    code, _, errors = python("-c", "import eager", cwd=tmp_path)
    assert code == 1
    assert errors.count('Put the call under `if __name__ == "__main__":`') == 1


def test_code_without_a_file_as_in_a_notebook():
    cell = (
        "import torch, shardwise as sw\n"
        "class Model(torch.nn.Linear): ...\n"
        "def work(rank, model): return Model(1, 1) if isinstance(model, Model) else None\n"
        "for start in sw.launch, sw.simulate: print([type(m) is Model for m in start(work, (Model(1, 1),), ranks=2)])"
    )
    assert python("-c", cell) == (0, "[True, True]\n" * 2, "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_nothing_outlives_the_launcher(number, tmp_path):
    text = """
        import signal, subprocess, time, shardwise as sw

        def work(rank):
            subprocess.Popen("sleep 600 &", shell=True, start_new_session=True).wait()
            if rank == 1:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            sw.collectives.barrier()
            print("running")
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sw.launch(work)
    """
    with Command(script(tmp_path, text)) as command:
        assert [command.line(), command.line()] == ["running\n"] * 2
        assert len(command.processes()) == 6
        command.process.send_signal(number)
        assert command.finish()[0] == -number


def test_under_torchrun_the_function_runs_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    text = """
        import os, torch, shardwise as sw
        results = sw.launch(lambda rank: (os.getpid(), sw.collectives.all_reduce(torch.tensor(rank + 1)).item()))
        assert results[sw.rank()] == (os.getpid(), 3) and len(results) == 2
    """
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    code, _, errors = python("-m", "torch.distributed.run", *options, script(tmp_path, text))
    assert code == 0, errors
