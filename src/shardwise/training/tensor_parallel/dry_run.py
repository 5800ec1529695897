"""Runs a weightless copy of a model on guessed inputs, one block of each kind, to record the flow of its channels."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.op_watching import WatchOps
from shardwise._torch.pytree import tree_leaves, tree_map
from shardwise.training.models.blocks import find_blocks
from shardwise.training.models.projections import is_adapted
from shardwise.training.models.signature import Signature, likely_inputs
from shardwise.training.tensor_parallel.channels import ChannelFlow
from shardwise.training.weightless import weightless_copy


def trace_channels(model: nn.Module, sample: Mapping[str, Any] | None) -> tuple[ChannelFlow, dict[str, str]]:
    """The flow, and for each weight that was spared a run, the name of its twin in a module of the same kind."""
    flow = ChannelFlow()
    # Under a torch function mode, such as the device's, PyTorch's own transformer layers keep off their fused kernels.
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            skeleton = _plain_copy(model, flow)
        except Exception:  # some attribute cannot be copied, so only shapes can tell
            return flow, {}
        runner = _Runner(skeleton, flow)
        runner.cover(skeleton, sample)
    return flow, runner.twins


def _plain_copy(model: nn.Module, flow: ChannelFlow) -> nn.Module:
    """In float32 and in eval mode, and without the user's hooks, which expect real calls."""

    def parameter(name: str, tensor: Tensor) -> Tensor:
        return nn.Parameter(flow.stand_in(name, tensor.shape, _plain_dtype(tensor)), requires_grad=False)

    def other(tensor: Tensor) -> Tensor:
        """Ranks must plan alike, so no floating-point values are read. Integers may be sizes or indices."""
        return torch.zeros(tensor.shape, dtype=torch.float32) if tensor.is_floating_point() else _on_cpu(tensor)

    skeleton = weightless_copy(model, parameter, other, hooks=False)
    for module in skeleton.modules():
        module.training = False
    return skeleton


def _plain_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


class _Runner:
    def __init__(self, model: nn.Module, flow: ChannelFlow) -> None:
        self.twins: dict[str, str] = {}
        self._flow = flow
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._inside: dict[nn.Module, list[str]] = {}
        self._kind = functools.cache(_kind)
        self._blocks: set[nn.Module] = set()
        self._finished: dict[nn.Module, None] = {}
        self._first_of_kind: dict[Hashable, nn.Module] = {}
        self._results: dict[Hashable, Any] = {}
        self._records: list[Any] = [flow.sides, flow.meetings, flow.needed_whole, self._finished, self._first_of_kind]
        for module in model.modules():
            if len(self._matrices(module)) > 1 and not is_adapted(module):
                watched = functools.partial(self._call, module, module.forward)
                vars(module)["forward"] = functools.update_wrapper(watched, module.forward)

    def cover(self, module: nn.Module, sample: Mapping[str, Any] | None = None) -> None:
        """Runs `module`, and then alone each part that was not reached, as a vision tower is not by text."""
        missing = [name for name in self._matrices(module) if (name, 1) not in self._flow.sides]
        if sum(name not in self.twins for name in missing) < 2 or is_adapted(module):
            return
        if module not in self._finished:
            if self._kind(module) in self._first_of_kind:
                return self._note_twins(module)
            self._blocks |= {block.module for block in find_blocks(module)}
            any(self._try(module, inputs) for inputs in _attempts(module, sample))
        for child in module.children():
            self.cover(child)

    def _try(self, module: nn.Module, inputs: Mapping[str, Any]) -> bool:
        """Of a run that fails, only what its finished blocks showed is kept."""
        self._keep()
        try:
            with WatchOps(self._flow.on_op):
                result = module(**inputs)
        except Exception:  # a wrong guess may fail in any way
            for record, length in zip(self._records, self._kept, strict=True):
                while len(record) > length:
                    record.popitem() if isinstance(record, dict) else record.pop()
            return False
        self._flow.need_whole(_streams(result))
        return True

    def _keep(self) -> None:
        self._flow.forget_tags()
        self._kept = list(map(len, self._records))

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if module in self._blocks:
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            key = (self._kind(module), *(each.shape for each in given))
            self._flow.need_whole(given[:1])
            if key in self._results:
                self._note_twins(module)
                return self._results[key]
        result = forward(*args, **kwargs)
        if all(each.numel() for each in _streams(result)):  # an expert without tokens has shown nothing
            self._finished[module] = None
            self._first_of_kind.setdefault(self._kind(module), module)
        if module in self._blocks:
            self._results[key] = result
            self._flow.need_whole(_streams(result))
            self._keep()
        return result

    def _note_twins(self, module: nn.Module) -> None:
        first = self._first_of_kind.get(self._kind(module), module)
        for own, theirs in zip(self._matrices(module), self._matrices(first), strict=True):
            if own != theirs:
                self.twins[own] = theirs

    def _matrices(self, module: nn.Module) -> list[str]:
        if module not in self._inside:
            known = (each for each in module.parameters() if each.ndim > 1 and id(each) in self._names)
            self._inside[module] = [self._names[id(each)] for each in known]
        return self._inside[module]


def _kind(module: nn.Module) -> Hashable:
    return type(module), *((name, parameter.shape) for name, parameter in module.named_parameters())


def _attempts(module: nn.Module, sample: Mapping[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A sample comes last, since it may be large."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
        return iter(())
    signature = Signature(module)
    guesses = likely_inputs(module, signature, samples=(1,))
    if sample is None:
        return guesses
    given = {key: value for key, value in sample.items() if signature.takes(key)} | signature.cache_off({})
    return itertools.chain(guesses, (tree_map(_on_cpu, each) for each in [given]))


def _on_cpu(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    blank = torch.zeros(value.shape, dtype=_plain_dtype(value))
    return blank.copy_(value) if type(value) is Tensor and not value.is_meta else blank


def _streams(result: Any) -> list[Tensor]:
    """The first tensor of a result and those like it, but not side outputs such as attention weights."""
    tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    return [each for each in tensors if (each.ndim, each.shape[-1:]) == (tensors[0].ndim, tensors[0].shape[-1:])]
