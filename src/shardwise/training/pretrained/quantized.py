"""Quantized weight files. FP8 weights with a scale for each block are multiplied out, and all others are refused."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from os import PathLike

import torch
from torch import Tensor

from shardwise.errors import CheckpointError
from shardwise.training.models.huggingface import Converted, Source
from shardwise.training.pretrained.files import settings_beside
from shardwise.training.safetensors_files import Stored
from shardwise.training.state import TensorInfo

_SCALE = "_scale_inv"
_USUAL_BLOCK = 128
_OTHER_SCHEMES = re.compile(
    r"(^|\.)(qweight|qzeros|SCB|absmax|quant_state\..*|scale_weight|weight_(packed|scale|scale_2|zero_point))$"
)
_FIX = "Give weights that are not quantized, or dequantize these with the library that made them."


def dequantized(
    stored: Mapping[str, Stored], wanted: Collection[str], weights: str | PathLike[str]
) -> dict[str, Source]:
    """The files' tensors with their scales applied. A model that has a place for a scale applies it itself."""

    def has_no_place(key: str) -> bool:
        return not any(name.endswith(key) or key.endswith(name) for name in wanted)

    if odd := next((key for key in stored if _OTHER_SCHEMES.search(key) and has_no_place(key)), None):
        raise CheckpointError(f"{weights} is quantized in a way that shardwise cannot read: it has {odd}. {_FIX}")
    found: dict[str, Source] = dict(stored)
    scales = [key for key in stored if key.endswith(_SCALE) and has_no_place(key)]
    config = (settings_beside(weights, "config.json") if scales else None) or {}
    given = (config.get("quantization_config") or {}).get("weight_block_size")
    for key in scales:
        name, scale = key.removesuffix(_SCALE), stored[key]
        weight = stored.get(name)
        floating = weight is not None and weight.dtype.is_floating_point and scale.dtype.is_floating_point
        block = _block(weight.shape, scale.shape, given) if weight is not None and floating else None
        if weight is None or block is None:
            raise CheckpointError(f"{weights} is quantized, but it is not clear how {key} scales {name}. {_FIX}")
        del found[key]
        found[name] = Converted(weight.shape, functools.partial(_scaled, weight, scale, block))
    return found


def refuse_codes(
    infos: Iterable[TensorInfo], found: Mapping[str, Source], unused: Collection[str], weights: str | PathLike[str]
) -> None:
    """A scheme that is not known by name still has integers for a parameter, or FP8 with scales left over."""
    for info in (info for info in infos if info.is_parameter and info.dtype.is_floating_point):
        for name in info.names:
            if not isinstance(source := found.get(name), Stored) or source.dtype == info.dtype:
                continue
            if not source.dtype.is_floating_point:
                raise CheckpointError(f"{weights} is quantized: it has {name} as {source.dtype}. {_FIX}")
            if source.dtype.itemsize == 1 and (scale := next((key for key in unused if "scale" in key), None)):
                raise CheckpointError(f"{weights} is quantized, but it is not clear what {scale} scales. {_FIX}")


def _block(shape: tuple[int, ...], counts: tuple[int, ...], given: list[int] | None) -> tuple[int, ...] | None:
    """The lengths of the block that one scale covers, if they are certain."""
    if all(count == 1 for count in counts):
        return shape
    if len(counts) != len(shape) or 0 in counts:
        return None

    def fits(block: tuple[int, ...]) -> bool:
        return len(block) == len(shape) and tuple(-(-n // size) for n, size in zip(shape, block, strict=True)) == counts

    ones = (1,) * (len(shape) - 2)
    if given:
        return block if fits(block := (*ones, *given)) else None
    even = tuple(length // count for length, count in zip(shape, counts, strict=True))
    usual = tuple(min(size, length) for size, length in zip((*ones, _USUAL_BLOCK, _USUAL_BLOCK), shape, strict=False))
    choices = {block for block in (even, usual) if all(block) and fits(block)}
    return choices.pop() if len(choices) == 1 else None


def _scaled(weight: Stored, scale: Stored, block: tuple[int, ...]) -> Tensor:
    factors = scale.read().float()
    if factors.numel() > 1:
        for dim, (length, size) in enumerate(zip(weight.shape, block, strict=True)):
            factors = factors.index_select(dim, torch.arange(length, device="cpu") // size)
    return weight.read().float() * (factors if factors.numel() > 1 else factors.view(()))
