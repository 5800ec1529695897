"""One stage of a pipeline that the user puts together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise import trees
from shardwise.collectives.groups import resolve
from shardwise.compat.torch.pipelining.by_hand import DrivenByHand
from shardwise.mesh import DeviceMesh
from shardwise.tensor import DTensor

__all__ = ["PipelineStage", "build_stage"]


class PipeInfo(NamedTuple):
    """What a traced stage knows of the others."""

    num_stages: int
    shared: tuple[dict[int, str], ...]  # for each parameter that several stages use, its name by stage


class PipelineStage(DrivenByHand):
    """Stage `stage_index` of `num_stages`, run by a rank of `group`. Its results are the next stage's arguments.

    Shapes and dtypes travel with every message, so they may change, and the examples (`input_args` and the like) are
    not needed. A DTensor arrives on `get_mesh(mesh_dim_names, None)`, or else on the mesh of the same names and shape
    that an example or a parameter lies on. `dw_builder()` gives a function to call after a microbatch's backward.
    """

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str,
        input_args: Any = None,
        output_args: Any = None,
        output_grads: Any = None,
        input_grads: Any = None,
        group: Any = None,
        dw_builder: Callable[[], Callable[[], Any]] | None = None,
        get_mesh: Callable[[tuple[str, ...] | None, Any], DeviceMesh] | None = None,
    ) -> None:
        if not 0 <= stage_index < num_stages:
            raise ValueError(f"A pipeline of {num_stages} has stages 0 to {num_stages - 1}, not {stage_index}.")
        super().__init__()
        self.submod, self.stage_index, self.num_stages = submodule, stage_index, num_stages
        self.device, self.group, self.dw_builder = device, group, dw_builder
        self._members = resolve(group)
        self.group_rank, self.group_size = self._members.index, self._members.size
        if self.group_size > num_stages:
            raise RuntimeError(f"{num_stages} stages are too few for {self.group_size} ranks. Pass a smaller group=.")
        self.stage_index_to_group_rank = {index: index % self.group_size for index in range(num_stages)}
        self._get_mesh = get_mesh
        self._example_meshes = _meshes_in((input_args, output_args, output_grads, input_grads))
        self._pipe: PipeInfo | None = None

    def _mesh_like(self, names: tuple[str, ...] | None, shape: tuple[int, ...]) -> DeviceMesh:
        """This rank's counterpart of the mesh on which the stage before it made a DTensor."""
        if self._get_mesh is not None:
            known = {self._get_mesh(names, None)}
        else:
            known = self._example_meshes | _meshes_in(list(self.submod.parameters()))
            known = {mesh for mesh in known if mesh.mesh_dim_names == names}
        known = {mesh for mesh in known if mesh.shape == shape}
        if len(known) != 1:
            raise ValueError(
                f"Stage {self.stage_index} is sent a DTensor from a mesh of shape {shape} with the axes {names}, and "
                f"knows {len(known)} such meshes. Pass get_mesh=lambda names, _: mesh[names] to its PipelineStage."
            )
        return known.pop()


def build_stage(
    stage_module: nn.Module, stage_index: int, pipe_info: PipeInfo, device: torch.device | str, group: Any = None
) -> PipelineStage:
    """The stage of a Pipe's `get_stage_module(stage_index)`, or of a wrapper round it, moved to `device`."""
    if not any(parameter.is_meta for parameter in stage_module.parameters()):
        stage_module.to(device)
    stage = PipelineStage(stage_module, stage_index, pipe_info.num_stages, device, group=group)
    stage._pipe = pipe_info
    return stage


def _meshes_in(tree: Any) -> set[DeviceMesh]:
    return {leaf.device_mesh for leaf in trees.leaves(tree).values() if isinstance(leaf, DTensor)}
