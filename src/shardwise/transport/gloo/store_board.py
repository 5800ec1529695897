"""The watch's board for ranks that share no memory."""

import contextlib
import pickle
import threading
from collections.abc import Iterable

import torch.distributed as dist

from shardwise.transport.gloo.lanes import Lanes
from shardwise.transport.watch import Post


class StoreBoard:
    """Posts in the job's store. A lane does the talking, since the store's host may be the rank that is stopped."""

    def __init__(self, store: dist.Store, rank: int, lanes: Lanes) -> None:
        self._store, self._rank, self._lanes = store, rank, lanes
        self._unsent: bytes | None = None
        self._wanted: set[int] = set()
        self._posts: dict[int, Post] = {}
        self._due = self._closed = False
        store.set(f"post/{rank}", pickle.dumps(Post()))  # type: ignore[arg-type]

    def write(self, post: Post) -> None:
        self._unsent = pickle.dumps(post)
        self._sync_soon()

    def read(self, rank: int) -> Post:
        """The post as it was when last asked for."""
        self._wanted.add(rank)
        self._sync_soon()
        return self._posts.get(rank) or Post()

    def refresh(self, ranks: Iterable[int]) -> None:
        self._wanted.update(ranks)
        self._sync_soon()
        self.flush()

    def flush(self) -> None:
        """Gives the reads and writes so far a moment to reach the store."""
        if self._closed:
            return
        done = threading.Event()
        self._lanes.submit(self, done.set)
        done.wait(1.0)

    def close(self) -> None:
        self.flush()
        self._closed = True

    def _sync_soon(self) -> None:
        if not self._due and not self._closed:
            self._due = True
            self._lanes.submit(self, self._sync)

    def _sync(self) -> None:
        self._due = False
        data, wanted = self._unsent, [self._wanted.pop() for _ in range(len(self._wanted))]
        with contextlib.suppress(RuntimeError):  # the store went with its host; the connections tell of that
            if data is not None:
                self._store.set(f"post/{self._rank}", data)  # type: ignore[arg-type]
            answers = self._store.multi_get([f"post/{rank}" for rank in wanted]) if wanted else []
            self._posts.update(zip(wanted, map(pickle.loads, answers), strict=True))
