"""The Work objects and futures that the backend's calls give."""

import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.futures import Future

from shardwise._torch.distributed import WorkBase, is_autograd_engine
from shardwise._torch.tensors import after_backward
from shardwise.transport.channel import Pending


class Work(WorkBase):
    """`pending` is None if the call is done. `finish` puts the results in place once it has ended well."""

    timeout: float | None = None
    _pending: Pending | None = None
    _finish: Callable[[], None] | None = None
    _source: int | None = None
    _error: BaseException | None = None
    _future: Future | None = None

    def __init__(
        self,
        pending: Pending | None,
        results: Sequence[Tensor] = (),
        finish: Callable[[], None] | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._pending = pending
        self._results = results
        self._finish = finish
        self._source = source
        if finish is not None:
            self._lock = threading.Lock()
            self._when_ended(self._finalize)

    def _when_ended(self, callback: Callable[[], Any]) -> None:
        if self._pending is None:
            callback()
        else:
            self._pending.when_ended(callback)

    def _finalize(self) -> BaseException | None:
        """For a call that has ended: its error, or else None once its results are in place."""
        error = self._pending and self._pending.error
        if error is None and self._finish is not None:
            with self._lock:
                try:
                    if self._finish is not None:
                        self._finish()
                except Exception as failure:
                    self._error = failure
                self._finish = None
        return error or self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._pending is None and self._error is None:
            return True
        if self._pending is not None:
            self._pending.wait(timeout.total_seconds() if timeout else self.timeout)
        if error := self._finalize():
            raise error
        if self._future is not None and not self._in_callback():
            self._future.wait()  # another thread may be about to complete it
        return True

    def _in_callback(self) -> bool:
        return self._pending is not None and threading.get_ident() in self._pending.channel.watch.busy

    def get_future(self) -> Future:
        if self._future is not None:
            return self._future
        if self._in_callback():  # this is the thread that completes futures, so it could not wait for this one
            self.wait()
        elif self._pending is not None and is_autograd_engine(sys._getframe().f_back):
            # DDP would wait in C++, where Ctrl-C, deadlocks and the type of an error all go unseen.
            after_backward(self.wait)
        ended: Future = Future()
        # DDP crashes on a future that was given an exception, but copes with one whose callback raised.
        self._future = ended.then(lambda _: self.result())
        self._when_ended(lambda: ended.set_result(True))
        return self._future

    def result(self) -> list[Tensor]:
        if not self.is_completed():
            raise RuntimeError("This call has not ended, so it has no result yet. Call wait() first.")
        if error := self._finalize():
            raise error
        return list(self._results)

    def is_completed(self) -> bool:
        if self._pending is not None and not self._pending.ended and not self._pending.advance(0):
            return False
        self._finalize()
        return True

    def exception(self) -> BaseException | None:
        return self._finalize() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def source_rank(self) -> int:
        heard = None if self._pending is None else self._pending.source
        source = self._source if heard is None else heard
        if source is None:
            raise RuntimeError("Only a receive that has ended has a source rank.")
        return source

    def synchronize(self) -> None:
        """There is no stream to wait for."""


class Done(Work):
    """A call that ended before it returned. Most do, so this takes as little as can be to make."""

    __init__ = WorkBase.__init__
