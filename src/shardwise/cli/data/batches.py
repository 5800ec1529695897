"""Turns a corpus into an endless run of padded batches, which depend on the seed and the step alone."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.cli.data.documents import Corpus, Document

IGNORED_LABEL = -100
_BLOCKS_IN_POOL = 8


class Position(NamedTuple):
    """How far the data has been read. It is all that resuming needs, however long the run has been."""

    epoch: int = 0
    pool: int = 0
    taken: int = 0


class Batches:
    """Each epoch puts the blocks in a new order. A few blocks at a time make a pool, whose sequences are shuffled."""

    def __init__(
        self, corpus: Corpus, encode: Callable[[Document], list[int]], rows: int, length: int, seed: int
    ) -> None:
        self._corpus, self._encode, self._rows, self._length, self._seed = corpus, encode, rows, length, seed
        self.position = Position()
        self._loaded: tuple[int, int] | None = None
        self._pool: list[list[int]] = []

    def __next__(self) -> dict[str, Tensor]:
        sequences = [self._next_sequence() for _ in range(self._rows)]
        width = max(map(len, sequences))
        labels = torch.tensor([tokens + [IGNORED_LABEL] * (width - len(tokens)) for tokens in sequences], device="cpu")
        return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED_LABEL).long(), "labels": labels}

    def _next_sequence(self) -> list[int]:
        epoch, pool, taken = self.position
        pools = -(-self._corpus.blocks // _BLOCKS_IN_POOL)
        for _ in range(2 * pools + 1):
            if self._loaded != (epoch, pool):
                self._loaded, self._pool = (epoch, pool), self._read_pool(epoch, pool)
            if taken < len(self._pool):
                self.position = Position(epoch, pool, taken + 1)
                return self._pool[taken]
            (epoch, pool), taken = divmod(epoch * pools + pool + 1, pools), 0
        raise ValueError(f"No document of {self._corpus.name} has two tokens, so there is nothing to predict.")

    def _read_pool(self, epoch: int, pool: int) -> list[list[int]]:
        order = list(range(self._corpus.blocks))
        random.Random(f"{self._seed} {epoch}").shuffle(order)
        sequences = []
        for block in order[pool * _BLOCKS_IN_POOL : (pool + 1) * _BLOCKS_IN_POOL]:
            for document in self._corpus.read(block):
                try:
                    tokens = self._encode(document)
                except ValueError as error:
                    raise ValueError(f"{self._corpus.name}, line {document.line}: {error}") from None
                # Sequences overlap by one token, so every token but the document's first is predicted once.
                starts = range(0, len(tokens) - 1, self._length - 1)
                sequences += [tokens[start : start + self._length] for start in starts]
        random.Random(f"{self._seed} {epoch} {pool}").shuffle(sequences)
        return sequences
