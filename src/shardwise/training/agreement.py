"""Lets ranks work on files together, so that when one fails, all raise the same error and none is left waiting."""

import json
from collections.abc import Callable
from typing import Any

from shardwise.errors import CheckpointError, CollectiveError
from shardwise.transport.group import Group

_KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (CheckpointError, ValueError, TypeError)}


def together(group: Group | None, doing: str, work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on every rank, and gives all their results, which are JSON data. Without a group the rank is alone.

    `doing` goes on from "Cannot", as in "save to /some/folder".
    """
    cause = None
    try:
        report = {"result": work()}
    except CollectiveError:
        raise
    except Exception as error:
        cause = error
        known = type(error) in _KINDS.values()
        text = str(error) if known or isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        report = {"kind": type(error).__name__ if known else "CheckpointError", "text": text}
    reports = [report]
    if group is not None:
        reports = [json.loads(each) for each in group.exchange(json.dumps(report).encode(), "files")]
    failed = [index for index, each in enumerate(reports) if "kind" in each]
    if not failed:
        return [each["result"] for each in reports]
    first = reports[failed[0]]
    where = "" if group is None or len(failed) == group.size else f" (on rank {group.ranks[failed[0]]})"
    raise _KINDS[first["kind"]](f"Cannot {doing}{where}: {first['text']}") from cause
