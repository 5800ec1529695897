"""What rank 0 of `shardwise train` shows."""

import contextlib
import datetime
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from shardwise.cli.messages import one_line
from shardwise.cli.train.timeline import KINDS, Timeline

_LINES_IN_A_LOG = 10
_TRANSPORTS = {"shm": "shared memory", "gloo": "Gloo", "nccl": "NCCL"}


class Step(NamedTuple):
    """A line of `--json`."""

    step: int
    loss: float
    tokens: int
    seconds: float
    lr: float
    grad_norm: float
    targets: int
    eval_loss: float | None


class Display:
    """A progress bar on a terminal, and a few lines in a log. With `as_json`, standard output gets only the steps."""

    def __init__(self, stdout: TextIO, as_json: bool, tensorboard: Path | None = None) -> None:
        self._tensorboard = tensorboard
        self._board: Any = None
        self._began = 0.0
        self._json = stdout if as_json else None
        self._text = sys.stderr if as_json else stdout
        self._bar: Any = None
        self._last_step = 0
        self._losses: list[float] = []
        self._tokens = 0
        self._seconds = 0.0

    def line(self, text: str) -> None:
        encoding = self._text.encoding or "utf-8"
        text = one_line(text).encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is not None and self._bar.live.is_started:
            self._bar.console.out(text, highlight=False)  # above the bar
        else:
            print(text, file=self._text, flush=True)

    @contextlib.contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        with self._open_board(done) as self._board, self._open_bar(done, steps):
            self._last_step, self._began = steps, time.perf_counter()
            yield

    def _open_board(self, done: int) -> Any:
        if self._tensorboard is None:
            return contextlib.nullcontext()
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides the steps that a killed run took after its checkpoint.
        return SummaryWriter(str(self._tensorboard), purge_step=done + 1, flush_secs=10)

    @contextlib.contextmanager
    def _open_bar(self, done: int, steps: int) -> Iterator[None]:
        if not self._text.isatty() or (self._json and self._json.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        console = Console(file=self._text)
        columns = (BarColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=console, refresh_per_second=4) as self._bar:
            console.show_cursor()  # a killed rank could not bring it back
            self._bar.add_task(f"step {done}/{steps}", total=steps, completed=done)
            yield

    def step(self, step: Step, peak_bytes: int) -> None:
        number = step.step
        self._losses.append(step.loss)
        self._tokens += step.tokens
        self._seconds += step.seconds
        left = (time.perf_counter() - self._began) / len(self._losses) * (self._last_step - number)
        status = (
            f"step {number}/{self._last_step}  loss {step.loss:.4f}  {step.tokens / step.seconds:,.0f} tokens/s  "
            f"{datetime.timedelta(seconds=round(left))} left  peak memory {peak_bytes / 2**30:.2f} GiB"
        )
        record = {key: value for key, value in step._asdict().items() if value is not None}
        if self._json is not None:
            print(json.dumps(record), file=self._json, flush=True)
        if self._board is not None:
            for key in record.keys() - {"step"}:
                self._board.add_scalar("eval/loss" if key == "eval_loss" else f"train/{key}", record[key], number)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=number, description=status)
        elif self._json is None:
            every = min(100, max(1, self._last_step // _LINES_IN_A_LOG))
            if len(self._losses) == 1 or number % every == 0 or number == self._last_step:
                self.line(status)
        if step.eval_loss is not None:
            self.line(f"The held-out loss is {step.eval_loss:.4f} after step {number}.")

    def summary(self, timelines: Sequence[Timeline]) -> None:
        if not self._losses:
            return
        transports = sorted({_TRANSPORTS.get(name, name) for timeline in timelines for name in timeline.transports})
        self.line(
            f"{len(self._losses)} steps in {self._seconds:.1f} s, {self._tokens / self._seconds:,.0f} tokens/s"
            + (f" over {' and '.join(transports)}" if transports else "")
            + f". The loss went from {self._losses[0]:.4f} to {self._losses[-1]:.4f}."
        )
        rows = [[str(rank), *(f"{each.totals[kind]:.2f} s" for kind in KINDS)] for rank, each in enumerate(timelines)]
        self._table(["rank", "computing", "communicating", "waiting"], rows)

    def comparison(self, mesh: str, ours: Sequence[float], plain: Sequence[float], tolerance: float) -> None:
        steps = len(ours)
        shown = sorted({1, -(-steps // 2), steps})
        self._table(
            ["step", mesh, "one device"], [[str(n), f"{ours[n - 1]:.6f}", f"{plain[n - 1]:.6f}"] for n in shown]
        )
        gap = max(abs(a - b) for a, b in zip(ours, plain, strict=True))
        verdict = "match" if gap <= tolerance else "DO NOT MATCH"
        self.line(f"The losses {verdict} plain PyTorch on one device: at most {gap:.1e} apart over {steps} steps.")

    def _table(self, header: list[str], rows: list[list[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            cells = (cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True))
            print("".join(cells), file=self._text, flush=True)
