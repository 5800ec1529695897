"""What a program asks of the device. Live and peak bytes are in `torch.cuda`, as on a GPU."""

import ctypes
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from tests.cuda.stand_in import backend

_TORCH = str(Path(torch.__file__).parent)
_library = backend.library()
_logs = []


class Sync(NamedTuple):
    """One wait of the host for the device."""

    cause: str
    line: str  # the innermost outside PyTorch
    thread: int


def kernels():
    """How many this process has launched."""
    return _library.count_kernels()


@contextmanager
def syncs():
    """Gives a list that fills with the host syncs of this process."""
    log = []
    _logs.append(log)
    _library.listen_for_syncs(_on_sync)
    try:
        yield log
    finally:
        _logs[:] = [other for other in _logs if other is not log]
        if not _logs:
            _library.listen_for_syncs(None)


@contextmanager
def one_kernel():
    """Counts a block that imitates a fused kernel as that kernel."""
    _library.add_kernel()
    counting = _library.exchange_counting(False)
    try:
        yield
    finally:
        _library.exchange_counting(counting)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_sync(cause):
    frame = sys._getframe().f_back
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "autograd"
    for log in _logs:
        log.append(Sync(cause.decode(), line, threading.get_ident()))
