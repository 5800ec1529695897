"""Checksums of tensors. Each is worked out on its tensor's device, and is the same on any."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)  # multiplying by one loses no bit
_PIECE = 1 << 22  # words hashed at a time, which bounds the temporary memory


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Of the values' bits, in row-major order. All that lie on a GPU are read in one transfer."""
    sums = [_checksum(tensor) for tensor in tensors]
    away = [each for each in sums if not each.is_cpu]
    read = iter(torch.stack([each.to(away[0].device) for each in away]).tolist() if away else ())
    return [int(each) if each.is_cpu else next(read) for each in sums]


def _checksum(tensor: Tensor) -> Tensor:
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    if not values.numel():
        return torch.zeros((), dtype=torch.int64, device="cpu")
    data = values.as_strided((values.numel(),), (1,)).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words, sums = data.view(torch.int64), []
    for start in range(0, len(words), _PIECE):
        piece = words[start : start + _PIECE]
        mixed = torch.arange(start, start + len(piece), device=piece.device).mul_(_ODD[0]).add_(piece)
        for odd in _ODD[1:]:
            mixed.bitwise_xor_(_high_half(mixed)).mul_(odd)
        sums.append(mixed.bitwise_xor_(_high_half(mixed)).sum())
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum()


def _high_half(words: Tensor) -> Tensor:
    """Without the sign, which would make a word and its complement hash alike."""
    return (words >> 32).bitwise_and_(0xFFFFFFFF)
