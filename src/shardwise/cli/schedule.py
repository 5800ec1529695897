"""`shardwise schedule`: draws a pipeline schedule."""

import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardwise.pipelining import drawing, make_schedule
from shardwise.pipelining.named_schedules import SCHEDULES

_COLOURS = {"F": "blue", "B": "green", "I": "yellow", "W": "magenta"}


def schedule(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(SCHEDULES)}.")],
    ranks: Annotated[int, typer.Option(metavar="N", help="Ranks in the pipeline.")] = 4,
    microbatches: Annotated[int, typer.Option(metavar="N", help="Microbatches in a step.")] = 8,
    stages_per_rank: Annotated[
        int | None, typer.Option(metavar="N", help="For the interleaved and looped schedules; 2 by default.")
    ] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the timeline as a picture.")] = None,
) -> None:
    """Draw a pipeline schedule, with its bubble (idle share) and peak live microbatches."""
    made = make_schedule(name, ranks, microbatches, stages_per_rank)
    if svg is not None:
        svg.write_text(drawing.svg(made), encoding="utf-8")
    # Redirected, the timeline keeps a line for each rank, which Schedule.parse can read.
    timeline = drawing.folded(made, shutil.get_terminal_size().columns) if sys.stdout.isatty() else str(made)
    coloured = re.sub(r"\d+([FBIW])\d+-*", lambda action: typer.style(action[0], fg=_COLOURS[action[1]]), timeline)
    kinds = ", ".join(f"{kind} {meaning}" for kind, meaning in drawing.KINDS.items())
    typer.echo(f"{drawing.title(made)}\n\n{coloured}\n")
    typer.echo(f"An action is stage, kind ({kinds}) and microbatch.\n{drawing.figures(made)}")
