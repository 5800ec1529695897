"""What one rank holds of a model, and how that goes into a checkpoint and comes out of one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from shardwise.errors import CheckpointError
from shardwise.runtime.world import current
from shardwise.tensor.dtensor import DTensor
from shardwise.training.checkpoints.manifest import Manifest
from shardwise.training.checkpoints.shards import ReadPlan, WritePlan
from shardwise.training.checkpoints.values import decode, encode
from shardwise.training.state import STATE_ATTRIBUTE, TensorInfo, state_of, tensor_infos
from shardwise.transport.group import Group


class ModelState(NamedTuple):
    model: nn.Module
    group: Group | None  # the ranks that save and load together; None for a plain model, which is this rank's alone
    infos: list[TensorInfo]
    stage: int = 0  # this rank's index on the pp axis
    leads: bool = True  # whether it is the first rank there, which writes the tensors that are not DTensors

    def owns(self, info: TensorInfo) -> bool:
        """Whether this stage's copy is the one that is saved."""
        return info.holders[0] == self.stage

    def store(self, writes: WritePlan) -> Manifest:
        """Adds this stage's tensors to `writes`, and gives its part of the manifest."""
        keys: dict[str, str] = {}
        states = {}
        for info in self.infos:
            if info.saved and self.owns(info):
                key = f"model/{info.names[0]}"
                writes.add(key, getattr(*info.slots[0]), self.leads)
                keys |= dict.fromkeys(info.names, key)
        for name, module in self._modules_with_state().items():
            inside = (info for info in self.infos if info.names[0].startswith(name and f"{name}."))
            if next((info.holders[0] for info in inside), 0) == self.stage:
                states[name] = encode(
                    module.get_extra_state(), f"modules/{name}", lambda key, each: writes.add(key, each, self.leads)
                )
        return {"model": keys, "modules": states if self.leads else {}}

    def plan(self, manifest: Manifest, reads: ReadPlan) -> Callable[[], None]:
        """Plans the reads of the model's tensors, and gives what is left to do after them."""
        keys, saved = manifest["model"], [info for info in self.infos if info.saved]
        modules = self._modules_with_state()
        _check_names([name for info in saved for name in info.names], keys, "")
        _check_names(modules, manifest["modules"], "the extra state of the module ")
        for info in saved:
            if len({keys[name] for name in info.names}) > 1:
                raise CheckpointError(
                    f"{' and '.join(info.names)} are tied in the model, but not in the checkpoint. Untie them."
                )
            tensor = info.tensor
            if tensor is not None and tensor.is_meta:
                raise ValueError(f"{info.names[0]} is on the meta device. Give the model memory, as with to_empty().")
            if tensor is not None:
                reads.plan(keys[info.names[0]], tensor, info.names[0])
        states = decode([manifest["modules"][name] for name in modules], reads.plan_new)

        def finish() -> None:
            for module, state in zip(modules.values(), states, strict=True):
                module.set_extra_state(state)

        return finish

    def _modules_with_state(self) -> dict[str, nn.Module]:
        modules = self.model.named_modules()
        return {name: each for name, each in modules if type(each).get_extra_state is not nn.Module.get_extra_state}


def model_state_of(model: nn.Module) -> ModelState:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}. The folder comes first.")
    if STATE_ATTRIBUTE in vars(model):
        state = state_of(model)
        return ModelState(model, state.everyone, state.infos, state.pipeline.index, state.compute.index == 0)
    infos = tensor_infos(model)
    if not any(isinstance(info.tensor, DTensor) for info in infos):
        return ModelState(model, None, infos)
    everyone = current().everyone  # the model was sharded by hand
    return ModelState(model, everyone, infos, leads=everyone.index == 0)


def _check_names(wanted: Iterable[str], saved: dict[str, Any], kind: str) -> None:
    wanted = dict.fromkeys(wanted)
    for names, others, fault in (
        (wanted, saved, "is missing from the checkpoint"),
        (saved, wanted, "is not in the model"),
    ):
        if odd := [name for name in names if name not in others]:
            more = f", like {len(odd) - 1} more" if len(odd) > 1 else ""
            raise CheckpointError(f"{kind}{odd[0]} {fault}{more}. Build the model as it was when it was saved.")
