"""`shardwise train`: reads the options, finds what mistakes it can, and starts the ranks."""

import contextlib
import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise._torch import OPTIMIZER_IMPORTS
from shardwise.cli import options
from shardwise.cli.data.documents import open_corpus
from shardwise.cli.messages import exit_on_failure
from shardwise.cli.sources import open_source
from shardwise.cli.train.loop import Training
from shardwise.cli.train.run_folder import RunFolder, Settings
from shardwise.runtime import world
from shardwise.runtime.launcher import job, launching


def train(
    model: options.Model = None,
    data: options.Data = None,
    text_field: options.TextField = None,
    mesh: Annotated[str | None, typer.Option(metavar="SPEC", help=f"{options.MESH_HELP} By default dp=2.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="The step to stop at. By default 100.")] = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    lr: Annotated[float | None, typer.Option(min=0, metavar="X", help="AdamW's constant learning rate.")] = None,
    seed: options.Seed = None,
    dropout: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="P", help="Replaces every dropout rate of the model.")
    ] = None,
    clip: Annotated[float | None, typer.Option(min=0, metavar="X", help="Clip the gradient to this norm.")] = None,
    microbatches: options.Microbatches = None,
    schedule: options.ScheduleName = "1f1b",
    recompute: Annotated[bool, typer.Option("--recompute", help="Activation checkpointing, to save memory.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For the checkpoint and the finished model.")] = None,
    save_every: Annotated[int | None, typer.Option(min=1, metavar="N", help="Steps between checkpoints.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, on any mesh.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline for Perfetto.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write one object for each step to standard output.")] = False,
    device: options.Device = None,
) -> None:
    """Train a causal language model on several ranks."""
    sizes = _mesh_sizes(mesh)
    parallel = options.pipeline_options(sizes, microbatches, schedule) | {"recompute": recompute}
    for name, number in {"lr": lr, "dropout": dropout, "clip": clip}.items():
        if number is not None and not math.isfinite(number):
            raise ValueError(f"--{name} is {number}. Give a finite number.")
    _check_outputs(out, save_every, resume, trace, data)
    folder = None if out is None else RunFolder(out)
    if folder and resume and _is_restartable() and not folder.has_run():
        saved = None  # torchrun gives the first attempt the same command line as the later ones
    else:
        saved = folder.read_settings() if folder and resume else None
    if folder and not resume:
        folder.check_unused()

    def chosen(name: str, given: Any, default: Any = None) -> Any:
        """An option that is left out keeps the value that the resumed run has."""
        return given if given is not None else default if saved is None else getattr(saved, name)

    model, data_path = chosen("model", model), chosen("data", data)
    text_field = chosen("text_field", text_field) if data is None or data.suffix.lower() != ".txt" else text_field
    corpus = open_corpus(None if data_path is None else Path(data_path), text_field)
    source = open_source(model)
    settings = Settings(
        model=os.path.realpath(model) if model and os.path.isdir(model) else model,
        data=None if data_path is None else os.path.abspath(data_path),
        data_fingerprint=corpus.fingerprint,
        text_field=text_field,
        batch_size=chosen("batch_size", batch_size, 8),
        seq_len=options.sequence_length(source, chosen("seq_len", seq_len), default=128),
        seed=chosen("seed", seed, 0),
        dropout=chosen("dropout", dropout, 0.0 if model is None else None),
        clip=chosen("clip", clip),
        lr=chosen("lr", lr, source.lr),
        steps=chosen("steps", steps, 100),
    )
    if folder and saved:
        folder.check_same_run(saved, settings)
    training = Training(settings, source, corpus, sizes, parallel, folder, resume, save_every, trace, as_json)
    leads = not world.started_by_launcher() or os.environ["RANK"] == "0"
    with folder.claimed(settings) if folder and leads else contextlib.nullcontext():
        _start(training, math.prod(sizes.values()))


def _start(training: Training, ranks: int) -> None:
    if ranks == 1 or world.started_by_launcher():
        training()
        return
    # A step and a checkpoint take as long as they take; a second Ctrl-C ends them.
    preload = (*training.source.modules, "shardwise.cli.train.loop", "shardwise.training", OPTIMIZER_IMPORTS)
    exit_on_failure(job.run_job(training, ranks, preload=preload, saving_seconds=math.inf), name_rank=False)


def _is_restartable() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def _mesh_sizes(spec: str | None) -> dict[str, int]:
    if not world.started_by_launcher():
        return options.read_mesh("dp=2" if spec is None else spec, launching.default_ranks())
    started = int(os.environ["WORLD_SIZE"])
    sizes = options.read_mesh("dp=-1" if spec is None else spec, started)
    if (ranks := math.prod(sizes.values())) != started:
        raise ValueError(f"The mesh {spec} needs {ranks} ranks, but the launcher has started {started}. Change either.")
    return sizes


def _check_outputs(
    out: Path | None, save_every: int | None, resume: bool, trace: Path | None, data: Path | None
) -> None:
    if out is None and (resume or save_every):
        raise ValueError(f"{'--resume' if resume else '--save-every'} needs the run's folder. Give it with --out DIR.")
    if trace is None:
        return
    place = trace.absolute().parent
    if trace.is_dir() or not (os.access(place, os.W_OK) or (out is not None and place == out.absolute())):
        raise ValueError(f"--trace cannot write {trace}. Name a file in a folder that exists and is writable.")
    if data is not None and trace.resolve() == data.resolve():
        raise ValueError(f"--trace would overwrite the data file {data}. Name another file.")
