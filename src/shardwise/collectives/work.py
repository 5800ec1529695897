"""What `async_op=True` gives, and how one body of code makes a collective in either form."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from shardwise.transport.group import Group


class Work:
    """A collective that has begun. Until `wait` returns, do not change its inputs or use its `out`."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish: Callable[[], Any] | None = finish
        self._result: Any = None
        self._error: BaseException | None = None

    def wait(self) -> Any:
        """Gives what the blocking call would, or raises its error. On a GPU it holds up the stream, not the host."""
        finish, self._finish = self._finish, None
        if finish is not None:
            try:
                self._result = finish()
            except BaseException as error:
                self._error = error
        if self._error is not None:
            raise self._error
        return self._result


class Steps:
    """The transport's calls for one collective, and what follows them. Unless `deferred`, each is made at once."""

    def __init__(self, deferred: bool) -> None:
        self._deferred = deferred
        self._rest: deque[Callable[[], object]] = deque()

    def call(self, members: Group, name: str, *arguments: Any) -> None:
        if self._deferred:
            self._rest.append(getattr(members, f"start_{name}")(*arguments))
        else:
            getattr(members, name)(*arguments)

    def then(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls `function` once the calls so far have ended."""
        if self._deferred:
            self._rest.append(functools.partial(function, *arguments))
        else:
            function(*arguments)

    def finish(self) -> None:
        while self._rest:
            self._rest.popleft()()
