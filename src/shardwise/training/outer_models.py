"""Gives its own methods to a peft model that is wrapped round a model on a mesh.

Without them, peft would hand each call on to the inner model, which knows nothing of the wrapper's names and weights.
"""

import dataclasses
import functools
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
    if child is not None and huggingface.is_peft_class(type(parent)) and (states := states_in(child)):
        _add_methods(parent, states[0])


def _add_methods(outer: nn.Module, state: State) -> None:
    def training(method: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if huggingface.learns_prompts(outer):
                raise ShardwiseError(
                    "This adapter works outside the model that is on the mesh, where a step does not run it. "
                    "Call get_peft_model first, and pass its result to sw.parallelize."
                )
            return getattr(state.model, method)(*args, **kwargs)

        return call

    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Tensor:
        return clip_grad_norm(inventory(outer) or state, *args, **kwargs)

    def full_state_dict() -> dict[str, Tensor]:
        return save.full_state_dict(dataclasses.replace(state, model=outer))

    def save_pretrained(folder: str | PathLike[str], **options: Any) -> None:
        save.save_pretrained(dataclasses.replace(state, model=outer), folder, **options)

    vars(outer).update({method: training(method) for method in ("forward_backward", "evaluate")})
    vars(outer).update({each.__name__: each for each in (clip_grad_norm_, full_state_dict, save_pretrained)})
