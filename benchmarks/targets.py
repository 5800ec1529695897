"""Sets what `make bench` measured beside the project's targets. Usage: targets.py FOLDER_OF_JSON_FILES"""

import json
import statistics
import sys
from pathlib import Path

from timing import report

STEPS = {"dp=2": 1.2, "fsdp=2": 1.5, "tp=2": 1.8, "pp=2": 1.2, "sp=2": 1.4}


def ratios(collectives, ops, steps):
    """Each target's name, the measured ratio and the least that it should be."""
    for table, peer, mean, least in (
        ("Through torch.distributed", "Gloo", 15, 2),
        ("Through shardwise.collectives", "Open MPI", 1.5, 0.7),
    ):
        found = [row["ratio"] for row in collectives if row["table"] == table]
        yield f"collectives over {peer}, geometric mean", statistics.geometric_mean(found), mean
        yield f"collectives over {peer}, worst case", min(found), least
    for name, is_new, least in (("a small op", False, 2), ("an op on a new shape", True, 20)):
        found = [row["DTensor / ours"] for row in ops if ("new shape" in row["pass"]) == is_new]
        yield f"time added to {name}, over DTensor, worst case", min(found), least
    for row in steps:
        if row["work"] == "llama":
            yield f"{row['mesh']} over {row['peer']}", row["peer / ours"], STEPS[row["mesh"]]
    yield "distilgpt2, worst mesh", min(row["peer / ours"] for row in steps if row["work"] == "distilgpt2"), 1


if __name__ == "__main__":
    tables = (json.loads((Path(sys.argv[1]) / f"{name}.json").read_text()) for name in ("collectives", "ops", "steps"))
    report(
        [
            {"work": name, "measured": ratio, "target": least, "met": "yes" if ratio >= least else "**no**"}
            for name, ratio, least in ratios(*tables)
        ]
    )
