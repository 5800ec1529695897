"""One block of the scores, forward and backward, as a part of a softmax over many blocks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._torch.attention import Kernel, kernel_for
from shardwise.tensor.local_attention import Shards, by_groups, scores_of, stacked
from shardwise.tensor.rules.reduction import wide


class Softmax(NamedTuple):
    """For each query, with weights exp(score - peak): the weighted sum of the values, and the sum of the weights.

    The peak and the total stay apart, since a log-sum-exp loses the total beside a mask of the dtype's least value.
    """

    values: Tensor
    peak: Tensor  # -inf where no key has been seen
    total: Tensor

    @staticmethod
    def empty(query: Tensor, width: int) -> "Softmax":
        values = query.new_zeros((*query.shape[:-1], width), dtype=wide(query.dtype))
        total = values.new_zeros((*query.shape[:-1], 1))
        return Softmax(values, torch.full_like(total, -math.inf), total)

    def rows(self, rows: slice) -> "Softmax":
        return Softmax(*(each[..., rows, :] for each in self))

    def absorb(self, other: "Softmax") -> None:
        peak = torch.maximum(self.peak, other.peak)
        shift = _finite(peak)
        mine, theirs = (self.peak - shift).exp_(), (other.peak - shift).exp_()
        self.values.mul_(mine).addcmul_(other.values, theirs)
        self.total.mul_(mine).addcmul_(other.total, theirs)
        self.peak.copy_(peak)

    def finished(self) -> "Softmax":
        """With the output as its values. A query that saw nothing gets zeros, and weights of 0 in backward."""
        total = self.total.masked_fill(self.total == 0, 1)
        return Softmax(self.values.div_(total), _finite(self.peak), total)


def fused_kernel(block: Shards) -> Kernel | None:
    if block.dropout is not None or (block.mask is not None and block.mask.dtype != torch.bool):
        return None
    return kernel_for(block.query, block.key, block.value, block.mask is not None, block.causal)


def forward(block: Shards) -> Softmax:
    if kernel := fused_kernel(block):
        output, peak = kernel.forward(*block[:3], _additive(block), block.causal, block.scale)
        if block.mask is not None:  # the kernel gives 0 for a row that sees nothing
            peak = peak.masked_fill(~block.mask.any(-1), -math.inf)
        return Softmax(output, peak.unsqueeze(-1), peak.new_ones(()))
    query, key, value = (each.to(wide(each.dtype)) for each in block[:3])
    scores = scores_of(query, key, block.mask, block.scale)
    peak = scores.amax(-1, True)
    weights = scores.sub_(_finite(peak)).exp_()
    total = weights.sum(-1, True)
    if block.dropout is not None:
        weights *= block.dropout.factors(weights)
    return Softmax(by_groups(weights, value), peak, total)


def backward(block: Shards, result: Softmax, grad: Tensor) -> tuple[Tensor, ...]:
    """The block's part of the gradients of the queries, the keys, the values and, under a float mask, the scores."""
    if kernel := fused_kernel(block):
        log_total = (result.peak + result.total.log()).squeeze(-1)
        operands = (*block[:3], _additive(block), result.values, log_total)
        return kernel.backward(grad, *operands, causal=block.causal, scale=block.scale)
    query, key, value, grad = (each.to(wide(each.dtype)) for each in (*block[:3], grad))
    weights = scores_of(query, key, block.mask, block.scale).sub_(result.peak).exp_().div_(result.total)
    kept = weights if block.dropout is None else weights * block.dropout.factors(weights)
    scores_grad = by_groups(grad, value.mT).mul_(kept).sub_(weights * (grad * result.values).sum(-1, True))
    groups = key.shape[-3]
    return (
        by_groups(scores_grad, key).mul_(block.scale),
        (stacked(scores_grad, groups).mT @ stacked(query, groups)).mul_(block.scale),
        stacked(kept, groups).mT @ stacked(grad, groups),
        scores_grad,
    )


def _additive(block: Shards) -> Tensor | None:
    """The fused kernel's form of a boolean mask."""
    if block.mask is None:
        return None
    return block.query.new_zeros(block.mask.shape).masked_fill_(~block.mask, -math.inf)


def _finite(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak.isneginf(), 0)
