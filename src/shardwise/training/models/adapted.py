"""Writes plain models that have peft's adapters, each as its own library does."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.training.models.huggingface import forget_adapters, is_peft_class


def has_adapters(model: nn.Module) -> bool:
    return is_peft_class(type(model)) or bool(vars(model).get("peft_config"))


def is_adapter(name: str) -> bool:
    return "lora_" in name


def save_lora(model: Any, folder: Path) -> None:
    """For a diffusers model, whose `load_lora_adapter` opens the folder."""
    active, *others = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if others:
        raise ValueError("Several adapters are active. Choose the one to be saved with model.set_adapter(name).")
    model.save_lora_adapter(str(folder), adapter_name=active)


def save_merged(model: Any, folder: Path, dtype: torch.dtype | None, max_shard_size: int) -> None:
    """It changes `model`, which must be a copy."""
    merged = model.merge_and_unload() if is_peft_class(type(model)) else _merged_in_place(model)
    if not hasattr(merged, "save_pretrained"):
        raise TypeError(f"A {type(merged).__name__} has no format of its own. Merge its full_state_dict() yourself.")
    nn.Module.to(merged, dtype=dtype).save_pretrained(str(folder), max_shard_size=max_shard_size)


def _merged_in_place(model: Any) -> Any:
    """For a model that was given `add_adapter`, and so has no wrapper that could merge."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, BaseTunerLayer):
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
            elif isinstance(layer, ModulesToSaveWrapper):
                setattr(parent, name, layer.unload_and_optionally_merge_module(True, False, None))
    del model.peft_config
    forget_adapters(model)
    return model
