"""Keeps a model on its mesh while it changes: by adapters, a new head, a resized embedding or another dtype.

Each call first looks whether the modules and parameters are still the same objects. If not, the plan is taken off the
model, made again and applied again. What has been placed stays where it is, so an optimizer's state stays valid.
"""

import contextlib
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._torch.modules import in_functional_call, next_hook_id, remove_forward_hooks
from shardwise._torch.tensors import never_compiled
from shardwise.collectives import all_gather_object
from shardwise.errors import ShardwiseError
from shardwise.pipelining import Pipe
from shardwise.tensor.dtensor import DTensor
from shardwise.training import copying
from shardwise.training.direct_calls import stop_serving
from shardwise.training.distribute import is_placed, make_plain
from shardwise.training.fsdp.hooks import stop_gathering
from shardwise.training.models.projections import without_adapters
from shardwise.training.pipeline.dry_run import Skeleton
from shardwise.training.plan import Options, ParallelPlan, make_plan
from shardwise.training.pretrained.load import Reader
from shardwise.training.pretrained.save import whole_tensor
from shardwise.training.state import State, TensorInfo, tensor_infos
from shardwise.training.step import Steps

Apply = Callable[[ParallelPlan, State, Skeleton, Reader | None, Mapping[str, int] | None], Steps]

_BEFOREHAND = "Undo the change, or make it before sw.parallelize."


