"""Takes a model over: checks the options, divides it into stages, places its weights and gives it its new methods."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from torch import nn

from shardwise.axes import AXES, BATCH_AXES, STAGE_AXES
from shardwise.mesh import DeviceMesh
from shardwise.pipelining import make_schedule
from shardwise.pipelining.pipe import Pipe
from shardwise.pipelining.schedule import Schedule
from shardwise.sequence.context_parallel import attention_method
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.placements import Placement
from shardwise.training.distribute import choose_placements, place_weights
from shardwise.training.fsdp.hooks import ShardedWeights, check_weight_options
from shardwise.training.gradients import clip_grad_norm
from shardwise.training.models.blocks import find_blocks
from shardwise.training.pipeline import balance
from shardwise.training.pipeline.split import Division, PipeStages, Undivided
from shardwise.training.pipeline.stages import Stages
from shardwise.training.pretrained import load, save
from shardwise.training.rng import drawing_alike
from shardwise.training.state import STATE_ATTRIBUTE, State, list_entries
from shardwise.training.step import Steps
from shardwise.training.tensor_parallel import tensor_plan


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    microbatches: int | None = None,
    schedule: str | Schedule = "1f1b",
    cuts: Sequence[str] | None = None,
    plan: Mapping[str, Placement] | None = None,
    seq_dims: Mapping[str, int] | None = None,
    attention: str = "auto",
    weights: str | PathLike[str] | None = None,
    compute_dtype: torch.dtype | None = None,
    recompute: bool = False,
    sample: Mapping[str, Any] | None = None,
) -> Any:
    """Spreads `model`, an nn.Module or a Pipe, over the axes dp, fsdp, tp, sp and pp of `mesh`, and returns it.

    The model is changed in place. It gets new parameters under the old names, so make the optimizer afterwards. It also
    gets the methods `forward_backward`, `clip_grad_norm_`, `full_state_dict` and `save_pretrained`.

    Args:
        microbatches: Into how many parts `forward_backward` cuts a batch. By default 1, or twice the size of pp.
        schedule: The pipeline's schedule, by name or as a Schedule.
        cuts: The names of the blocks that begin a stage. By default the stages cost about the same.
        plan: Placements on tp, by glob patterns of parameter names.
        seq_dims: The dim that sp cuts, by batch key.
        attention: How attention crosses sp: "auto", "ulysses" or "ring".
        weights: A hub name or folder from which a model on the meta device reads its own slices.
        compute_dtype: The dtype of the computation, while weights and reductions keep theirs.
        recompute: Whether blocks keep only their inputs, and run again in backward.
        sample: A small batch, from which a pipeline learns each stage's weights if it cannot guess the model's inputs.
    """
    _check_model(model, weights)
    sizes = _axis_sizes(mesh)
    order = _schedule_for(schedule, sizes["pp"], microbatches)
    check_weight_options(compute_dtype, recompute)
    with attention_method(attention):  # refuses an unknown name
        pass
    state = _new_state(model, mesh, sizes)
    read = None if weights is None else load.Reader(model, state.entries, weights)
    has_plan = sizes["tp"] > 1 or (plan is not None and "tp" in (mesh.mesh_dim_names or ()))
    choose_placements(state, tensor_plan(model, sizes["tp"], plan) if has_plan else {})
    division = _divide(state, order, cuts, sample)

    # Nothing above communicates, or changes the model but to untie what the weights give different values. So all
    # ranks find a mistake alike, before the model is taken over.
    vars(model)[STATE_ATTRIBUTE] = state
    place_weights(state, read, lambda: isinstance(division, Stages) and division.running)
    sharded_weights = ShardedWeights(state, compute_dtype, recompute)
    may_run_plain = state.compute.size == 1 and compute_dtype is None and not recompute
    steps = Steps(state, order, division, sharded_weights, seq_dims, attention, may_run_plain)
    vars(model).update(
        forward=functools.wraps(model.forward)(functools.partial(steps.forward)),
        forward_backward=steps.forward_backward,
        clip_grad_norm_=functools.partial(clip_grad_norm, state),
        full_state_dict=functools.partial(save.full_state_dict, state),
        save_pretrained=functools.partial(save.save_pretrained, state),
    )
    if inspect.ismethod(generate := getattr(model, "generate", None)):  # all ranks must sample the same tokens
        vars(model)["generate"] = drawing_alike(state.everyone, state.device)(generate)
    return model


def _check_model(model: nn.Module, weights: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"sw.parallelize takes an nn.Module or a Pipe, not {type(model).__name__}.")
    taken = any(STATE_ATTRIBUTE in vars(module) for module in model.modules())
    if taken or any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError(
            "This model is already on a mesh, and sw.parallelize takes a model over only once. Pass a fresh model or "
            "a copy.deepcopy made beforehand. Under sw.simulate, build it inside the function or pass it in args."
        )
    empty = next((name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta), None)
    if empty is not None and weights is None:
        raise ValueError(f"{empty} is on the meta device and has no values. Say where to read them with weights=.")


def _axis_sizes(mesh: DeviceMesh) -> dict[str, int]:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"sw.parallelize needs a mesh such as sw.make_mesh('dp=2'), not {mesh!r}.")
    if mesh.mesh_dim_names is None:
        raise ValueError(f"The mesh's axes need names, from {', '.join(AXES)}. Make it as in sw.make_mesh(dp=2).")
    for name in mesh.mesh_dim_names:
        if name not in AXES:
            raise ValueError(f"Unknown mesh axis {name!r}. The axes for training are {', '.join(AXES)}.")
    return dict.fromkeys(AXES, 1) | dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))


def _schedule_for(schedule: str | Schedule, ranks: int, microbatches: int | None) -> Schedule:
    if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
        raise ValueError(f"microbatches must be a positive integer, not {microbatches!r}.")
    if not isinstance(schedule, Schedule):
        named = make_schedule(schedule, ranks, microbatches or (2 * ranks if ranks > 1 else 1))
        return named if ranks > 1 else make_schedule("1f1b", 1, named.microbatches)
    if schedule.ranks != ranks:
        raise ValueError(f"The schedule is for {schedule.ranks} ranks, but the mesh has pp={ranks}. Make them equal.")
    if microbatches not in (None, schedule.microbatches):
        raise ValueError(
            f"The schedule has {schedule.microbatches} microbatches, but microbatches={microbatches}. Leave that out."
        )
    return schedule


def _new_state(model: nn.Module, mesh: DeviceMesh, sizes: dict[str, int]) -> State:
    """The compute mesh always has a row axis, if need be of size 1: its cut marks the batch dim for dropout."""
    world, names = mesh._world, mesh.mesh_dim_names or ()
    pipeline = mesh._group((names.index("pp"),) if "pp" in names else ())
    kept = [name for name in STAGE_AXES if sizes[name] > 1]
    ranks = mesh._group(tuple(names.index(name) for name in kept)).ranks
    if not any(name in BATCH_AXES for name in kept):
        kept.insert(0, "dp")
    grid = torch.tensor(ranks, device="cpu").view([sizes[name] for name in kept])
    return State(
        model=model,
        mesh=mesh,
        compute_mesh=DeviceMesh(mesh.device_type, grid, mesh_dim_names=kept),
        everyone=world.group(mesh._ranks),
        pipeline=pipeline,
        compute=world.group(ranks),
        device=world.device if world.device.type == mesh.device_type else torch.device(mesh.device_type),
        entries=list_entries(model),
        blocks={},
    )


def _divide(state: State, schedule: Schedule, cuts: Sequence[str] | None, sample: Mapping[str, Any] | None) -> Division:
    """Also sets the entries' holders and the state's blocks."""
    if isinstance(state.model, Pipe):
        if cuts is not None:
            raise ValueError("A Pipe is already cut. Leave out cuts=, and give pipeline() a split_spec.")
        return PipeStages(state.model, state.entries, schedule)
    blocks = find_blocks(state.model)
    if schedule.stages == 1:
        balance.places_of(blocks, cuts or ())  # a script may keep its cuts when it drops pp, but not a wrong name
        state.blocks = {block.name: block.module for block in blocks}
        return Undivided()
    stages = Stages(state.model, state.entries, blocks, schedule, state.device, cuts, sample)
    mine = schedule.stages_of(state.pipeline.index)
    state.blocks = {block.name: block.module for block in blocks if stages.stage_of[block.name] in mine}
    return stages
