"""The built-in model: a small transformer over bytes, written for one device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

END = 256  # the token after a document's bytes
VOCABULARY = 257
WIDTH = 128
HEAD_WIDTH = 32
BLOCKS = 4


class Output(NamedTuple):
    loss: Tensor | None
    logits: Tensor


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, length, _ = x.shape
        heads = (batch, length, WIDTH // HEAD_WIDTH, HEAD_WIDTH)
        q, k, v = (project(x).view(heads).transpose(1, 2) for project in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.o(mixed.transpose(1, 2).reshape(batch, length, WIDTH))


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.feed_forward_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), mask))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_forward_norm(x)))))


class ByteTransformer(nn.Module):
    def __init__(self, length: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(length, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(BLOCKS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None, position_ids: Tensor | None = None) -> Output:
        """Padding comes last in a sequence, so causal attention needs no mask to keep it from the real tokens."""
        places, mask = torch.arange(input_ids.shape[1], device=input_ids.device), None
        if position_ids is not None:  # packed: a token sees back as far as its document's start
            distance = places[:, None] - places
            mask = (distance >= 0) & (distance <= position_ids[:, None, :, None])
        x = self.tokens(input_ids) + self.positions(places if position_ids is None else position_ids)
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(self.norm(x))
        if labels is None:
            return Output(None, logits)
        return Output(F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), labels[:, 1:].reshape(-1)), logits)
