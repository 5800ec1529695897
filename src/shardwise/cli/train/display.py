"""What rank 0 of `shardwise train` shows."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from shardwise.cli.messages import one_line
from shardwise.cli.train.timeline import KINDS, Timeline

_LINES_IN_A_LOG = 10
_TRANSPORTS = {"shm": "shared memory", "gloo": "Gloo", "nccl": "NCCL"}


class Display:
    """A progress bar on a terminal, and a few lines in a log. With `as_json`, standard output gets only the steps."""

    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        self._json = stdout if as_json else None
        self._text = sys.stderr if as_json else stdout
        self._bar: Any = None
        self._last_step = 0
        self._losses: list[float] = []
        self._tokens = 0
        self._seconds = 0.0

    def line(self, text: str) -> None:
        encoding = self._text.encoding or "utf-8"
        print(one_line(text).encode(encoding, "backslashreplace").decode(encoding), file=self._text, flush=True)

    @contextlib.contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        self._last_step = steps
        if not self._text.isatty() or (self._json and self._json.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(file=self._text)
        columns = (BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
        with Progress(*columns, console=console, refresh_per_second=4) as self._bar:
            console.show_cursor()  # a killed rank could not bring it back
            self._bar.add_task(f"step {done}/{steps}", total=steps, completed=done)
            yield

    def step(self, number: int, loss: float, tokens: int, seconds: float) -> None:
        self._losses.append(loss)
        self._tokens += tokens
        self._seconds += seconds
        status = f"step {number}/{self._last_step}  loss {loss:.4f}  {tokens / seconds:,.0f} tokens/s"
        if self._json is not None:
            record = {"step": number, "loss": loss, "tokens": tokens, "seconds": seconds}
            print(json.dumps(record), file=self._json, flush=True)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=number, description=status)
        elif self._json is None:
            every = min(100, max(1, self._last_step // _LINES_IN_A_LOG))
            if len(self._losses) == 1 or number % every == 0 or number == self._last_step:
                self.line(status)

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
