"""What each rank of `shardwise train` does."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import shardwise as sw
from shardwise.cli.data.batches import Batches, Position
from shardwise.cli.data.documents import Corpus
from shardwise.cli.messages import MISTAKES, one_line
from shardwise.cli.options import mesh_text
from shardwise.cli.sources import BuiltIn, Source
from shardwise.cli.train.display import Display
from shardwise.cli.train.run_folder import RunFolder, Settings
from shardwise.cli.train.timeline import Timeline, write_trace
from shardwise.runtime.world import current

_COMPARED_STEPS = 20
_TOLERANCE = 1e-3


@dataclass
class Training:
    """Everything that a rank needs to know. Calling it trains."""

    settings: Settings
    source: Source
    corpus: Corpus
    sizes: dict[str, int]
    parallel: dict[str, Any]  # options of sw.parallelize
    folder: RunFolder | None
    resume: bool
    save_every: int | None
    trace: Path | None
    as_json: bool

    def __call__(self) -> None:
        stdout = sys.stdout
        try:
            # Only rank 0's display writes to standard output.
            with contextlib.redirect_stdout(sys.stderr), open(os.devnull, "w") as nowhere:
                display = Display(stdout, self.as_json) if current().rank == 0 else Display(nowhere, as_json=False)
                _Rank(self, display).run()
        except BrokenPipeError:  # as in `shardwise train --json | head`
            raise SystemExit(128 + signal.SIGPIPE) from None
        except MISTAKES as error:
            raise SystemExit(f"error: {one_line(error)}") from None

    def build(self, *, whole: bool) -> tuple[nn.Module, dict[str, Any], Batches]:
        """The run's beginning: the model, its options for sw.parallelize, and the batches."""
        settings = self.settings
        torch.manual_seed(settings.seed)
        model, needed = self.source.build(settings.seq_len, settings.dropout, self.sizes, whole=whole)
        batches = Batches(self.corpus, self.source.encode, settings.batch_size, settings.seq_len, settings.seed)
        return model.train(), needed, batches


