"""Traces a module and splits it into a Pipe."""

import contextlib
import copy
import dataclasses
import difflib
import enum
import inspect
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardwise import trees
from shardwise._torch import graphs
from shardwise.pipelining.calls import Slot, TracedCall, argument_leaves, fill
from shardwise.pipelining.pipe import Pipe, Program, all_state
from shardwise.pipelining.stages import split_trace

_WITHOUT_TRACING = "or use sw.parallelize on the module itself, which does not trace"


class SplitPoint(enum.Enum):
    """Which side of a submodule a split point is on."""

    BEGINNING = 1
    END = 2


def pipe_split() -> None:
    """Ends a stage, when called in a forward that `pipeline` is tracing. At any other time it does nothing."""
    if export := sys.modules.get("shardwise._torch.export"):  # slow to import, and loaded if a trace is running
        export.mark()


def pipeline(
    module: nn.Module,
    mb_args: Sequence[Any],
    mb_kwargs: Mapping[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
) -> Pipe:
    """Traces `module` on an example microbatch, and splits it at its `pipe_split()` calls and at `split_spec`, which
    maps names of submodules to the side on which to split. The module is left as it is."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"pipeline() traces an nn.Module, not {type(module).__name__}.")
    if not isinstance(mb_args, tuple | list):
        raise TypeError(f"mb_args is a tuple of example arguments, as in (x,), not {type(mb_args).__name__}.")
    example = (tuple(mb_args), dict(mb_kwargs or {}))
    split_spec = {name: _own_point(point) for name, point in (split_spec or {}).items()}
    _check_split_spec(module, split_spec)

    # A trace holds only the branches taken, so train and eval mode need one each.
    present = _trace(_stand_in(module), example, split_spec)
    other: Program | str
    try:
        other = _trace(_stand_in(module).train(not module.training), example, split_spec)
        if len(other.stages) != len(present.stages):
            other = f"It has {len(other.stages)} stages there and {len(present.stages)} in the other. Split both alike."
    except Exception as error:  # only matters to those who use that mode
        other = f"Tracing it failed with {type(error).__name__}: {error}"
    return Pipe(module, {module.training: present, not module.training: other})


def _own_point(point: Any) -> Any:
    """A model's file may name its split points with PyTorch's enum."""
    theirs = getattr(sys.modules.get("torch.distributed.pipelining"), "SplitPoint", ())
    return SplitPoint[point.name] if isinstance(point, theirs) else point


def _check_split_spec(module: nn.Module, split_spec: dict[str, SplitPoint]) -> None:
    names = [name for name, _ in module.named_modules(remove_duplicate=False) if name]
    for name, point in split_spec.items():
        if name not in names:
            close = difflib.get_close_matches(str(name), names) or names[:3]
            raise ValueError(f"split_spec names {name!r}, which is not a submodule. Use a name such as {close}.")
        if not isinstance(point, SplitPoint):
            raise TypeError(f"split_spec[{name!r}] is {point!r}. Use SplitPoint.BEGINNING or SplitPoint.END.")


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy of `module` that shares its tensors' memory."""
    tensors = [*all_state(module).values()]
    tensors += [value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor)]
    double = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
    for part in double.modules():
        # Untied, so that the trace tells which of a tied weight's names each stage uses.
        for name, tensor in all_state(part, recurse=False).items():
            if isinstance(tensor, nn.Parameter):
                setattr(part, name, nn.Parameter(tensor.detach(), tensor.requires_grad))
        if getattr(getattr(part, "config", None), "use_cache", False):
            part.config.use_cache = False  # type: ignore[union-attr]
    return double


