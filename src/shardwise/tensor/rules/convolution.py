"""Convolutions, on batch, channels or whole patches.

Sharded input channels leave a partial sum, unless each shard holds whole groups.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.rules.labelled import is_sharded, run_filled
from shardwise.tensor.solver import Labels, Shapes


class _Window(NamedTuple):
    """How the filters slide. Each field is one value for all spatial dims, or one for each."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    transposed: bool = False
    output_padding: Any = 0

    def tiles(self, dim: int, length: int) -> bool:
        """Whether a filter of `length` parts the input's `dim` into patches, with no overlap, gap or padding."""
        padding = 0 if isinstance(self.padding, str) else self.padding  # "same" needs a stride of 1
        found = [_along(each, dim - 2) for each in (self.stride, padding, self.dilation, self.output_padding)]
        return found == [length, 0, 1, 0]


def _along(option: Any, index: int) -> Any:
    return option[min(index, len(option) - 1)] if isinstance(option, Sequence) and option else option


def _convolving(shapes: Shapes, transposed: bool, grouped: bool) -> Labels:
    space = (None,) * (len(shapes[0] or ()) - 2)
    taken, given = (None, None) if grouped else ("in", "out")
    weight = (taken, given, *space) if transposed else (given, taken, *space)
    return Labels([("batch", taken, *space), weight, (given,)], [("batch", given, *space)], added=(2,))


def _convolving_groups(shapes: Shapes) -> Labels:
    """For operands whose channels are split into (group, channel within it)."""
    rest = (None,) * (len(shapes[0] or ()) - 2)
    images = ("batch", "group", *rest)
    return Labels([images, ("group", None, *rest), ("group", None)], [images])


def _convolved(kernel: Op, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: _Window) -> Any:
    """`kernel(input, weight, bias, groups)` is the op, with its other arguments bound."""
    if input.ndim == weight.ndim - 1:
        return _convolved(kernel, input.unsqueeze(0), weight, bias, groups, window).squeeze(0)
    if input.ndim != weight.ndim or weight.ndim < 3 or groups < 1 or weight.shape[0] % groups:
        raise RuntimeError(
            f"A weight of shape {list(weight.shape)} in {groups} groups does not fit an input of {list(input.shape)}."
        )
    across, within = weight.shape[0], weight.shape[1] * groups
    taken, given = (across, within) if window.transposed else (within, across)
    if input.shape[1] != taken or (bias is not None and bias.shape != (given,)):
        raise RuntimeError(f"The weight expects an input of {taken} channels, and a bias, if any, of {given}.")
    for dim in range(2, input.ndim):
        patch = 1 if window.transposed else weight.shape[dim]
        if is_sharded(input, dim) and window.tiles(dim, weight.shape[dim]) and input.shape[dim] > patch and len(input):
            # Each patch becomes a sample, so a video that is sharded on its frames gives tokens that are sharded too.
            count = input.shape[dim] // patch
            patches = input.narrow(dim, 0, count * patch).unflatten(dim, (count, patch)).movedim(dim, 1)
            output = _convolved(kernel, patches.flatten(0, 1), weight, bias, groups, window)
            return output.unflatten(0, (-1, count)).movedim(1, dim).flatten(dim, dim + 1).contiguous()
    if groups == 1 or not (is_sharded(input, 1) or is_sharded(weight, 0)):
        operands = (input, weight, bias)
        return run_filled(_convolving, lambda *shards: kernel(*shards, groups), operands, window.transposed, groups > 1)

    def on_groups(images: Tensor, filters: Tensor, offsets: Tensor | None) -> Tensor:
        held = len(filters)
        offsets = None if offsets is None else offsets.flatten()
        return kernel(images.flatten(1, 2), filters.flatten(0, 1), offsets, held).unflatten(1, (held, -1))

    split = (groups, -1)
    operands = (input.unflatten(1, split), weight.unflatten(0, split), None if bias is None else bias.view(split))
    return run_filled(_convolving_groups, on_groups, operands).flatten(1, 2)


def convolution(
    order: str, func: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **options: Any
) -> Any:
    """`order` names the op's arguments after the bias."""
    options.update(zip(order.split(), args, strict=False))
    groups = options.pop("groups", 1)

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        return func(input, weight, bias, groups=groups, **options)

    window = _Window(**{"transposed": "transpose" in func.__name__, **options})
    return _convolved(kernel, input, weight, bias, groups, window)


_ORDERS = {
    "conv1d conv2d conv3d": "stride padding dilation groups",
    "conv_transpose1d conv_transpose2d conv_transpose3d": "stride padding output_padding groups dilation",
    "convolution": "stride padding dilation transposed output_padding groups",
}
for _names, _order in _ORDERS.items():
    rule(_names)(functools.partial(convolution, _order))