class _Rank:
    def __init__(self, training: Training, display: Display) -> None:
        self.training, self.settings, self.display = training, training.settings, display
        plain, needed, self.batches = training.build(whole=False)
        count = sum(parameter.numel() for parameter in plain.parameters())
        self.model: Any = sw.parallelize(plain, sw.make_mesh(mesh_text(training.sizes)), **training.parallel, **needed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.settings.lr, fused=True)
        self.timeline = Timeline(keep_spans=training.trace is not None)
        self.step = 0
        self.saved_step = 0
        self.warned: set[str] = set()
        self.losses: list[float] = []  # of the first steps of a new run
        if training.resume and training.folder and training.folder.has_progress():
            self._load(training.folder)
        elif training.resume:
            display.line("The run has no checkpoint yet, so it starts from the beginning.")
        self.heading = (
            f"Training {training.source.name} ({count:,} parameters) on {training.corpus.name}, "
            f"mesh {mesh_text(training.sizes)}" + (f", from step {self.step}." if self.step else ".")
        )

    def run(self) -> None:
        training = self.training
        with _noted_signals() as signals:
            stop = self._train(signals)
            if training.folder is not None:
                self._save(training.folder)
            if training.folder is not None and self.step == self.settings.steps:
                self._export(training.folder)
            timelines = sw.collectives.all_gather_object(self.timeline)
        self.display.summary(timelines)
        if training.trace is not None and current().rank == 0:
            write_trace(training.trace, timelines)
            self.display.line(f"The timeline is in {training.trace}.")
        if self.step < self.settings.steps:
            advice = "Add --resume to continue." if training.folder else "Nothing is saved without --out."
            self.display.line(f"Stopped after step {self.step}. {advice}")
            sw.collectives.barrier()  # the first exit starts the launcher's countdown for the rest
            raise SystemExit(128 + stop)
        if current().rank == 0 and self._can_compare():
            self._compare()

    def _train(self, signals: list[int]) -> int:
        """Gives the signal that stopped the training, or 0."""
        training, stop = self.training, 0
        self.display.line(self.heading)
        self.timeline.start()
        with self.display.progress(self.step, self.settings.steps):
            while self.step < self.settings.steps and not stop:
                self.step += 1
                began = time.perf_counter()
                with self.timeline.step(self.step):
                    batch = next(self.batches)
                    self._warn_of_left_out_fields()
                    loss = self._learn(batch)
                    stop = _largest(max(signals, default=0))
                seconds = time.perf_counter() - began
                if training.folder and training.save_every and self.step % training.save_every == 0:
                    self._save(training.folder)
                self.display.step(self.step, loss, int(batch["attention_mask"].sum()), seconds)
        return stop

    def _warn_of_left_out_fields(self) -> None:
        for field, line in self.training.source.left_out.items():
            if field not in self.warned:
                self.warned.add(field)
                self.display.line(
                    f"warning: {self.training.corpus.name}, line {line}: the model's chat template leaves out "
                    f"{field!r}, so it is not trained on. Choose a model whose template writes it."
                )

    def _learn(self, batch: dict[str, Tensor]) -> float:
        inputs = {key: value.to(current().device) for key, value in self.training.source.inputs(batch).items()}
        loss = self.model.forward_backward(inputs).item()
        if not math.isfinite(loss):
            raise self._diverged(f"The loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {self.step}")
        if self.settings.clip:
            self.model.clip_grad_norm_(self.settings.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if len(self.losses) == self.step - 1 < _COMPARED_STEPS:
            self.losses.append(loss)
        return loss

    def _diverged(self, sign: str) -> ValueError:
        kept = f" The checkpoint of step {self.saved_step} is kept." if self.saved_step else ""
        return ValueError(f"{sign}. Lower --lr (it is {self.settings.lr:g}), or add --clip 1.{kept}")

    def _save(self, folder: RunFolder) -> None:
        if self.step == self.saved_step:
            return
        with torch.no_grad():
            shards = (each.to_local() if isinstance(each, sw.DTensor) else each for each in self.model.parameters())
            if _largest(any(not shard.isfinite().all() for shard in shards)):
                raise self._diverged(f"Some weights are NaN or infinite after step {self.step}")
        extra = {"step": self.step, "position": list(self.batches.position)}
        sw.save(folder.checkpoint, self.model, self.optimizer, extra)
        self.saved_step = self.step

    def _load(self, folder: RunFolder) -> None:
        extra = sw.load(folder.checkpoint, self.model, self.optimizer)
        self.step = self.saved_step = extra["step"]
        self.batches.position = Position(*extra["position"])
        if self.step > self.settings.steps:
            raise ValueError(
                f"The run in {folder.path} is at step {self.step}, past --steps {self.settings.steps}. "
                "--steps is the step to stop at, so raise it."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.lr
        if current().rank == 0:  # only now, so that a command that is refused leaves the run as it was
            folder.write_settings(self.settings)

    def _export(self, folder: RunFolder) -> None:
        self.model.save_pretrained(folder.model)
        if current().rank == 0:
            self.training.source.save_companions(folder.model)
        self.display.line(f"The model is in {folder.model}.")

    def _can_compare(self) -> bool:
        training = self.training
        is_quick = isinstance(training.source, BuiltIn) and not training.as_json
        return is_quick and bool(self.losses) and not self.settings.dropout

    def _compare(self) -> None:
        """Trains the first steps again in plain PyTorch."""
        model, _, batches = self.training.build(whole=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.settings.lr)
        plain = []
        for _ in self.losses:
            loss = model(**self.training.source.inputs(next(batches))).loss
            loss.backward()
            if self.settings.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.settings.clip)
            optimizer.step()
            optimizer.zero_grad()
            plain.append(loss.item())
        self.display.comparison(mesh_text(self.training.sizes), self.losses, plain, _TOLERANCE)


def _largest(value: int) -> int:
    return int(sw.collectives.all_reduce(torch.tensor(int(value), device="cpu"), "max"))


@contextlib.contextmanager
def _noted_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM instead of ending at once."""
    noted: list[int] = []

    def note(number: int, frame: Any) -> None:
        if current().size == 1 and number in noted:  # no launcher is there to end the run
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        noted.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
