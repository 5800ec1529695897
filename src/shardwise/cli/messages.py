"""How the commands speak to the user. Text is printed as it is, never read as markup."""

import sys
from typing import TYPE_CHECKING

import typer

from shardwise.errors import CheckpointError

if TYPE_CHECKING:
    from shardwise.runtime.launcher.job import Outcome

MISTAKES = (ValueError, OSError, CheckpointError)
"""The errors whose message says all that the user needs."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def one_line(message: object) -> str:
    """The message on one line, with the characters that a terminal would act on spelled out."""
    text = " ".join(line.strip() for line in str(message).split("\n") if line.strip())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def exit_on_failure(outcome: "Outcome", *, name_rank: bool) -> None:
    """Exits with the job's first failure, if it has one. Without `name_rank`, a rank's own message stands alone."""
    cause = outcome.cause
    if outcome.signal is not None and not (cause and cause.deliberate):
        if cause is not None and not cause.from_signal(outcome.signal):
            say(f"error: {cause}")
        raise typer.Exit(128 + outcome.signal)
    if cause is not None:
        if not cause.deliberate or name_rank:
            say(f"error: {cause}")
        elif cause.detail:
            say(cause.detail)
        raise typer.Exit(cause.exit_code)
