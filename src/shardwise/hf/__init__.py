"""transformers' Trainer and TRL's SFT and DPO trainers, on any mesh.

Every rank runs the stock one-process trainer on the whole step's samples, and the model shards the work. The private
names of those trainers and of Accelerate stay in this package.
"""

import functools
from typing import Any

import transformers

from shardwise.hf.trainer import Inner, Outer

__all__ = ["Trainer", "with_mesh"]


@functools.cache
def with_mesh(trainer_class: type) -> type[Any]:
    """A subclass of `trainer_class` that also takes `mesh` and `parallelize`, as `Trainer` does.

    Args:
        trainer_class: transformers' `Trainer`, TRL's `SFTTrainer` or `DPOTrainer`, or a subclass of one of them.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(f"with_mesh takes a subclass of transformers.Trainer, not {trainer_class!r}.")
    if issubclass(trainer_class, Outer):
        return trainer_class
    if trainer_class is transformers.Trainer:
        return Trainer
    outer = Outer
    if any(base.__module__.startswith("trl.") for base in trainer_class.__mro__):
        from shardwise.hf.trl_trainers import outer_for

        outer = outer_for(trainer_class)
    return type(trainer_class.__name__, (outer, trainer_class, Inner), {"__module__": __name__})


class Trainer(Outer, Inner):
    """transformers' `Trainer`, which puts a plain model on a mesh and gives the one-process result.

    A step has `per_device_train_batch_size` x `gradient_accumulation_steps` samples for each rank of the axes that
    shard the batch. All other arguments are those of the stock class.

    Args:
        mesh: A mesh over all ranks, or a string such as "fsdp=4,tp=2".
        parallelize: Keyword arguments for `sw.parallelize`.
    """
