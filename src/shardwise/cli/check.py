"""`shardwise check`: a thin layer over `sw.check`."""

from typing import Annotated

import torch
import typer

from shardwise.cli import options
from shardwise.cli.data.documents import open_corpus
from shardwise.cli.messages import MISTAKES, say
from shardwise.cli.sources import open_source
from shardwise.errors import RankError
from shardwise.runtime.launcher.launching import default_ranks


def check(
    mesh: Annotated[str, typer.Option(metavar="SPEC", help=options.MESH_HELP)],
    model: options.Model = None,
    data: options.Data = None,
    text_field: options.TextField = None,
    batch_size: options.BatchSize = 8,
    seq_len: options.SeqLen = None,
    seed: options.Seed = 0,
    microbatches: options.Microbatches = None,
    schedule: options.ScheduleName = "1f1b",
    device: options.Device = None,
) -> None:
    """Simulate a mesh, and compare its loss and gradients with one device's."""
    from shardwise import training

    sizes = options.read_mesh(mesh, default_ranks())
    chosen = options.pipeline_options(sizes, microbatches, schedule)
    corpus, source = open_corpus(data, text_field), open_source(model)
    length = options.sequence_length(source, seq_len, default=32)
    torch.manual_seed(seed)
    module, needed = source.build(length, 0.0, sizes, whole=True)
    batch = source.inputs(next(source.batches(corpus, batch_size or 8, length, seed or 0)))
    try:
        report = training.check(module, batch, options.mesh_text(sizes), **chosen, **needed)
    except RankError as error:
        if isinstance(error.__cause__, MISTAKES):
            raise error.__cause__ from None
        say(f"error: {error}")
        raise typer.Exit(1) from None
    print(report)
    raise typer.Exit(0 if report.ok else 1)
