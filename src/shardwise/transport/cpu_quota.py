"""How much CPU time a container allows. Its processes see all the host's cores, and are paused once it is used up."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def within_quota(cores: int, root: Path = Path("/")) -> int:
    """As many of `cores` as this process's control groups let it keep busy, and at least one."""
    return max(1, math.floor(min([cores, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """A group is bound by its ancestors too. In a container, the top of the tree that is mounted is its own group."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
        group = PurePosixPath(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
