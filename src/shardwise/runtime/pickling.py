"""Pickles values for another rank, with their tensors as plain bytes or left out.

PyTorch's own pickle of a view brings its whole storage, and those of some dtypes cannot be loaded.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor


class ValuePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_quantized or value.is_meta:
            return super().reducer_override(value)
        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((value.numel(),), (1,))
        return _tensor_from_bytes, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor_from_bytes(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
    return tensor


def dump_outline(
    value: Any, describe: Callable[[Tensor], tuple[Tensor, Any]], known: Mapping[int, Any] | None = None
) -> tuple[bytes, list[Tensor]]:
    """A pickle of `value` without its tensors, and those tensors, each once.

    `describe` gives the tensor to list in place of one that is left out, and what the pickle is to say about it.
    `known` has names, by id, for objects that the reader has too. Only their names are pickled.
    """
    file = io.BytesIO()
    pickler = _OutlinePickler(file)
    pickler.describe, pickler.listed, pickler.known = describe, {}, known or {}
    pickler.dump(value)
    return file.getvalue(), [tensor for _, tensor in pickler.listed.values()]


def load_outline(outline: bytes, rebuild: Callable[[int, Any], Tensor], known: Mapping[Any, Any] | None = None) -> Any:
    """The value again. `rebuild` makes each tensor from its index in the list and its description."""
    unpickler = _OutlineUnpickler(io.BytesIO(outline))
    unpickler.rebuild, unpickler.known = rebuild, known or {}
    return unpickler.load()


class _OutlinePickler(cloudpickle.Pickler):
    describe: Callable[[Tensor], tuple[Tensor, Any]]
    listed: dict[int, tuple[int, Tensor]]
    known: Mapping[int, Any]

    def persistent_id(self, value: Any) -> tuple[int | None, Any] | None:
        if not isinstance(value, Tensor):
            return (None, self.known[id(value)]) if id(value) in self.known else None
        tensor, description = self.describe(value)
        return self.listed.setdefault(id(tensor), (len(self.listed), tensor))[0], description


class _OutlineUnpickler(pickle.Unpickler):
    rebuild: Callable[[int, Any], Tensor]
    known: Mapping[Any, Any]

    def persistent_load(self, saved: tuple[int | None, Any]) -> Any:
        index, description = saved
        return self.known[description] if index is None else self.rebuild(index, description)
