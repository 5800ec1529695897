"""Writes Python values as strict JSON, and reads them back with their types. A tag is an object with one `$` key."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import CheckpointError

Store = Callable[[str, Tensor], Any]
"""Gives the JSON for the tensor at a path."""


def encode(value: Any, path: str, store: Store | None = None) -> Any:
    """`path` says where the value is, for errors and for `store`. Without `store`, tensors are refused."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(float(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}/{place}", store) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        pairs = [[encode(key, path), encode(item, f"{path}/{key}", store)] for key, item in value.items()]
        return dict(pairs) if all(isinstance(key, str) and key[:1] != "$" for key in value) else {"$dict": pairs}
    if isinstance(value, Tensor) and store is not None:
        return store(path, value)
    fix = "Convert it with .item() or .tolist()." if hasattr(value, "tolist") else "Convert it to numbers or text."
    raise TypeError(f"{path} is a {type(value).__name__}, which is not JSON data. {fix}")


def scalar(path: str, tensor: Tensor) -> Any:
    """A `Store` for single numbers, such as a step count, which go into the JSON itself."""
    if tensor.numel() != 1 or tensor.is_complex():
        raise TypeError(f"{path} is a tensor of shape {list(tensor.shape)}, but only one real number fits there.")
    return {"$scalar": [dtype_name(tensor.dtype), encode(tensor.item(), path)]}


def decode(data: Any, fetch: Callable[[str], Tensor] | None = None) -> Any:
    """`fetch` gives the stored tensor that has a key."""
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    match data:
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, fetch))
        case {"$dict": pairs}:
            return dict(decode(pairs, fetch))
        case {"$scalar": [dtype, number]}:
            return torch.tensor(decode(number), dtype=named_dtype(dtype), device="cpu")
        case {"$tensor": key} if fetch is not None:
            return fetch(key)
    return {key: decode(item, fetch) for key, item in data.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"It holds the dtype {name!r}, which this version of PyTorch lacks.")
    return dtype
