"""The peak memory of `shardwise train` as its data file grows. Needs Linux."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import parser, report


def row(megabytes):
    line = json.dumps({"text": "The quick brown fox jumps over the lazy dog. " * 40}) + "\n"
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.jsonl"
        with data.open("w") as file:
            file.writelines(line for _ in range(megabytes * 10**6 // len(line)))
        command = [
            sys.executable,
            "-m",
            "shardwise",
            "train",
            "--data",
            data,
            "--steps",
            "5",
            "--mesh",
            "dp=1",
            "--json",
        ]
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return {
        "file, MB": megabytes,
        "largest process, MiB": usage.ru_maxrss // 1024,
        "seconds": time.perf_counter() - start,
    }


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    report([row(megabytes) for megabytes in (1, 100, 1000)], options.json)
