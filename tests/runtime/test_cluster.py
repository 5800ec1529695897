import os
import socket

import pytest

import shardwise as sw
from shardwise.runtime import cluster, devices
from tests.runtime.processes import Command, script

ADDRESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
MPICH = {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALRANKID": "1"}
DAEMONS = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    "task",
    [
        SRUN,
        SRUN | {"WORLD_SIZE": "4"},
        SRUN | {"PMI_SIZE": "4", "PMI_RANK": "3"},
        OPEN_MPI,
        DAEMONS | OPEN_MPI,
        DAEMONS | MPICH,
    ],
)
def test_a_task_becomes_a_rank(task, monkeypatch):
    monkeypatch.setattr(os, "environ", task | ADDRESS)
    assert cluster.started_by_launcher()
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["3", "4", "1"]


@pytest.mark.parametrize(
    "alone",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # a batch script
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"SLURM_PTY_PORT": "1"},
        SRUN | {"WORLD_SIZE": "1"},
    ],
)
def test_what_runs_alone(alone, monkeypatch):
    monkeypatch.setattr(os, "environ", alone)
    assert not cluster.started_by_launcher()
    cluster.check_only_task("it")


def test_torchrun_within_srun_numbers_the_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", SRUN | ADDRESS | {"RANK": "9", "WORLD_SIZE": "16"})
    assert cluster.started_by_launcher() and os.environ["RANK"] == "9"


def test_tasks_that_cannot_form_one_job_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(SRUN))
    with pytest.raises(ValueError, match=r"srun has started 4 tasks.*MASTER_ADDR.*WORLD_SIZE=1"):
        sw.launch(print)
    with pytest.raises(ValueError, match="a separate job in each"):
        cluster.check_only_task("it")
    os.environ.update(ADDRESS, WORLD_SIZE="8")
    with pytest.raises(ValueError, match="WORLD_SIZE is 8"):
        cluster.started_by_launcher()


@pytest.mark.slow
def test_tasks_join_one_job(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, value in (SRUN | ADDRESS | {"MASTER_PORT": port, "SLURM_STEP_NUM_TASKS": 2}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    path = script(tmp_path, "import shardwise as sw; print(sw.collectives.all_gather_object(sw.rank()))")

    def task(number):
        monkeypatch.setenv("SLURM_PROCID", str(number))
        return Command(path)

    with task(0) as first, task(1) as second:
        assert [each.finish()[:2] for each in (first, second)] == [(0, "[0, 1]\n")] * 2


def test_an_unknown_device_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWISE_DEVICE", "gpu")
    with pytest.raises(ValueError, match="auto, cpu or cuda"):
        devices.gpu_count()
