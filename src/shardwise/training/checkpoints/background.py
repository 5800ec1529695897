"""Finishes a save while training goes on.

Threads make no collective calls. Each rank's writes its file and a receipt beside it, and the first rank's commits
once all receipts are there. `wait` brings the ranks together, and commits if that has not happened yet.
"""

import contextlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise.runtime.world import World, finish_work
from shardwise.training.agreement import together
from shardwise.training.checkpoints.manifest import receipt_of
from shardwise.transport.group import Group

_POLL_SECONDS = 0.05


class BackgroundSave:
    """A save that is under way. The next `sw.save` or `sw.load`, and the end of the rank, wait for it too."""

    def __init__(
        self,
        world: World,
        group: Group | None,
        doing: str,
        paths: list[Path],
        write: Callable[[], dict[str, Any]],
        commit: Callable[[list[dict[str, Any]]], None],
        claim: contextlib.ExitStack,
    ) -> None:
        self._world, self._group, self._doing, self._commit, self._claim = world, group, doing, commit, claim
        self._index = 0 if group is None else group.index
        self._receipts = list(map(receipt_of, paths))
        self._write: Callable[[], dict[str, Any]] | None = write
        self._file: dict[str, Any] = {}
        self._error: Exception | None = None
        self._committed = self._ended = False
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._work, name="shardwise save", daemon=True)
        world.unfinished.append(self)
        self._thread.start()

    def wait(self) -> None:
        """Returns once the checkpoint is complete, or raises on all ranks if it failed on any. All must call it."""
        if self._ended:
            if self._error is not None:
                raise self._error
            return
        self._hurry.set()
        self._thread.join()
        self._ended = True
        self._world.unfinished.remove(self)
        try:
            with self._claim:
                files = together(self._group, self._doing, self._result)
                together(self._group, self._doing, lambda: self._finish(files))
        except Exception as error:
            self._error = error
            raise

    def _result(self) -> dict[str, Any]:
        if self._error is not None:
            raise self._error
        return self._file

    def _finish(self, files: list[dict[str, Any]]) -> None:
        if self._index == 0 and not self._committed:
            self._commit(files)
            self._committed = True

    def _work(self) -> None:
        write, self._write = self._write, None  # so that the copy of the state goes once it is written
        try:
            assert write is not None
            self._file, write = write(), None
            self._receipts[self._index].write_text(json.dumps(self._file))
            while self._index == 0 and not self._committed and not self._hurry.wait(_POLL_SECONDS):
                if (files := self._read_receipts()) is not None:
                    self._finish(files)
        except Exception as error:
            self._error = error

    def _read_receipts(self) -> list[dict[str, Any]] | None:
        try:
            return [json.loads(path.read_bytes()) for path in self._receipts]
        except (FileNotFoundError, ValueError):  # one is not there yet, or not whole
            return None


def finish_saves(group: Group | None) -> None:
    """Waits for the earlier saves of the same ranks."""
    finish_work(lambda work: work._group is group)
