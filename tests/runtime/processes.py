"""Runs commands as a user would, and finds the processes that they leave."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path


class Command:
    """Python with some arguments. Every process of it carries a mark in its environment."""

    def __init__(self, *arguments, cwd=None, stdin=None):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=cwd,
            env=os.environ | {"TEST_MARK": self.mark},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.__exit__(*error)

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line

    def finish(self):
        """The exit code, standard output and standard error, once no process of the command is left."""
        self.process.wait(120)
        deadline = time.monotonic() + 5
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.processes() == []
        return self.process.returncode, self.process.stdout.read(), self.process.stderr.read()

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found


def python(*arguments, **options):
    with Command(*arguments, **options) as command:
        return command.finish()


def script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path
