"""Where a rank's time goes, and the Chrome trace that shows it."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardwise import collectives
from shardwise.runtime import record

KINDS = ("compute", "communication", "waiting")


class Timeline:
    """Within a step, whatever is not a communication call counts as compute."""

    def __init__(self, keep_spans: bool) -> None:
        self.totals = dict.fromkeys(KINDS, 0.0)
        self.transports: set[str] = set()
        self.spans: list[dict[str, Any]] = []  # as the trace's events
        self._keep_spans = keep_spans
        self._origin = 0.0
        self._now = 0.0  # the end of the last span

    def start(self) -> None:
        collectives.barrier()  # lines up the clocks of different hosts
        self._origin = time.perf_counter()

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        self._now = time.perf_counter()
        with record() as log:
            yield
        end = time.perf_counter()
        for event in sorted(log, key=lambda event: event.start):
            self.transports.add(event.transport)
            self._extend(event.start, "compute", "compute", step=number)
            self._extend(event.start + event.waited, "waiting", "waiting", step=number, op=event.op)
            details = {"step": number, "bytes": event.nbytes, "transport": event.transport}
            self._extend(event.start + event.seconds, "communication", event.op, **details)
        self._extend(end, "compute", "compute", step=number)

    def _extend(self, end: float, kind: str, name: str, **details: Any) -> None:
        if end > self._now:
            self.totals[kind] += end - self._now
            if self._keep_spans:
                # Whole microseconds, since Perfetto drops spans that overlap by a rounding error.
                start, stop = (round((moment - self._origin) * 1e6) for moment in (self._now, end))
                times = {"ts": start, "dur": stop - start}
                self.spans.append(times | {"ph": "X", "cat": kind, "name": name, "args": details})
            self._now = end


def write_trace(path: Path, timelines: Sequence[Timeline]) -> None:
    events: list[dict[str, Any]] = []
    for rank, timeline in enumerate(timelines):
        row = {"pid": rank, "tid": rank}
        for label in ("process_name", "thread_name"):
            events.append(row | {"ph": "M", "name": label, "args": {"name": f"rank {rank}"}})
        events += [row | span for span in timeline.spans]
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
