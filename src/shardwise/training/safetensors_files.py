"""Reads and writes safetensors files, a tensor at a time.

The safetensors package (0.8) will not do where no rank may hold the whole model. It wants all of a file's tensors at
once to write it. To read, it maps the file, whose pages then count towards the rank's memory, or with `backend="pread"`
loads the whole tensor for any slice: an eighth of the rows or columns of 256 MiB peaks at 288 MiB, against 40 MiB here.
"""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.errors import CheckpointError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_READ_BYTES = 4 << 20  # the most that one read holds beside its destination


class Stored(NamedTuple):
    """A tensor in a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    descriptor: int | None = None  # of the open file, which can be read even after it has been deleted

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(whole, [slice(0, length) for length in self.shape])
        return whole

    def read_into(self, out: Tensor, box: Sequence[slice]) -> None:
        """Copies a rectangle to `out`, which may have another dtype or device. It reads only the rows that it needs."""
        if not self.shape:
            self._replace(shape=(1,)).read_into(out.view(1), [slice(0, 1)])
            return
        if not out.numel():
            return
        rows, row_bytes = box[0], math.prod(self.shape[1:]) * self.dtype.itemsize
        if row_bytes > _READ_BYTES:
            for place, row in enumerate(range(rows.start, rows.stop)):
                inner = self._replace(offset=self.offset + row * row_bytes, shape=self.shape[1:])
                inner.read_into(out[place], box[1:])
            return
        direct = out.is_cpu and out.is_contiguous() and (out.dtype, out.shape[1:]) == (self.dtype, self.shape[1:])
        with reopened(self.path, self.descriptor) as file:
            file.seek(self.offset + rows.start * row_bytes)
            for part in out.split(_READ_BYTES // row_bytes):
                buffer = part if direct else torch.empty(len(part), *self.shape[1:], dtype=self.dtype, device="cpu")
                if file.readinto(_bytes_of(buffer)) != buffer.nbytes:
                    raise CheckpointError(f"{self.path} is truncated.")
                if not direct:
                    part.copy_(buffer[(slice(None), *box[1:])])


def reopened(path: Path, descriptor: int | None) -> io.BufferedReader:
    if descriptor is None:
        return open(path, "rb")
    os.lseek(descriptor, 0, os.SEEK_SET)
    return open(descriptor, "rb", closefd=False)


def list_tensors(path: Path, descriptor: int | None = None) -> dict[str, Stored]:
    """What a file holds, from its header."""
    try:
        with reopened(path, descriptor) as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > min(size, _LONGEST_HEADER):
                raise ValueError("it has no header")
            header = json.loads(file.read(length))
        found = {}
        for name, fields in header.items():
            if name != "__metadata__":
                start, stop = (_LENGTH_BYTES + length + offset for offset in fields["data_offsets"])
                dtype, shape = _DTYPES[fields["dtype"]], tuple(fields["shape"])
                if stop - start != math.prod(shape) * dtype.itemsize or not _LENGTH_BYTES <= start <= stop <= size:
                    raise ValueError(f"{name} does not fit in it")
                found[name] = Stored(path, start, dtype, shape, descriptor)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
    return found


def check_storable(name: str, dtype: torch.dtype) -> None:
    if dtype not in _CODES:
        raise TypeError(f"{name} is {dtype}, which safetensors cannot store. Convert it to another dtype first.")


def in_file_order(likes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest dtypes come first, which keeps every tensor aligned."""
    return dict(sorted(likes.items(), key=lambda pair: -pair[1].dtype.itemsize))


def write_tensors(path: Path, likes: Mapping[str, Tensor], values: Iterable[Tensor]) -> str:
    """Writes and syncs a file, and gives its SHA-256. `values` come in the order of `likes`, which may be meta."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, like in likes.items():
        offsets = [offset, offset := offset + like.numel() * like.dtype.itemsize]
        header[name] = {"dtype": _CODES[like.dtype], "shape": list(like.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    start = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    digest = hashlib.sha256(start)
    with open(path, "wb") as file:
        file.write(start)
        for value in values:
            if value.numel():
                data = _bytes_of(value.detach().cpu().resolve_conj().resolve_neg().contiguous())
                digest.update(data)
                file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    # NumPy would bar the tensor's storage from being resized, so it is given another tensor over the same memory.
    return memoryview(torch.from_dlpack(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)).numpy())  # type: ignore[arg-type]