class LiveModel:
    """Making one applies the plan. The model's methods go through it, so they outlast any one plan."""

    def __init__(
        self, state: State, plan: ParallelPlan, options: Options, apply: Apply, read: Reader | None, skeleton: Skeleton
    ) -> None:
        self._state, self._options, self._apply = state, options, apply
        self._replaced: dict[str, Any] = {}  # what the model had under the names of our methods, or None
        self._stale = False
        self._plan: ParallelPlan
        self._install(plan, skeleton, read, None)
        state.refresh, state.bare_copy, state.with_whole = self.refresh, self.bare_copy, self.with_whole
        state.step = self.step

    def add(self, methods: Mapping[str, Any]) -> None:
        attributes = vars(self._state.model)
        self._replaced = {name: attributes.get(name) for name in methods}
        attributes.update(methods)

    def move_to(self, inner: nn.Module) -> None:
        """A part of the model takes its place, as when a wrapper is taken off. It has none of our methods yet."""
        state, split = self._state, self._plan.split
        prefix = next(f"{name}." for name, module in state.model.named_modules() if module is inner)
        self._remove_methods()
        stage_of = {name.removeprefix(prefix): stage for name, stage in split.stage_of.items()}
        self._plan = dataclasses.replace(self._plan, split=split._replace(stage_of=stage_of))
        if patterns := self._options.plan:
            patterns = {pattern.removeprefix(prefix): placement for pattern, placement in patterns.items()}
            self._options = self._options._replace(plan=patterns)
        state.model, self._replaced, self._stale = inner, {}, True

    def step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the present Steps."""
        self.refresh()
        state = self._state
        was_busy, state.busy = state.busy, True
        try:
            return getattr(self._steps, method)(*args, **kwargs)
        finally:
            state.busy = was_busy
            self._contents.accept_buffers()  # what a forward registers, it does on its own stage alone

    def method(self, name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(Steps, name).__get__(self))
        def call(*args: Any, **kwargs: Any) -> Any:
            return self.step(name, *args, **kwargs)

        return call

    def with_whole(self, layers: Callable[[], Iterable[nn.Module]], method: Callable[..., Any]) -> Callable[..., Any]:
        """For a method that rebuilds some layers. It finds their parameters plain and whole, on every rank."""
        state = self._state

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self.refresh()
            inside = {member for layer in layers() for member in layer.modules()}
            self._stale = True
            for info in state.infos:
                if info.is_parameter and any(module in inside for module, _ in info.slots):
                    trains = all_gather_object(getattr(info.tensor, "requires_grad", False), group=state.pipeline)
                    with torch.no_grad():
                        make_plain(info, whole_tensor(state, info), any(trains))
            result = method(*args, **kwargs)
            self.refresh()
            return result

        return call

    def bare_copy(self, value_of: Callable[[TensorInfo], Tensor], memo: dict[int, Any]) -> nn.Module:
        with self._without_methods():
            return copying.bare_copy(self._state, self._hooks, value_of, memo)

    def copy(self, install: Callable[..., None], memo: dict[int, Any]) -> nn.Module:
        """Another model with the same plan and the same shards."""
        self.refresh()
        state, twin = self._state, self.bare_copy(copying.weightless, memo)
        infos = {info.names[0]: info for info in tensor_infos(twin)}
        ordered = [infos[info.names[0]] for info in state.infos]
        install(
            twin, ordered, state.mesh, self._plan, self._options, copying.Shards(state), Skeleton(twin, state.device)
        )
        for new, old in zip(ordered, state.infos, strict=True):
            new.holders = old.holders
            if old.held:
                memo[id(old.tensor)] = new.tensor
        return twin

    @never_compiled
    def refresh(self) -> None:
        """If the model has changed, all ranks must be here."""
        if self._state.busy or not (self._stale or self._contents.differ()) or in_functional_call():
            return
        state, self._stale = self._state, True
        modules = {*self._contents.modules, *state.model.modules()}
        remove_forward_hooks(modules, self._hooks)
        stop_gathering(modules)
        stop_serving(modules)
        with torch.inference_mode(False), self._without_methods():
            with _other_stages_parameters(state):
                infos, sources, holders = _survey(state, self._contents.buffers)
                skeleton = Skeleton(state.model, state.device)
                plan = self._new_plan(holders, skeleton)
            known = {info.slots[0]: info.holders for info in state.infos if not info.is_parameter}
            for info in infos:
                info.holders = plan.split.holders[info.names[0]]
                info.held = not info.is_parameter or state.pipeline.index in info.holders
                if not info.is_parameter:
                    info.holders = known.get(info.slots[0], info.holders)
            state.infos = infos
            self._install(plan, skeleton, None, sources)
        self._stale = False

    def _install(
        self, plan: ParallelPlan, skeleton: Skeleton, read: Reader | None, sources: Mapping[str, int] | None
    ) -> None:
        first = next_hook_id()
        self._steps = self._apply(plan, self._state, skeleton, read, sources)
        self._plan, self._hooks, self._contents = plan, range(first, next_hook_id()), _Contents(self._state.model)

    def _remove_methods(self) -> dict[str, Any]:
        attributes = vars(self._state.model)
        ours = {name: attributes.pop(name) for name in self._replaced if name in attributes}
        attributes.update({name: value for name, value in self._replaced.items() if value is not None})
        return ours

    @contextlib.contextmanager
    def _without_methods(self) -> Iterator[None]:
        model = self._state.model
        attributes, ours = vars(model), self._remove_methods()
        if isinstance(model, Pipe):
            attributes.pop("_run_stage", None)
            ours = {**ours, "_watch": attributes.pop("_watch", None)}
        try:
            yield
        finally:
            attributes.update(ours)

    def _new_plan(self, holders: Mapping[str, tuple[int, ...]], skeleton: Skeleton) -> ParallelPlan:
        """It has the same split points, and leaves sharded parameters with the stages that have them."""
        state, options, old = self._state, self._options, self._plan
        starts = {stage: name for name, stage in reversed(list(old.split.stage_of.items())) if stage}
        cuts = list(starts.values()) if starts and not isinstance(state.model, Pipe) else None
        names = [name for name, _ in state.model.named_parameters(remove_duplicate=False)]
        names += map(without_adapters, list(names))
        patterns = options.plan and {
            pattern: placement
            for pattern, placement in options.plan.items()
            if any(fnmatchcase(name, pattern) for name in names)
        }
        sizes = dict(zip(state.mesh.mesh_dim_names or (), state.mesh.shape, strict=True))
        try:
            plan = make_plan(state.model, sizes, options._replace(cuts=cuts, plan=patterns), state.device, skeleton)
        except ValueError as error:
            raise ValueError(f"The model has changed, and no longer fits its mesh. {_BEFOREHAND} {error}") from error
        split = plan.split._replace(holders=MappingProxyType({**plan.split.holders, **holders}))
        return dataclasses.replace(plan, split=split)


class _Contents:
    """What a model's modules held. Comparing it runs no Python code for each module."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self._tables: list[Any] = [table for each in self.modules for table in (each._modules, each._parameters)]
        self._buffer_tables = [module._buffers for module in self.modules]
        self._names, self._members = self._present_names(), list(self._present_members())
        self._parameters = list(model.parameters())
        self._kinds = list(map(_kind_of, self._parameters))
        self._slots: list[tuple[int, str]] = []
        self.accept_buffers()

    @never_compiled
    def accept_buffers(self) -> None:
        self._slots = self._present_slots()

    @property
    def buffers(self) -> set[tuple[int, str]]:
        return set(self._slots)

    def differ(self) -> bool:
        return (
            self._present_names() != self._names
            or not all(map(operator.is_, self._present_members(), self._members))
            or list(map(_kind_of, self._parameters)) != self._kinds
            or self._present_slots() != self._slots
        )

    def _present_names(self) -> list[Any]:
        """With the tables' lengths, or a member could move from the end of one to the start of the next."""
        return [*map(len, self._tables), *chain.from_iterable(self._tables)]

    def _present_members(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, self._tables))

    def _present_slots(self) -> list[tuple[int, str]]:
        tables = filter(None, self._buffer_tables)
        return [(id(table), name) for table in tables for name, buffer in table.items() if buffer is not None]


