"""What the ranks and their supervisor tell the launcher.

All of them write fixed-size notices to one pipe, which puts failures in the order in which they happened. Whatever is
long goes to the rank's own nameless file first.
"""

import enum
import os
import signal
import struct
import traceback
from dataclasses import dataclass

import torch.distributed as dist

from shardwise.errors import CollectiveError, RankError

NOTICE = struct.Struct("iii")  # kind, rank, value


class Notice(enum.IntEnum):
    STARTED = 0  # the value is the process id
    RETURNED = 1  # the rank's file holds its result
    RAISED = 2  # the rank's file holds a Failure
    EXITED = 3  # the value is the exit code, or minus the signal

    def post(self, pipe: int, rank: int, value: int = 0) -> None:
        os.write(pipe, NOTICE.pack(self, rank, value))


@dataclass(frozen=True)
class Failure:
    """How a rank failed."""

    rank: int
    fate: str  # one line that goes on from "rank 1"
    detail: str = ""  # a traceback, or the message of sys.exit
    exit_code: int = 1
    secondhand: bool = False  # it may be no more than the sign of a peer's failure
    deliberate: bool = False  # the rank called sys.exit

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> "Failure":
        if isinstance(error, SystemExit):
            code, message = (error.code, "") if isinstance(error.code, int) else (1, str(error.code))
            return cls(rank, f"exited with code {code}", message, code, _is_secondhand(error), deliberate=True)
        fate = f"raised {type(error).__name__}: {error}".partition("\n")[0][:200].removesuffix(": ")
        frames = error.__traceback__
        while frames and frames.tb_next and _is_starter(frames.tb_frame.f_globals.get("__name__", "")):
            frames = frames.tb_next
        detail = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return cls(rank, fate, detail, code, _is_secondhand(error))

    @classmethod
    def of_exit(cls, rank: int, code: int) -> "Failure":
        if code >= 0:
            return cls(rank, f"exited with code {code}" if code else "exited before it returned", exit_code=code or 1)
        names = {number.value: number.name for number in signal.Signals}
        hint = "If nobody killed it, the machine may have run out of memory." if -code == signal.SIGKILL else ""
        return cls(rank, f"was killed by {names.get(-code, 'a signal')} (signal {-code})", hint, 128 - code)

    def from_signal(self, number: int) -> bool:
        """Whether this is just how the signal `number`, which all the ranks got, ended one of them."""
        return self.secondhand or self.exit_code == 128 + number

    def __str__(self) -> str:
        if self.fate.startswith("raised"):
            return f"rank {self.rank} failed:\n\n{self.detail}"
        return f"rank {self.rank} {self.fate}. {self.detail}".rstrip()

    def error(self) -> RankError:
        return RankError(str(self), self.rank)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _is_starter(module: str) -> bool:
    return module == "runpy" or module.startswith("shardwise.runtime.")


def _is_secondhand(error: BaseException) -> bool:
    for each in (error, error.__cause__, error.__context__):
        # Gloo reports a lost peer as a plain RuntimeError that names its own source file.
        if isinstance(each, CollectiveError | dist.DistError) or (type(each) is RuntimeError and "gloo/" in str(each)):
            return True
    return False
