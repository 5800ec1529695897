"""`shardwise run`: one process for each rank of a script."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli import options
from shardwise.cli.messages import exit_on_failure
from shardwise.runtime import cluster, world
from shardwise.runtime.launcher import job, launching


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file that every rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARG", help="Passed on to the script.")] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", min=1, help="How many ranks. By default one for each GPU, else 2.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="The longest that one rank waits for another, in seconds.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Run a script on several ranks of this host."""
    world.check_timeout(timeout)
    cluster.check_only_task("`shardwise run`")
    if not Path(script).is_file():
        raise ValueError(f"There is no script {script}. Give the path of a Python file.")
    task = functools.partial(launching.run_script, script, arguments or [])
    exit_on_failure(job.run_job(task, ranks or launching.default_ranks(), timeout=timeout), name_rank=True)
