"""The memory that the ranks of one host share: how they come by it, and the board at its end.

It is a memfd, handed over a socket without a path. So it has no name that a killed job could leave behind, and does
not count against /dev/shm.
"""

import fcntl
import mmap
import os
import pickle
import secrets
import socket
import struct
import weakref
import zlib
from collections.abc import Iterable, Sequence

from shardwise.transport.watch import Post

_POST_BYTES = 64 << 10
_POST_HEAD = struct.Struct("II")  # the length and the checksum
_HANDOVER_SECONDS = 60.0


def host_identity() -> str:
    """The same for processes that can reach each other's sockets and may share memory."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')} {os.geteuid()}"


def listen() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0shardwise-{secrets.token_hex(16)}")
    listener.listen(socket.SOMAXCONN)
    listener.settimeout(_HANDOVER_SECONDS)
    return listener


def hand_out(listener: socket.socket, takers: int) -> int:
    """Makes the host's memory file, and gives it to `takers` processes of this user."""
    descriptor = os.memfd_create("shardwise")
    while takers:
        connection, _ = listener.accept()
        with connection:
            if _is_same_user(connection):
                socket.send_fds(connection, [b"!"], [descriptor])
                takers -= 1
    return descriptor


def fetch(address: bytes) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_HANDOVER_SECONDS)
        connection.connect(address)
        descriptors = socket.recv_fds(connection, 1, 1)[1] if _is_same_user(connection) else []
    if not descriptors:
        raise ConnectionError("the first rank of this host did not hand over the shared memory")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.geteuid()


class Segment:
    """The mapped file: `core_bytes` for the C core, then a post for each of `ranks`.

    Each rank also locks one byte of the file. The kernel drops that lock when the process ends, however it ends, and
    forked children do not inherit it.
    """

    def __init__(self, descriptor: int, ranks: Sequence[int], rank: int, core_bytes: int) -> None:
        self.places = {member: place for place, member in enumerate(ranks)}
        self._rank = rank
        self._last_read = dict.fromkeys(ranks, (b"", Post()))  # every step reads the posts, which seldom change
        self._posts_at = core_bytes
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False  # at exit the lock must outlast the last call
        size = core_bytes + len(ranks) * _POST_BYTES
        os.ftruncate(descriptor, size)
        self.memory = mmap.mmap(descriptor, size)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.places[rank])

    def is_dead(self, rank: int) -> bool:
        if rank == self._rank:
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, self.places[rank])
        except OSError:
            return False
        return True

    def write(self, post: Post) -> None:
        data = pickle.dumps(post)
        if len(data) > _POST_BYTES - _POST_HEAD.size:  # a rank that posts no waits is taken to be running
            data = pickle.dumps(Post(post.beat, verdicts=post.verdicts[-1:], fate=post.fate, notices=post.notices))
        start = self._posts_at + self.places[self._rank] * _POST_BYTES
        self.memory[start : start + _POST_HEAD.size + len(data)] = _POST_HEAD.pack(len(data), zlib.crc32(data)) + data

    def read(self, rank: int) -> Post:
        start = self._posts_at + self.places[rank] * _POST_BYTES + _POST_HEAD.size
        for _ in range(3):  # the checksum fails while the post is being written
            length, checksum = _POST_HEAD.unpack_from(self.memory, start - _POST_HEAD.size)
            data = self.memory[start : start + min(length, _POST_BYTES)]
            if data != self._last_read[rank][0]:
                if zlib.crc32(data) != checksum:
                    continue
                self._last_read[rank] = data, pickle.loads(data) if length else Post()
            return self._last_read[rank][1]
        return Post()

    def refresh(self, ranks: Iterable[int]) -> None:
        """Shared memory is always up to date."""
