"""Applies a plan of styles to a module."""

import contextlib
import fnmatch
import warnings
from collections.abc import Iterator, Mapping

from torch import nn

from shardwise.compat.torch.tensor.distribute import ties_kept
from shardwise.compat.torch.tensor.parallel.style import ParallelStyle
from shardwise.mesh import DeviceMesh, given_or_entered


def parallelize_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> nn.Module:
    """Applies one style to `module`, or a style to each submodule that a key matches, such as `"layers.*.wq"`."""
    mesh = given_or_entered(device_mesh)
    if parallelize_plan is None:
        warnings.warn("There is no plan, so the module stays as it is. sw.parallelize can find one.", stacklevel=2)
        return module
    if isinstance(parallelize_plan, ParallelStyle):
        parallelize_plan.src_data_rank = src_data_rank
        return parallelize_plan._apply(module, mesh)
    if not isinstance(parallelize_plan, Mapping):
        raise TypeError(f"A plan is a style of {__package__}, or a dict of them by name, not {parallelize_plan!r}.")
    with ties_kept(module):
        for pattern, style in parallelize_plan.items():
            found = [module]
            for word in pattern.split(".") if pattern else ():
                children = [child for parent in found for child in parent.named_children()]
                found = [child for name, child in children if fnmatch.fnmatchcase(name, word)]
            if not found:
                warnings.warn(f"The plan's key {pattern!r} matches no submodule, and is left out.", stacklevel=2)
            for part in found:
                parallelize_module(part, mesh, style, src_data_rank=src_data_rank)
    return module


@contextlib.contextmanager
def loss_parallel() -> Iterator[None]:
    """Changes nothing: cross entropy never gathers logits that are sharded by class."""
    yield