_kind_of = operator.attrgetter("_local.dtype", "_layout.shape")


class _Entry(NamedTuple):
    """What one rank tells the others of a parameter."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    sharded: bool


def _entry(info: TensorInfo) -> _Entry:
    tensor = getattr(*info.slots[0])
    return _Entry(tuple(info.names), tuple(info.shape), info.dtype, tensor.requires_grad, isinstance(tensor, DTensor))


@contextlib.contextmanager
def _other_stages_parameters(state: State) -> Iterator[None]:
    """A plan needs the whole model, so meta parameters take the places of stand-ins. A failure puts those back."""
    own = [_entry(info) for info in tensor_infos(state.model) if info.is_parameter]
    stand_ins = []
    for entry in chain.from_iterable(all_gather_object(own, group=state.pipeline)):
        blank = nn.Parameter(torch.empty(entry.shape, dtype=entry.dtype, device="meta"), entry.trains)
        for path, _, attribute in (name.rpartition(".") for name in entry.names):
            with contextlib.suppress(AttributeError):  # the survey says that the ranks differ
                module = state.model.get_submodule(path)
                if isinstance(vars(module).get(attribute), Tensor):
                    stand_ins.append((module, attribute, vars(module)[attribute]))
                    setattr(module, attribute, blank)
    try:
        yield
    except BaseException:
        for module, attribute, stand_in in stand_ins:
            delattr(module, attribute)
            vars(module)[attribute] = stand_in
        raise


def _survey(
    state: State, old_buffers: set[tuple[int, str]]
) -> tuple[list[TensorInfo], dict[str, int], dict[str, tuple[int, ...]]]:
    """The model's tensors in one order, the rank whose values count for each new one, and the others' stages."""
    infos = tensor_infos(state.model)
    new = [
        info
        for info in infos
        if info.is_parameter or (id(info.slots[0][0]._buffers), info.slots[0][1]) not in old_buffers
    ]
    own = {info.names[0]: (_entry(info), info.is_parameter, _quality(getattr(*info.slots[0]))) for info in new}
    stages, reports = zip(*all_gather_object((state.pipeline.index, own), group=state.everyone), strict=True)
    sources: dict[str, int] = {}
    holders: dict[str, tuple[int, ...]] = {}
    for name in dict.fromkeys(chain.from_iterable(reports)):
        found = [report.get(name) for report in reports]
        if None in found or len({entry[:3] for entry, _, _ in found}) > 1:
            raise ShardwiseError(
                f"The model has changed, but not alike on all ranks: they differ in {name}. Every rank must make the "
                "same change, also to the parts that another stage of a pipeline runs."
            )
        entries, (is_parameter, *_), qualities = zip(*found, strict=True)
        places = {stage for stage, entry in zip(stages, entries, strict=True) if entry.sharded}
        if places and is_parameter:  # the other stages have a stand-in, which no optimizer knows of
            holders[name] = tuple(sorted(places))
        if not max(qualities):
            raise ShardwiseError(f"{name} is new, but is on the meta device. Give it values before the next call.")
        if max(qualities) < _Quality.PLACED:
            sources[name] = qualities.index(max(qualities))
    order = {name: place for place, name in enumerate(reports[0])}
    return sorted(infos, key=lambda info: order.get(info.names[0], len(order))), sources, holders


class _Quality(enum.IntEnum):
    """How good one rank's values of a tensor are."""

    NONE = 0
    DOUBTFUL = 1  # NaN, as a value that was computed from a stand-in is
    REAL = 2
    PLACED = 3


def _quality(tensor: Tensor) -> _Quality:
    if isinstance(tensor, DTensor):
        return _Quality.PLACED if is_placed(tensor) else _Quality.NONE if tensor._layout.outside else _Quality.REAL
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return _Quality.NONE
    return _Quality.DOUBTFUL if tensor.isnan().any() else _Quality.REAL
