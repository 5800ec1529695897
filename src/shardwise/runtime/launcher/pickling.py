"""Pickles values for another process, with their tensors as plain bytes.

PyTorch's own pickle of a view brings its whole storage, and those of some dtypes cannot be loaded.
"""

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
