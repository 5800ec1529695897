"""Resharding: a tensor is stored as boxes, each written by one rank, and a shard is read from those that overlap it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import CheckpointError
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Box
from shardwise.tensor.operands import finished
from shardwise.training.checkpoints.manifest import Manifest
from shardwise.training.checkpoints.values import dtype_name, named_dtype, scalar
from shardwise.training.gradients import takes_turn
from shardwise.training.safetensors_files import Stored, check_storable, list_tensors


class WritePlan:
    """The boxes that this rank will write, and their records for the manifest."""

    def __init__(self, file: int) -> None:
        self.boxes: dict[str, Tensor] = {}  # by their names in the file
        self.records: dict[str, Any] = {}
        self._file = file
        self._turn = 0

    def add(self, key: str, tensor: Tensor, leads: bool) -> Any:
        """Gives the tag for `tensor`. The replicas of a shard take turns; a plain tensor is written if `leads`."""
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{key} is {'on the meta device' if tensor.is_meta else 'sparse'}, so it cannot be saved.")
        if key in self.records:
            raise ValueError(f"Two tensors are both called {key}. Rename one of them.")
        check_storable(key, tensor.dtype.to_real())
        if isinstance(tensor, DTensor):
            tensor = finished(tensor)
            leads = not tensor._layout.outside and takes_turn(tensor._layout, self._turn)
            self._turn += 1
        boxes = []
        for box, place in _boxes(tensor) if leads else ():
            start = [side.start for side in box]
            self.boxes[_box_name(key, start)] = _real(_local(tensor).resolve_conj()[place])
            boxes.append([self._file, start, [side.stop - side.start for side in box]])
        self.records[key] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "boxes": boxes}
        return {"$tensor": key}

    def add_small(self, key: str, tensor: Tensor, leads: bool) -> Any:
        """As `add`, but a single real number needs no box."""
        return self.add(key, tensor, leads) if tensor.ndim or tensor.is_complex() else scalar(key, tensor)


def merged_records(ranks: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for records in ranks:
        for key, record in records.items():
            whole = merged.setdefault(key, {**record, "boxes": []})
            if (whole["dtype"], whole["shape"]) != (record["dtype"], record["shape"]):
                raise ValueError(f"The ranks disagree on the dtype or shape of {key}. All must pass the same model.")
            whole["boxes"] += record["boxes"]
    for key, record in merged.items():
        if sum(math.prod(lengths) for _, _, lengths in record["boxes"]) != math.prod(record["shape"]):
            raise ValueError(
                f"The ranks do not hold each element of {key} exactly once between them. Every rank must pass the "
                "model that sw.parallelize returned, and its own optimizer."
            )
    return merged


class ReadPlan:
    """Plans the reads that fill tensors, and then makes them. No tensor that is in use changes before `swap`."""

    def __init__(self, folder: Path, manifest: Manifest, descriptors: Mapping[str, int]) -> None:
        self._descriptors, self._swaps = descriptors, 0
        self._staged: list[tuple[Tensor, Tensor]] = []
        self._paths = [folder / file["name"] for file in manifest["files"]]
        self._records = manifest["tensors"]
        self._headers: dict[int, dict[str, Stored]] = {}
        self._reads: list[tuple[Stored, Tensor, list[slice]]] = []

    def like(self, key: str) -> Tensor:
        """A meta tensor with the stored one's shape and dtype."""
        record = self._records[key]
        return torch.empty(record["shape"], dtype=named_dtype(record["dtype"]), device="meta")

    def plan(self, key: str, target: Tensor, name: str) -> Tensor:
        """Plans to fill `target`, and gives it back. Floating dtypes are converted, as `load_state_dict` does."""
        like = self.like(key)
        if like.shape != target.shape:
            raise CheckpointError(
                f"{name} has shape {list(like.shape)} in the checkpoint, but {list(target.shape)} here. "
                "Build the model as it was when it was saved."
            )
        if (like.is_floating_point(), like.is_complex()) != (target.is_floating_point(), target.is_complex()):
            raise CheckpointError(f"{name} has dtype {like.dtype} in the checkpoint, but {target.dtype} here.")
        for wanted, place in _boxes(target):
            out, filled = _local(target)[place], 0
            for file, start, lengths in self._records[key]["boxes"]:
                held = [slice(first, first + length) for first, length in zip(start, lengths, strict=True)]
                common = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held, strict=True)]
                if all(side.start < side.stop for side in common):
                    stored = self._stored(file, _box_name(key, start), _real(like[tuple(held)]))
                    part = out[tuple(_within(common, wanted))]
                    self._reads.append((stored, _real(part), _within(common, held) + [slice(0, 2)] * like.is_complex()))
                    filled += part.numel()
            if filled != out.numel():
                raise CheckpointError(f"the manifest is damaged: its boxes do not cover {name} exactly once.")
        return target

    def plan_staged(self, key: str, target: Tensor, name: str) -> None:
        """As `plan`, for a tensor that is in use."""
        if isinstance(target, DTensor) and target._layout.outside:
            self.plan(key, target, name)
            return
        staged = torch.empty_like(_local(target), device="cpu")
        self.plan(key, wrap(staged, target._layout) if isinstance(target, DTensor) else staged, name)
        self._staged.append((_local(target), staged))

    def plan_new(self, key: str) -> Tensor:
        """A plain CPU tensor that will hold the stored one."""
        return self.plan(key, torch.empty_like(self.like(key), device="cpu"), key)

    def read(self) -> None:
        for stored, out, box in sorted(self._reads, key=lambda read: read[0][:2]):
            stored.read_into(out, box)

    def swap(self) -> None:
        """Exchanges the values of the tensors in use with what was read for them. Calling it again undoes that."""
        for target, staged in self._staged if self._swaps % 2 == 0 else reversed(self._staged):  # they may overlap
            old = target.clone()
            target.copy_(staged)
            staged.copy_(old)
        self._swaps += 1

    def _stored(self, file: int, name: str, like: Tensor) -> Stored:
        if file not in self._headers:
            self._headers[file] = list_tensors(self._paths[file], self._descriptors.get(self._paths[file].name))
        stored = self._headers[file].get(name)
        if stored is None or (stored.dtype, stored.shape) != (like.dtype, like.shape):
            raise CheckpointError(f"{self._paths[file].name} does not hold {name} as the manifest describes it.")
        return stored


def _boxes(tensor: Tensor) -> list[Box]:
    if isinstance(tensor, DTensor):
        return [] if tensor._layout.outside else tensor._layout.boxes()
    whole = tuple(slice(0, length) for length in tensor.shape)
    return [(whole, whole)] if tensor.numel() else []


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local if isinstance(tensor, DTensor) else tensor).detach()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _box_name(key: str, start: Sequence[int]) -> str:
    return f"{key}@{','.join(map(str, start))}"


def _within(box: Sequence[slice], outer: Sequence[slice]) -> list[slice]:
    return [slice(side.start - base.start, side.stop - base.start) for side, base in zip(box, outer, strict=True)]
