"""The styles of tensor parallelism: how a module's weights, inputs and outputs lie on a mesh of one axis."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from shardwise.compat.torch.tensor.distribute import distribute_module, distribute_tensor
from shardwise.mesh import DeviceMesh
from shardwise.pipelining.specs import MismatchError
from shardwise.tensor import DTensor, Replicate, Shard
from shardwise.tensor.placements import Placement
from shardwise.tensor.sharding import chunk_sizes

__all__ = [
    "ColwiseParallel",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
]

Layouts = Placement | Sequence[Placement | None]


class ParallelStyle(ABC):
    """The base of the styles. A subclass defines `_apply(module, device_mesh)`, which returns the module."""

    src_data_rank: int | None = 0

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module: ...

    def __repr__(self) -> str:
        settings = [f"{name}={value}" for name, value in vars(self).items() if name != "src_data_rank"]
        return f"{type(self).__name__}({', '.join(settings)})"


class _WeightParallel(ParallelStyle):
    """Shards a linear layer or an embedding."""

    _weight_dims: ClassVar[dict[type[nn.Module], int]]

    def __init__(self, given: Placement, wanted: Placement, use_local_output: bool) -> None:
        self.input_layouts, self.output_layouts, self.use_local_output = (given,), (wanted,), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        dim = next((dim for kind, dim in self._weight_dims.items() if isinstance(module, kind)), None)
        if dim is None:
            raise NotImplementedError(
                f"{type(self).__name__} shards an nn.Linear or an nn.Embedding, not a {type(module).__name__}. "
                "Name its layers in the plan, or write a ParallelStyle for it."
            )
        if device_mesh.ndim != 1:
            raise ValueError(f"A style needs a mesh of one axis, not {device_mesh}. Pick one, as in mesh['tp'].")
        (given,), (wanted,), local = self.input_layouts, self.output_layouts, self.use_local_output
        needed: Placement = Replicate()
        if isinstance(module, nn.Linear) and dim == 1:
            needed = Shard(-1)
            if given == needed:  # the weight tells the shards' lengths, so the ranks need not exchange them
                given = needed = Shard(-1, chunk_sizes(module.weight.shape[1], device_mesh.size()))

        def shard(name: str, part: nn.Module, mesh: DeviceMesh) -> None:
            for key, value in [] if name else list(part.named_parameters(recurse=False)):
                placement = Shard(dim) if dim < value.ndim else Replicate()
                sharded = distribute_tensor(value, mesh, [placement], src_data_rank=self.src_data_rank)
                setattr(part, key, nn.Parameter(sharded, value.requires_grad))

        return distribute_module(
            module,
            device_mesh,
            shard,
            lambda _, inputs, mesh: _first_placed(inputs, mesh, given, needed),
            lambda _, output, mesh: _placed(output, mesh, wanted, wanted, local),
        )


class ColwiseParallel(_WeightParallel):
    """Shards a linear layer's or an embedding's output features. By default the input is replicated."""

    _weight_dims: ClassVar = {nn.Linear: 0, nn.Embedding: 1}

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(input_layouts or Replicate(), output_layouts or Shard(-1), use_local_output)


class RowwiseParallel(_WeightParallel):
    """Shards a linear layer's input features, or an embedding's rows. By default the output is replicated."""

    _weight_dims: ClassVar = {nn.Linear: 1, nn.Embedding: 0}

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(input_layouts or Shard(-1), output_layouts or Replicate(), use_local_output)


class SequenceParallel(ParallelStyle):
    """Replicates a module, such as a norm, and runs it on an input that is sharded on `sequence_dim`."""

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_sharding, self.use_local_output = (Shard(sequence_dim),), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        (tokens,), local = self.sequence_sharding, self.use_local_output

        def prepare(_: nn.Module, inputs: tuple[Any, ...], mesh: DeviceMesh) -> tuple[Any, ...]:
            ready = inputs and isinstance(inputs[0], DTensor) and inputs[0].placements[0].is_shard(tokens.dim)
            return inputs if ready else _first_placed(inputs, mesh, tokens, tokens)

        return distribute_module(
            module, device_mesh, None, prepare, lambda _, out, mesh: out.to_local() if local else out
        )


class PrepareModuleInput(ParallelStyle):
    """Takes each argument as lying in its `input_layouts`, and moves it to the desired one. None leaves it alone."""

    def __init__(
        self,
        *,
        input_layouts: Layouts | None = None,
        desired_input_layouts: Layouts | None = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts, self.desired_input_layouts = _paired(input_layouts, desired_input_layouts, "input")
        self.input_kwarg_layouts = dict(input_kwarg_layouts or {})
        self.desired_input_kwarg_layouts = dict(desired_input_kwarg_layouts or {})
        if input_kwarg_layouts is not None:
            _paired([*self.input_kwarg_layouts.values()], [*self.desired_input_kwarg_layouts.values()], "input_kwarg")
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def prepare(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            local = self.use_local_output
            if self.input_layouts is not None:
                args = _all_placed(args, device_mesh, self.input_layouts, self.desired_input_layouts, local, "input")
            given, wanted = self.input_kwarg_layouts.get, self.desired_input_kwarg_layouts.get
            return args, {k: _placed(value, device_mesh, given(k), wanted(k), local) for k, value in kwargs.items()}

        module.register_forward_pre_hook(prepare, with_kwargs=True)
        return module


class PrepareModuleOutput(ParallelStyle):
    """Takes each result as lying in its `output_layouts`, and moves it to the desired one. None leaves it alone."""

    def __init__(
        self, *, output_layouts: Layouts, desired_output_layouts: Layouts, use_local_output: bool = True
    ) -> None:
        self.output_layouts, self.desired_output_layouts = _paired(output_layouts, desired_output_layouts, "output")
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def prepare(_: nn.Module, args: Any, output: Any) -> Any:
            outputs = output if isinstance(output, tuple) else (output,)
            layouts = self.output_layouts, self.desired_output_layouts
            results = _all_placed(outputs, device_mesh, *layouts, self.use_local_output, "output")
            return results[0] if len(results) == 1 else results

        module.register_forward_hook(prepare)
        return module


class PrepareModuleInputOutput(ParallelStyle):
    """`PrepareModuleInput` and `PrepareModuleOutput` in one."""

    def __init__(
        self,
        *,
        input_layouts: Layouts | None = None,
        desired_input_layouts: Layouts | None = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_input: bool = False,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.prepare_module_output._apply(self.prepare_module_input._apply(module, device_mesh), device_mesh)


def _placed(value: Any, mesh: DeviceMesh, given: Placement | None, wanted: Placement | None, local: bool) -> Any:
    """`value` in the `wanted` placement. A plain tensor is a shard in the `given` one, and a DTensor knows its own."""
    if given is None:
        return value
    if not isinstance(value, Tensor):
        raise MismatchError(f"A {type(value).__name__} cannot be placed as {given}. Give None as its layout.")
    if not isinstance(value, DTensor):
        value, wanted = DTensor.from_local(value, mesh, [given]), None if wanted == given else wanted
    if wanted is not None:
        value = value.redistribute(placements=[wanted])
    return value.to_local() if local else value


def _first_placed(inputs: tuple[Any, ...], mesh: DeviceMesh, given: Placement, wanted: Placement) -> tuple[Any, ...]:
    if not inputs:
        raise TypeError("A module with a parallel style takes its input by position, not by keyword.")
    return _placed(inputs[0], mesh, given, wanted, False), *inputs[1:]


def _all_placed(values: Sequence[Any], mesh: DeviceMesh, given: Any, wanted: Any, local: bool, role: str) -> Any:
    if len(values) != len(given):
        raise ValueError(f"The module has {len(values)} {role}s, but {len(given)} {role}_layouts. Give one for each.")
    return tuple(_placed(value, mesh, old, new, local) for value, old, new in zip(values, given, wanted, strict=True))


def _paired(given: Layouts | None, wanted: Layouts | None, role: str) -> tuple[Any, Any]:
    given, wanted = ((each,) if isinstance(each, Placement) else each for each in (given, wanted))
    if given is not None and (wanted is None or len(given) != len(wanted)):
        raise MismatchError(f"{role}_layouts is {given}, but desired_{role}_layouts is {wanted}. Give one for each.")
    return given, wanted
