"""A job on two hosts, which are network namespaces joined by a cable of their own."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.runtime.processes import python, script

# The first host has ranks 0 and 1, and the second has rank 2. Both live in a process namespace that ends with this.
HOSTS = """
    set -e
    start() {
        ip link set lo up && ip address add "192.0.2.$2/24" dev "$1" && ip link set "$1" up
        GLOO_SOCKET_IFNAME=$1 "$PYTHON" -m torch.distributed.run --nnodes 2 --node-rank $(($2 - 1)) \\
            --nproc-per-node "$3" --master-addr 192.0.2.1 --local-addr "192.0.2.$2" \\
            --max-restarts "$RESTARTS" "$JOB"
    }
    export -f start
    unshare --net bash -c 'until ip link show far >/dev/null 2>&1; do sleep 0.05; done; start far 2 1' &
    second=$!
    until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
    ip link add near type veth peer name far netns $second
    start near 1 2
    wait $second
"""
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]

JOB = """
    import copy, json, os, torch, torch.distributed as dist
    import shardwise as sw
    from shardwise import collectives

    def train(model, step):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in (7, 2, 9):
            step(torch.randn(rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(rows)))
            optimizer.step()
            optimizer.zero_grad()

    dist.init_process_group("shardwise")
    rank, report = dist.get_rank(), {}
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)).double()
    stock = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
    ours = sw.parallelize(copy.deepcopy(plain), sw.make_mesh(dp=3))
    train(plain, lambda x: plain(x).square().mean().backward())
    with sw.record() as log:
        train(ours, lambda x: ours(x).square().mean().backward())
        train(stock, lambda x: (stock(x[rank::3]).square().sum() * 3 / (2 * len(x))).backward())
    torch.testing.assert_close(ours.full_state_dict(), plain.state_dict())
    torch.testing.assert_close(stock.module.state_dict(), plain.state_dict())
    report["training"] = sorted({event.transport for event in log})

    for pair in ([1, 0], [2, 1]):
        if rank in pair:
            with sw.record() as log:
                assert collectives.all_gather(torch.tensor([rank]), group=pair, sizes=[1, 1]).tolist() == pair
            report[str(pair)] = log[0].transport
    try:
        collectives.all_reduce(torch.ones(2 + rank // 2))
    except sw.CollectiveError as error:
        report["error"] = str(error)
    with open(f"{os.path.dirname(__file__)}/{rank}.json", "w") as file:
        json.dump(report, file)
"""


def run_on_two_hosts(job, folder, restarts=0, **settings):
    try:
        cable = ["ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
        subprocess.run([*ISOLATED, *cable], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}")

    settings |= {"PYTHON": sys.executable, "JOB": str(script(folder, job)), "RESTARTS": str(restarts)}
    command = ["timeout", "-s", "KILL", "240", *ISOLATED, "bash", script(folder, HOSTS, "hosts.sh")]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_training_on_two_hosts(tmp_path):
    run_on_two_hosts(JOB, tmp_path, SHARDWISE_CHECK="1")
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    errors = [report.pop("error") for report in reports]
    assert reports == [
        {"training": ["gloo"], "[1, 0]": "shm"},
        {"training": ["gloo"], "[1, 0]": "shm", "[2, 1]": "gloo"},
        {"training": ["gloo"], "[2, 1]": "gloo"},
    ]
    for text in errors:
        assert "rank 1: all_reduce(sum) float32[2]" in text and "rank 2: all_reduce(sum) float32[3]" in text
        assert "script.py:" in text


TRAIN = ["train", "--mesh", "dp=3", "--steps", "5", "--seq-len", "16", "--dropout", "0.1", "--json"]
LOSING_A_RANK = f"""
    import itertools, os, signal
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from shardwise.cli import main

    steps = itertools.count(1)
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("2", "0"):
        register_optimizer_step_post_hook(lambda *_: next(steps) == 4 and os.kill(os.getpid(), signal.SIGKILL))
    main([*{TRAIN}, "--out", "broken", "--save-every", "2", "--resume"])
"""


@pytest.mark.slow
def test_a_job_that_loses_a_rank_restarts_and_ends_with_the_weights_of_an_unbroken_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    output = run_on_two_hosts(LOSING_A_RANK, tmp_path, restarts=1)
    assert [json.loads(line)["step"] for line in output.splitlines()] == [1, 2, 3, 3, 4, 5]
    assert python("-m", "shardwise", *TRAIN, "--out", "unbroken", cwd=tmp_path)[0] == 0
    broken, unbroken = (load_file(tmp_path / name / "model/model.safetensors") for name in ("broken", "unbroken"))
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