def _trace(module: nn.Module, example: Any, split_spec: dict[str, SplitPoint]) -> Program:
    tensors: list[torch.Tensor] = []

    def to_slot(_: trees.Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return Slot(len(tensors) - 1)

    flat = _Flat(module, trees.map_leaves(to_slot, example), split_spec)
    if not tensors:
        raise ValueError("The example holds no tensor. Pass pipeline() one microbatch of the module's arguments.")
    # Export takes a size of 1 as fixed, and a forward may branch on it, so one sample may need a trace of its own.
    # Which tensors have samples is a guess. It is safe, since every trace checks the calls that it is given.
    samples = next((len(tensor) for tensor in tensors if tensor.ndim), None)
    others = [(torch.cat([t, t]) if samples == 1 else t[:1]) if t.shape[:1] == (samples,) else t for t in tensors]
    if samples == 1:
        other = _attempt(flat, others)
        if other is not None and _holds(other, example):
            return other
        program = _trace_at(flat, tensors)
    else:
        program = _trace_at(flat, tensors)
        other = None if _holds(program, fill(flat.notes.example, others)) else _attempt(flat, others)
    fits = other is not None and len(other.stages) == len(program.stages)
    return dataclasses.replace(program, alternative=other) if fits else program


def _attempt(flat: "_Flat", tensors: list[torch.Tensor]) -> Program | None:
    with contextlib.suppress(Exception):  # a real fault shows at the user's own shapes too
        return _trace_at(flat, tensors)
    return None


def _holds(program: Program, call: Any) -> bool:
    try:
        program.call.inputs(*call)
    except ValueError:
        return False
    return True


def _trace_at(flat: "_Flat", tensors: list[torch.Tensor]) -> Program:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    from shardwise._torch import export

    # Copies, because export would take one tensor given twice, as inputs and as labels, to be always the same.
    copies = [torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in tensors]
    for double, tensor in zip(copies, tensors, strict=True):
        double.requires_grad_(tensor.requires_grad)
    try:
        trace = export.trace(flat, copies)
    except GuardOnDataDependentSymNode as error:
        raise ValueError(
            f"The module branches on a tensor's values, which a trace cannot follow. Use torch.where, "
            f"{_WITHOUT_TRACING}."
        ) from error
    stages = split_trace(trace._replace(state={key: name.removeprefix("module.") for key, name in trace.state.items()}))

    # Code such as `.to(x.dtype)` is traced with the dtype spelt out.
    code = "".join(stage.source for stage in stages)
    dtypes = [tensor.dtype if str(tensor.dtype) in code else None for tensor in tensors]
    state = {name: tensor.dtype for name, tensor in all_state(flat.module).items() if str(tensor.dtype) in code}
    signature = _bare(inspect.signature(flat.module.forward))
    call = TracedCall(signature, argument_leaves(signature, *flat.notes.example), trace.sizes, dtypes, trace.guards)
    return Program(call, stages, flat.notes.output, state)


def _bare(signature: inspect.Signature) -> inspect.Signature:
    """Without annotations, which need not pickle."""
    return inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])


class _Flat(nn.Module):
    """Takes and returns flat tensors, so that export need not know the module's containers."""

    def __init__(self, module: nn.Module, example: Any, split_spec: dict[str, SplitPoint]) -> None:
        super().__init__()
        self.module = module
        # What goes into a trace and comes out of it besides tensors. Export undoes changes to a module's attributes.
        self.notes = SimpleNamespace(example=example, output=None, splits_reached=set())
        self.split_names = list(split_spec)
        for name, point in split_spec.items():
            self._split_at(name, point)

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        args, kwargs = fill(self.notes.example, tensors)
        buffers = dict(self.module.named_buffers())
        output = self.module(*args, **kwargs)
        for name, buffer in self.module.named_buffers():
            if buffers.get(name) is not buffer:
                raise ValueError(f"A trace would lose the assignment to the buffer {name}. Update it with copy_().")
        for name in self.split_names:
            if name not in self.notes.splits_reached:
                raise ValueError(f"split_spec names {name!r}, which forward never calls. Name a submodule that runs.")
        return self._flatten(output)

    def _split_at(self, name: str, point: SplitPoint) -> None:
        def split(*_: Any) -> None:
            self.notes.splits_reached.add(name)
            pipe_split()

        part = self.module.get_submodule(name)
        (part.register_forward_pre_hook if point is SplitPoint.BEGINNING else part.register_forward_hook)(split)

    def _flatten(self, output: Any) -> tuple[Any, ...]:
        results: list[Any] = []

        def to_slot(path: trees.Path, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                results.append(leaf)
                return Slot(len(results) - 1)
            if isinstance(leaf, torch.Size):
                return trees.map_leaves(to_slot, tuple(leaf), path)
            if not isinstance(leaf, bool | int | float | str | enum.Enum | torch.dtype | None):
                raise ValueError(
                    f"{trees.spell('output', path)} is a {type(leaf).__name__}, which a trace cannot return. Return "
                    "tensors in tuples, lists, mappings or dataclasses. For a key-value cache, pass use_cache=False."
                )
            return leaf

        self.notes.output = trees.map_leaves(to_slot, output)
        if name := graphs.custom_function_behind([result for result in results if isinstance(result, torch.Tensor)]):
            raise ValueError(
                f"A trace would lose the backward of {name}. Define it with torch.library.custom_op, "
                f"{_WITHOUT_TRACING}."
            )
        return tuple(results)
