"""Finds the layers that tensor parallelism can shard, and what it must keep together in each."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

# All that is known of particular models. The first two lists serve where the config has no `base_model_tp_plan`.
_COLUMN_PARALLEL = """
q_proj k_proj v_proj query key value q k v q_attn c_attn
gate_proj up_proj fc1 c_fc wi wi_0 wi_1 intermediate.dense
"""
_ROW_PARALLEL = "o_proj out_proj o c_proj down_proj fc2 wo output.dense"
_FUSED = {"c_attn": None, "qkv_proj": None, "gate_up_proj": 2}  # how many side by side; None: as the heads tell
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_ADAPTED = ".base_layer"  # where peft keeps the layer that it wraps


class Projection(NamedTuple):
    path: tuple[str, ...]  # as it would be without adapters
    module: Any
    on_outputs: bool  # whether it is sharded on its outputs or on its inputs
    dim: int  # of the weight, for that side

    @property
    def width(self) -> int:
        return self.module.weight.shape[self.dim]


class Heads(NamedTuple):
    number: int
    width: int | None


def without_adapters(name: str) -> str:
    return name.replace(_ADAPTED, "")


def find_projections(model: nn.Module) -> Iterator[Projection]:
    styles = {name: _config_plan(module) for name, module in model.named_modules() if _config_plan(module)}
    by_name = dict.fromkeys(_COLUMN_PARALLEL.split(), "colwise") | dict.fromkeys(_ROW_PARALLEL.split(), "rowwise")
    for name, module in model.named_modules():
        transposed = type(module).__name__ == "Conv1D"  # transformers' linear layer with a weight of (inputs, outputs)
        if not transposed and not isinstance(module, nn.Linear):
            continue
        owners = [owner for owner in styles if not owner or name.startswith(f"{owner}.")]
        patterns, name = styles[owners[-1]] if owners else by_name, without_adapters(name)
        style = next((style for pattern, style in patterns.items() if fnmatchcase(f".{name}", f"*.{pattern}")), "")
        if "colwise" in style or "rowwise" in style:
            on_outputs = "colwise" in style
            yield Projection(tuple(name.split(".")), module, on_outputs, int(on_outputs == transposed))


def heads_of(module: nn.Module, projections: list[Projection]) -> Heads | None:
    """The query heads of `module`, if it is an attention layer with these projections."""
    count, width = _number(module, _HEAD_COUNTS), _number(module, _HEAD_WIDTHS)
    if count is None and width is not None:
        widest = max(each.width for each in projections) // width
        count = _number(getattr(module, "config", None), _HEAD_COUNTS) or widest
    return Heads(count, width) if count else None


def fused_parts(projection: Projection, heads: Heads | None) -> int:
    parts = _FUSED.get(projection.path[-1], 1)
    if parts is None and heads is not None and heads.width and not projection.width % (heads.number * heads.width):
        return projection.width // (heads.number * heads.width)
    return parts if parts and not projection.width % parts else 1


def head_groups(heads: Heads, projections: list[Projection]) -> int:
    """The number of key heads: the most equal parts into which every projection falls on head boundaries."""
    return math.gcd(heads.number, *(each.width // (heads.width or 1) for each in projections))


def _config_plan(module: nn.Module) -> dict[str, str]:
    plan = getattr(getattr(module, "config", None), "base_model_tp_plan", None) or {}
    return {pattern: style for pattern, style in plan.items() if isinstance(style, str)}


def _number(holder: Any, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if type(value := getattr(holder, name, None)) is int and value > 0), None)
