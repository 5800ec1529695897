"""Puts a model's weights on the mesh: each rank keeps its shards of its stages' parameters, and all buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.pipelining.pipe import Pipe
from shardwise.tensor.dtensor import wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.placements import Placement, to_layout
from shardwise.tensor.redistribute import move
from shardwise.training.optimizer_hooks import REPLACED, watch_optimizers
from shardwise.training.pretrained.load import Reader
from shardwise.training.state import State, TensorInfo


@torch.no_grad()
def distribute_weights(
    state: State,
    placements: Mapping[str, Sequence[Placement]],
    read: Reader | None,
    stage_is_running: Callable[[], bool],
) -> None:
    """What is not read is the first rank's, so that replicas start equal however the ranks were seeded."""
    watch_optimizers()
    incomplete: dict[nn.Module, str] = {}
    for info in state.infos:
        old = getattr(*info.slots[0])
        attributes = {name: value for name, value in vars(old).items() if name != REPLACED}
        if info.is_parameter and not isinstance(state.model, Pipe):  # a Pipe's still belong to the traced module
            vars(old)[REPLACED] = info.names[0]
        layout = to_layout(state.compute_mesh, info.shape, placements[info.names[0]]) if info.is_parameter else None
        whole = _first_ranks(state, info, old) if read is None or read.keeps(info) else None
        if not info.held:
            _stand_in(info, state.device)
            incomplete |= {module: name for (module, _), name in zip(info.slots, info.names, strict=True)}
            continue
        if whole is None:
            assert read is not None
            new = read(info, layout).to(state.device)
        else:
            new = _shard(whole, layout)
        if layout is not None:
            new = nn.Parameter(wrap(new, layout), requires_grad=old.requires_grad)
            vars(new).update(attributes)
        for module, attribute in info.slots:
            setattr(module, attribute, new)
    incomplete.pop(state.model, None)  # calling the whole model is always right
    for module, name in incomplete.items():
        module.register_forward_pre_hook(_guard(name, stage_is_running))


def _first_ranks(state: State, info: TensorInfo, tensor: Tensor) -> Tensor:
    whole = tensor.detach().to(state.device, copy=True, memory_format=torch.contiguous_format)
    state.everyone.broadcast([whole], 0, note=info.names[0])
    return whole


def _shard(whole: Tensor, layout: Layout | None) -> Tensor:
    if layout is None or layout.is_whole:
        return whole
    return move(whole, Layout(layout.mesh, layout.shape), layout).clone(memory_format=torch.contiguous_format)


def _stand_in(info: TensorInfo, device: torch.device) -> None:
    """A later stage runs the embeddings again and ignores the result. Were it used after all, NaN would show that."""
    fill = torch.nan if info.dtype.is_floating_point else 0
    stand_in = torch.full((), fill, dtype=info.dtype, device=device).expand(info.shape)
    for module, attribute in info.slots:
        delattr(module, attribute)
        vars(module)[attribute] = stand_in


def _guard(name: str, stage_is_running: Callable[[], bool]) -> Callable[..., None]:
    def refuse_direct_call(*_: Any) -> None:
        if not stage_is_running():
            raise ShardwiseError(f"{name} is on another rank of the pipeline. Call the whole model, not a part of it.")

    return refuse_direct_call
