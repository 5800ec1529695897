"""Write PyTorch for one device, say how it is cut, and get the one-device answer."""

import importlib
from typing import Any

from shardwise import sequence as sequence  # teaches attention to cross a cut length
from shardwise.transport import backend as _backend

_backend.register()

_HOMES = {
    "errors": "ShardwiseError CollectiveError RankError CheckpointError FallbackWarning",
    "runtime": "launch simulate init rank world_size record",
    "mesh": "DeviceMesh make_mesh",
    "tensor": "DTensor Shard Replicate Partial distribute_tensor zeros ones empty rand randn full local_map "
    "register_rule",
    "training": "parallelize save load check",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"shardwise.{home}"), name)
    if name in ("collectives", "pipelining", "sequence", "compat"):
        return importlib.import_module(f"shardwise.{name}")
    raise AttributeError(name)
