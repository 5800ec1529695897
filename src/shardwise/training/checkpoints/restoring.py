"""Loads a checkpoint: the ranks check all of it between them, and only then does each read its own shards."""

import functools
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.errors import CheckpointError
from shardwise.training.agreement import together
from shardwise.training.checkpoints.manifest import Manifest, check_contents, check_size, read_manifest
from shardwise.training.checkpoints.model_state import holdings_of
from shardwise.training.checkpoints.optimizer_state import Optimizers, listed, plan_optimizer
from shardwise.training.checkpoints.rng_state import restore_generators
from shardwise.training.checkpoints.shards import Incoming
from shardwise.training.checkpoints.values import decode


@torch.no_grad()
def load(folder: str | PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restores what `save` wrote, on any mesh, and gives its `extra`. The optimizer may be fresh.

    Every rank of the model's mesh must call it. If the checkpoint is damaged or does not fit, all of them raise the
    same CheckpointError, and nothing has been changed.
    """
    holdings, folder = holdings_of(model), Path(folder)
    group, doing = holdings.group, f"load the checkpoint in {folder}"
    index, size = (0, 1) if group is None else (group.index, group.size)
    manifest: Manifest = {}
    steps: list[Callable[[], None]] = []

    def verify() -> str:
        manifest.update(read_manifest(folder))
        for file in manifest["files"]:
            check_size(folder, file)
        for file in manifest["files"][index::size]:
            check_contents(folder, file)
        return manifest["sha256"]

    def plan() -> None:
        incoming = Incoming(folder, manifest)
        steps.extend([incoming.read, holdings.plan(manifest, incoming)])
        for number, each in enumerate(listed(optimizer)):
            if each is not None:
                steps.append(plan_optimizer(each, number, holdings, manifest, incoming))
        # With another number of ranks, all take the first one's. A step's seed comes from that one anyway.
        generators = manifest["random"][index if len(manifest["random"]) == size else 0]
        steps.append(functools.partial(restore_generators, decode(generators, incoming.plan_new)))

    def restore() -> None:
        for step in steps:
            step()

    if len(set(together(group, doing, verify))) > 1:
        raise CheckpointError(f"Cannot {doing}: the ranks see different checkpoints. All must give one shared folder.")
    together(group, doing, plan)
    together(group, f"finish loading {folder}, so the model is now partly changed", restore)
    return decode(manifest["extra"])
