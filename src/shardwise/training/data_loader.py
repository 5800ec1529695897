"""A data loader for a mesh: each rank reads only its own samples, and a step has the same samples on every mesh."""

import contextlib
import itertools
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from shardwise.axes import BATCH_AXES, STAGE_AXES
from shardwise.collectives import all_gather_object
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.sharding import Factor, even_sizes
from shardwise.training.rng import host_state, set_host_state
from shardwise.trees import leaves, map_leaves


class DataLoader:
    """Gives the batches of one epoch each time it is iterated, which all ranks of `mesh` do together.

    `forward_backward` and `evaluate` take the batches as they are. Random numbers that the dataset or `collate_fn`
    draws from the global generators depend on `seed` and on the place in the data, and not on the mesh.

    Args:
        dataset: Has a length and is indexed by integers.
        mesh: The model's.
        batch_size: The samples of a step, on all ranks together.
        collate_fn: Makes a batch from a list of samples. It may pad or mix them, so it gets the whole step's, which
            the ranks send to each other. Without it, samples are stacked where they were read.
        shuffle: Whether each epoch has a new order.
        seed: Of that order, and of the dataset's random numbers.
        drop_last: Whether an epoch leaves out a last batch that is smaller than the others.
        num_workers: The processes that read ahead for each rank.
    """

    def __init__(
        self,
        dataset: Any,
        mesh: DeviceMesh,
        *,
        batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        num_workers: int = 0,
    ) -> None:
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("sw.DataLoader needs a dataset with a length and indices, to read only a rank's samples.")
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"sw.DataLoader needs the model's mesh, such as sw.make_mesh('dp=2'), not {mesh!r}.")
        if type(batch_size) is not int or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")
        self.dataset, self.batch_size = dataset, batch_size
        self._mesh, self._collate, self._drop_last, self._workers = mesh, collate_fn, drop_last, num_workers
        self._order = {"samples": len(dataset), "shuffle": bool(shuffle), "seed": int(seed)}
        self._epoch = self._position = 0
        names = mesh.mesh_dim_names or ()
        self._axes = tuple(names.index(name) for name in STAGE_AXES if name in BATCH_AXES and name in names)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        """Goes on where the last iteration or `load_state_dict` left off, to the end of that epoch."""
        epoch, starts, replicas = self._epoch, self._starts(self._position), self._mesh._group(self._axes)
        order = np.arange(len(self.dataset))
        if self._order["shuffle"]:
            order = np.random.RandomState(_seed(self._order["seed"], epoch)).permutation(order)
        steps = [order[start : start + self.batch_size] for start in starts]
        shares = [even_sizes(len(step), replicas.size) for step in steps]
        own = [
            step[sum(sizes[: replicas.index]) :][: sizes[replicas.index]].tolist()
            for step, sizes in zip(steps, shares, strict=True)
        ]
        reader = data.DataLoader(
            _Seeded(self.dataset, self._order["seed"], epoch),
            batch_sampler=own,
            collate_fn=list,
            num_workers=self._workers,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        if not starts:
            self._epoch, self._position = epoch + 1, 0
        for start, sizes, samples in zip(starts, shares, reader, strict=True):
            batch = self._batch(samples, sizes, _seed(self._order["seed"], epoch, "batch", start))
            self._epoch, self._position = (epoch + 1, 0) if start == starts[-1] else (epoch, start + self.batch_size)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was given out, as JSON data for `sw.save`'s `extra`."""
        return {"epoch": self._epoch, "position": self._position, **self._order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from that place, on any mesh and with any batch size."""
        for name, value in self._order.items():
            if state.get(name) != value:
                raise ValueError(
                    f"The loader was saved with {name}={state.get(name)!r}, but this one has {value!r}, so its place "
                    "in the data would be another. Make the loader as it was, or start the data afresh."
                )
        self._epoch, self._position = state["epoch"], state["position"]

    def _starts(self, position: int) -> range:
        return range(position, len(self.dataset) - self._drop_last * (self.batch_size - 1), self.batch_size)

    def _batch(self, samples: list[Any], sizes: tuple[int, ...], seed: int) -> Any:
        if len(sizes) > 1 and self._collate is None and all(sizes):
            batch = data.default_collate(samples)
            if all(isinstance(leaf, Tensor) for leaf in leaves(batch).values()):
                return map_leaves(lambda _, leaf: self._sharded(leaf, sizes), batch)
        if len(sizes) > 1:
            samples = list(itertools.chain(*all_gather_object(samples, group=self._mesh._group(self._axes))))
        with _seeded(seed):
            return (self._collate or data.default_collate)(samples)

    def _sharded(self, shard: Tensor, sizes: tuple[int, ...]) -> Tensor:
        layout = Layout(self._mesh, (sum(sizes), *shard.shape[1:]))
        sharding = (Factor(sum(sizes), self._axes, sizes),)
        return wrap(shard.to(self._mesh.device_type), layout.with_sharding(0, sharding))


class _Seeded(data.Dataset[Any]):
    def __init__(self, dataset: Any, seed: int, epoch: int) -> None:
        self._dataset, self._key = dataset, (seed, epoch)

    def __getitem__(self, index: int) -> Any:
        with _seeded(_seed(*self._key, index)):
            return self._dataset[index]


def _seed(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before = torch.get_rng_state(), host_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        set_host_state(before[1])
