"""Gives its own methods to a peft model that is wrapped round a model on a mesh.

Without them, peft would hand each call on to the inner model, which knows nothing of the wrapper's names and weights.
DistributedDataParallel is refused as a wrapper.
"""

import dataclasses
import functools
from collections.abc import Callable
from os import PathLike
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardwise.errors import ShardwiseError
from shardwise.training.gradients import clip_grad_norm
from shardwise.training.inventory import inventory, states_in
from shardwise.training.models import huggingface
from shardwise.training.pretrained import save
from shardwise.training.state import State


@functools.cache
def watch_wrappers() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and isinstance(parent, nn.parallel.DistributedDataParallel) and states_in(child):
        raise ShardwiseError(
            "This model is on a mesh, which already sums its gradients, so it cannot be wrapped in "
            "DistributedDataParallel. Give the mesh a dp axis instead. With transformers or TRL, pass the plain model "
            "to shardwise.hf.Trainer or shardwise.hf.with_mesh(SFTTrainer), with mesh=."
        )
    if child is not None and huggingface.is_peft_class(type(parent)) and states_in(child):
        # Partials, so that a deep copy of the wrapper has methods of its own.
        vars(parent).update({name: functools.partial(method, parent) for name, method in _METHODS.items()})
        vars(parent).update(merging_methods(parent, child, None))


def merging_methods(outer: nn.Module, tuner: nn.Module, unloaded: Callable[[nn.Module], None] | None) -> dict[str, Any]:
    names = (name for name in (*huggingface.UNLOADING, *huggingface.MERGING) if hasattr(type(tuner), name))
    return {name: functools.partial(_merge, name, outer, unloaded) for name in names}


def _merge(name: str, outer: Any, unloaded: Callable[[nn.Module], None] | None, /, *args: Any, **kwargs: Any) -> Any:
    """peft merges shards as they are. But it compares the embeddings' addresses, and knows nothing of stages."""
    tuner, states, unloads = outer.base_model, states_in(outer), name in huggingface.UNLOADING
    pipelined = any(state.pipeline.size > 1 for state in states)

    def layers() -> list[nn.Module]:
        embeddings = huggingface.resized_layers(tuner) if unloads else []
        return embeddings + (huggingface.adapted_layers(tuner) if pipelined else [])

    def call() -> Any:
        result = getattr(tuner, name)(*args, **kwargs)
        if unloads and unloaded is not None:
            unloaded(result)
        return result

    return states[0].with_whole(layers, call)() if states and (unloads or pipelined) else call()


def _state_of(outer: nn.Module) -> State:
    return dataclasses.replace(states_in(outer)[0], model=outer)


def _step(method: str, outer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if huggingface.learns_prompts(outer):
        raise ShardwiseError(
            "This adapter works outside the model that is on the mesh, where a step does not run it. "
            "Call get_peft_model first, and pass its result to sw.parallelize."
        )
    return getattr(states_in(outer)[0].model, method)(*args, **kwargs)


def _clip(outer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    return clip_grad_norm(inventory(outer) or _state_of(outer), *args, **kwargs)


def _save(outer: nn.Module, /, folder: str | PathLike[str], **options: Any) -> None:
    if states_in(outer):
        save.save_pretrained(_state_of(outer), folder, **options)
    else:  # a plain copy
        type(outer).save_pretrained(outer, folder, **options)  # type: ignore[attr-defined]


_METHODS: dict[str, Any] = {
    "forward_backward": functools.partial(_step, "forward_backward"),
    "evaluate": functools.partial(_step, "evaluate"),
    "clip_grad_norm_": _clip,
    "full_state_dict": lambda outer: save.full_state_dict(_state_of(outer)),
    "save_pretrained": _save,
}
