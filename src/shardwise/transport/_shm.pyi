"""The C core. Ranks are counted within the host, and a status is a `Status` of csrc/operation.h."""

from mmap import mmap
from typing import NewType

Endpoint = NewType("Endpoint", object)
Operation = NewType("Operation", object)

def size(ranks: int, slots: int, chunk: int, /) -> int:
    """How many bytes a segment needs."""

def attach(
    memory: mmap, rank: int, ranks: int, slots: int, chunk: int, spin: float, library_paths: tuple[bytes, ...], /
) -> Endpoint:
    """This rank's end of a segment that was all zeros. A wait spins for `spin` seconds before it sleeps."""

def probe(endpoint: Endpoint, single_copy_to_near: bool, /) -> int:
    """Once all have attached: allows single copy from the peers whose memory this rank can read, and counts them."""

def serve(endpoint: Endpoint, seconds: float, /) -> None:
    """Moves unattended operations on, until the time is up or one that `status` has marked ends."""

def close(endpoint: Endpoint, /) -> None:
    """Cancels all operations, and tells the peers that this rank is gone."""

def gone(endpoint: Endpoint, rank: int, dead: bool, /) -> bool:
    """Whether `rank` has closed its endpoint, or is known to be `dead`."""

def discard(endpoint: Endpoint, context: int, /) -> None:
    """Drops the frames that have come for `context`, on which no operation may be under way."""

def waited(endpoint: Endpoint, /) -> float:
    """The seconds spent waiting for peers so far."""

def start(
    endpoint: Endpoint, plan: bytes, description: bytes, tag: int, operands: tuple, seconds: float, /
) -> Operation | None:
    """Posts an operation and waits up to `seconds`. None if it is done and has no result. Dropping it cancels it."""

def repeat(channel: object, key: object, x: object, out: object, /) -> bool | None:
    """`Channel.repeat`, for the plans that the channel knows under `plain_signature` of csrc/inspect.h.

    It reads the channel's `repeating` and `broken`, counts in `calls`, and leaves a longer wait to its `finish_repeat`.
    """

def wait(operation: Operation, seconds: float, overdue: bool, /) -> int:
    """Gives the status after up to `seconds`. An overdue wait makes room for senders, whatever memory that takes."""

def status(operation: Operation, tell_courier: bool = False, /) -> int: ...
def cancel(operation: Operation, /) -> bool:
    """Tells whether the operation was still under way."""

def waits(operation: Operation, /) -> tuple[bytes, bytes, int, bool, bytes]:
    """Bit sets of the ranks that are absent and behind, a mark of progress, whether slots ran out, and the line."""

def arrivals(operation: Operation, /) -> list[tuple[int, bool, bytes | None, bytes | None]]:
    """For each inflow: the peer, whether its call differs, its line and description, and its bytes if unsized."""
