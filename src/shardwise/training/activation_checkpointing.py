"""Activation checkpointing: a block keeps only its inputs, and runs again in backward as if for the first time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._torch.pytree import tree_leaves
from shardwise._torch.saving import write_count
from shardwise._torch.touching import is_untouched
from shardwise.mesh import DeviceMesh
from shardwise.tensor import rng
from shardwise.tensor.dtensor import DTensor
from shardwise.training.microbatching.module_state import LARGEST_BLIND_COPY
from shardwise.training.microbatching.moment import Moment
from shardwise.training.rng import host_state, set_host_state

Slot = tuple[nn.Module, str]


def recomputed(
    forward: Callable[..., Any],
    buffers: Sequence[Slot],
    modules: Sequence[nn.Module],
    mesh: DeviceMesh,
    device: torch.device,
) -> Callable[..., Any]:
    anchor = torch.empty(0, device=device)  # tells checkpoint whose random state and autocast to replay

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        runs = _Runs(forward, (args, kwargs), buffers, Moment(modules), rng.scope_of(mesh))
        return checkpoint(runs, anchor, use_reentrant=False)

    return call


class _Runs:
    """The first run may write to its inputs, to a key-value cache and to buffers. Later runs get copies of the old."""

    def __init__(
        self, forward: Callable[..., Any], inputs: Any, buffers: Sequence[Slot], moment: Moment, scope: rng.Scope | None
    ) -> None:
        self._forward, self._inputs, self._buffers, self._scope = forward, inputs, buffers, scope
        self._moment, self._has_run = moment, False
        self._host_state = host_state()  # checkpoint replays only PyTorch's generators
        self._old_inputs: dict[int, tuple[Tensor, Tensor]] = {}  # the input is kept so that its id stays its own
        self._old_buffers: dict[Slot, Tensor] = {}
        self._unwritten: list[tuple[Tensor, int]] = []

    def __call__(self, anchor: Tensor) -> Any:
        if self._has_run:
            return self._again()
        self._has_run = True
        args, kwargs = self._inputs
        self._inputs = _copied(self._inputs, {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        inputs = [(each, _writes(each), _snapshot(each)) for each in tensors]
        present = {slot: buffer for slot in self._buffers if (buffer := getattr(*slot)) is not None}
        buffers = {slot: buffer.clone() for slot, buffer in present.items()}
        result = self._forward(*args, **kwargs)
        for tensor, writes, old in inputs:
            if _writes(tensor) == writes:
                self._unwritten.append((tensor, writes))
            else:
                self._old_inputs[id(tensor)] = tensor, old
        for slot, old in buffers.items():
            new = getattr(*slot)
            if not (new is present[slot] and is_untouched(getattr(new, "_local", new))) and _may_differ(old, new):
                self._old_buffers[slot] = old
        self._moment.end_first_run()
        return result

    def _again(self) -> Any:
        if any(_writes(tensor) != writes for tensor, writes in self._unwritten):
            raise RuntimeError(
                "A block's input was modified by an inplace operation after the block ran, so recompute=True cannot "
                "run the block again. Use the op's out-of-place form, as in x = x + block(x)."
            )
        args, kwargs = _copied(self._inputs, {key: old.clone() for key, (_, old) in self._old_inputs.items()})
        # In the ordinary loop, backward runs after the forward's scope has ended.
        with (
            nullcontext() if self._scope is None else rng.scope(*self._scope),
            self._moment.revisited(),
            _buffers_replaced(self._old_buffers),
        ):
            present = host_state()
            set_host_state(self._host_state)
            try:
                return self._forward(*args, **kwargs)
            finally:
                set_host_state(present)


def _may_differ(old: Tensor, new: Tensor) -> bool:
    """Comparing would stall a GPU, so there a small buffer's old values are kept unasked."""
    if new.device.type == "cpu":
        return not torch.equal(old, new)
    return old.numel() * old.element_size() <= LARGEST_BLIND_COPY or not torch.equal(old, new)


def _writes(tensor: Tensor) -> int:
    return write_count(tensor._local if isinstance(tensor, DTensor) else tensor)


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy that is outside the graph, but makes the same graph as the original."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _copied(value: Any, replacements: dict[int, Tensor]) -> Any:
    """Copies containers and transformers' caches, which grow by rebinding their tensors. Tensors are shared."""
    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if type(value) in (list, tuple):
        return type(value)(_copied(item, replacements) for item in value)
    if type(value) is dict:
        return {key: _copied(item, replacements) for key, item in value.items()}
    if hasattr(value, "get_seq_length"):
        twin = copy.copy(value)
        vars(twin).update(_copied(vars(value), replacements))
        return twin
    return value


@contextmanager
def _buffers_replaced(old: dict[Slot, Tensor]) -> Iterator[None]:
    present = {slot: getattr(*slot) for slot in old}
    for (module, name), buffer in old.items():
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for (module, name), buffer in present.items():
            setattr(module, name, buffer)
