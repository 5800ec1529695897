"""Checks the limit on open files beforehand, since PyTorch's store and Gloo hang or abort when they reach it."""

import os
import sys

from shardwise.errors import ShardwiseError


def check_launch(ranks: int) -> None:
    """The supervisor holds a file and a connection for each rank. A rank holds those files and two connections each."""
    _check(max(2 * ranks + 20, 3 * ranks + 14), ranks)


def check_join(ranks: int) -> None:
    """A rank connects to the store and to each peer, and maps its host's memory."""
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        _check(len(os.listdir("/proc/self/fd")) + ranks + 7, ranks)


def _check(needed: int, ranks: int) -> None:
    limit = os.sysconf("SC_OPEN_MAX")
    if 0 <= limit < needed:
        raise ShardwiseError(
            f"A job of {ranks} ranks needs at least {needed} open files in a process, but the limit (ulimit -n) is "
            f"{limit}. Raise it, as with `ulimit -n {max(1024, 4 * needed)}`."
        )
