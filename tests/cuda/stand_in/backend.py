"""Compiles `backend.cpp` once for each version of it and of PyTorch, and loads it. It does not import PyTorch."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    torch = Path(importlib.util.find_spec("torch").origin).resolve().parent
    inputs = (SOURCE, Path(__file__), torch / "version.py")
    stamp = hashlib.sha256(b"".join([*map(Path.read_bytes, inputs), bytes(torch)])).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwise-tests")
    path = cache / f"cuda-stand-in-{stamp[:16]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compiling = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-isystem{torch}/include"]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", SOURCE, *compiling, *linking, "-o", path.with_suffix(".partial")], check=True)
            path.with_suffix(".partial").rename(path)
    return path


@functools.cache
def library():
    loaded = ctypes.CDLL(build(), ctypes.RTLD_GLOBAL)
    for counter in (loaded.count_kernels, loaded.count_live_bytes, loaded.count_peak_bytes):
        counter.restype = ctypes.c_int64
    return loaded
