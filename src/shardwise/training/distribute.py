"""Puts a model's weights on the mesh: each rank keeps its shards of its stages' parameters, and all buffers."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.modules import become, hook_tables
from shardwise.collectives import all_gather_object
from shardwise.collectives.operands import buckets
from shardwise.errors import CollectiveError, ShardwiseError
from shardwise.pipelining.pipe import Pipe
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.grad_reduction import tracked
from shardwise.tensor.layout import Layout
from shardwise.tensor.placements import Placement, to_layout
from shardwise.tensor.redistribute import move
from shardwise.tensor.rules.autograd import intercept_gradient
from shardwise.training.optimizer_hooks import ELSEWHERE, REPLACED, note_new_parameters, watch_optimizers
from shardwise.training.pretrained.load import Reader
from shardwise.training.state import State, TensorInfo

_BUCKET_MB = 1
_PLACED = "_shardwise_placed"  # on a parameter: its own id, which a copy does not share
_HOOKS = "_shardwise_hooks"  # on a parameter that is whole for a while: the tables of its hooks


@torch.no_grad()
def distribute_weights(
    state: State,
    placements: Mapping[str, Sequence[Placement]],
    read: Reader | None,
    stage_is_running: Callable[[], bool],
    sources: Mapping[str, int] | None = None,
) -> None:
    """What is not read is the first rank's, so that replicas start equal however the ranks were seeded.

    For a model that has changed, `sources` names the tensors to be placed, each with the rank whose values count.
    """
    watch_optimizers()
    incomplete: dict[nn.Module, str] = {}
    for info, whole in _broadcast(state, read, sources):
        old, name = getattr(*info.slots[0]), info.names[0]
        layout = to_layout(state.compute_mesh, info.shape, placements[name]) if info.is_parameter else None
        if not info.held:
            _stand_in(info, state.device)
            _retire(state, info, old)
            incomplete |= {module: name for (module, _), name in zip(info.slots, info.names, strict=True)}
            continue
        if whole is not None:
            new = _shard(whole, layout)
        elif read is not None:
            new = read(info, layout).to(state.device)
        else:
            continue
        if layout is not None:
            gradient = None if sources is None else old.grad
            new = _parameter(old, wrap(new, layout), name, in_place=not isinstance(state.model, Pipe))
            new.grad = gradient
        for module, attribute in info.slots:
            setattr(module, attribute, new)
    incomplete.pop(state.model, None)  # calling the whole model is always right
    for module, name in incomplete.items():
        module.register_forward_pre_hook(_guard(name, stage_is_running))
    note_new_parameters()


def is_placed(parameter: Tensor) -> bool:
    return vars(parameter).get(_PLACED) == id(parameter)


def make_plain(info: TensorInfo, whole: Tensor, requires_grad: bool) -> None:
    """The reverse of placing a parameter, on any rank."""
    plain, old = nn.Parameter(whole, requires_grad), info.tensor
    if old is not None:
        vars(plain).update(_attributes(old) | {_HOOKS: _hooks(old)})
        become(old, plain)
    for module, attribute in info.slots:
        setattr(module, attribute, plain if old is None else old)


def _parameter(old: Tensor, value: DTensor, name: str, in_place: bool) -> Any:
    """`old` itself becomes the sharded parameter, unless it also belongs to the module that a Pipe was traced from."""
    attributes, (gradient_hooks, hooks), trains = _attributes(old), _hooks(old), old.requires_grad
    new: Any = nn.Parameter(value, requires_grad=value.is_floating_point() or value.is_complex())
    vars(new).update(attributes)
    if in_place:
        become(old, new)
        new = old
    else:
        vars(old)[REPLACED] = name
    vars(new)[_PLACED] = id(new)
    # A frozen one gets its Leaf now too, since the ranks may unfreeze theirs in different orders.
    if (leaf := tracked(new)._leaf) is not None:
        leaf.name = name
        if gradient_hooks:
            leaf.gradient_hooks = gradient_hooks
            intercept_gradient(new)
        if hooks:
            leaf.hooks, leaf.owner = hooks, new
    return new.requires_grad_(trains)


def _attributes(parameter: Tensor) -> dict[str, Any]:
    found = parameter._attributes() if isinstance(parameter, DTensor) else vars(parameter)
    return {name: value for name, value in found.items() if name not in (REPLACED, ELSEWHERE, _PLACED, _HOOKS)}


def _hooks(parameter: Tensor) -> tuple[Any, Any]:
    if not isinstance(parameter, DTensor):
        return vars(parameter).get(_HOOKS) or hook_tables(parameter)
    return (None, None) if parameter._leaf is None else (parameter._leaf.gradient_hooks, parameter._leaf.hooks)


def _retire(state: State, info: TensorInfo, old: Tensor) -> None:
    """Other references to another stage's parameter, as in an optimizer, get a stand-in and not stale values."""
    if isinstance(state.model, Pipe):
        vars(old)[REPLACED] = info.names[0]
    else:
        become(old, getattr(*info.slots[0]))
        for module, attribute in info.slots:
            vars(module)[attribute] = old
        vars(old)[ELSEWHERE] = True


def _broadcast(
    state: State, read: Reader | None, sources: Mapping[str, int] | None
) -> Iterator[tuple[TensorInfo, Tensor | None]]:
    """Each entry, with its whole value if that is sent. Small ones travel together."""

    def source_of(info: TensorInfo) -> int | None:
        if read is not None and not read.keeps(info):
            return None
        return 0 if sources is None else sources.get(info.names[0])

    if sent := [info for info in state.infos if source_of(info) is not None]:
        _check_same(state, sent)
    for source, run in itertools.groupby(state.infos, source_of):
        infos = list(run)
        if source is None:
            yield from ((info, None) for info in infos)
            continue
        for bucket in buckets([info.shape.numel() * info.dtype.itemsize for info in infos], _BUCKET_MB):
            wholes = [_whole(state, info, state.everyone.index == source) for info in infos[bucket]]
            state.everyone.broadcast(wholes, source, note=infos[bucket][0].names[0])
            yield from zip(infos[bucket], wholes, strict=True)


def _check_same(state: State, infos: list[TensorInfo]) -> None:
    own = [f"{info.names[0]}, {str(info.dtype).removeprefix('torch.')}{list(info.shape)}" for info in infos]
    sums = state.everyone.exchange(hashlib.sha256(repr(own).encode()).digest(), "the comparison of the models")
    if other := next((place for place, each in enumerate(sums) if each != sums[0]), 0):
        lists = all_gather_object(own if state.everyone.index in (0, other) else [], group=state.everyone)
        pairs = itertools.zip_longest(lists[0], lists[other], fillvalue="nothing more")
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        raise CollectiveError(
            f"The ranks' models differ: where rank {state.everyone.ranks[0]} has {first}, rank "
            f"{state.everyone.ranks[other]} has {second}. Build the same model on every rank."
        )


def _whole(state: State, info: TensorInfo, is_source: bool) -> Tensor:
    tensor = getattr(*info.slots[0])
    if isinstance(tensor, DTensor):  # it was copied, or computed from sharded weights
        tensor = tensor.full_tensor()
    if is_source:
        return tensor.detach().to(state.device, copy=True, memory_format=torch.contiguous_format)
    return torch.empty(info.shape, dtype=info.dtype, device=state.device)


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
