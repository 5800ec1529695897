"""Keeps views true where one device would give a view but the data had to move.

The moved copy is a mirror of its base. Views of the copy carry the mirror, and the dispatch consults it around every
op: a changed base is copied over again, and a write to the copy is copied back.
"""

import weakref

import torch
from torch import Tensor

from shardwise._torch.tensors import shares_storage, unversioned_alias, version
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.redistribute import move

LIVE_MIRRORS: set[weakref.ref] = set()
"""While this is empty, as it nearly always is, the dispatch need not look for mirrors."""


class Mirror:
    def __init__(self, base: DTensor, copy: Tensor, layout: Layout) -> None:
        # The base is wrapped anew, since in-place views such as transpose_ rebind the caller's wrapper.
        self.base, self.copy, self.layout = viewed(base, base._local, base._layout), copy, layout
        self._agree()
        LIVE_MIRRORS.add(weakref.ref(self, LIVE_MIRRORS.discard))

    def _agree(self) -> None:
        self.base_version, self.copy_version = version(self.base._local), version(self.copy)

    def was_written(self) -> bool:
        return self.copy_version is not None and version(self.copy) not in (None, self.copy_version)

    def refresh(self) -> None:
        base = self.base
        if base._mirror is not None:
            base._mirror.refresh()
        if self.was_written():  # through to_local()
            self.write_back(tracked=False)
        current = version(base._local)
        if current is None:
            # A write could have gone unnoticed. The copy's version stays, or backward would refuse what it has saved.
            with torch.inference_mode(self.copy.is_inference()), torch.no_grad():
                unversioned_alias(self.copy).copy_(move(base._local, base._layout, self.layout))
        elif current != self.base_version:
            with torch.inference_mode(self.copy.is_inference()):
                self.copy.copy_(move(base._local, base._layout, self.layout))
        self._agree()

    def write_back(self, tracked: bool) -> None:
        """`tracked` says whether autograd saw the write."""
        base = self.base
        with torch.set_grad_enabled(tracked):
            base._local.copy_(move(self.copy, self.layout, base._layout))
        self._agree()
        if base._mirror is not None:
            base._mirror.write_back(tracked)


def mirrored(base: DTensor, layout: Layout) -> DTensor:
    """`base` in another layout, acting as a view of it."""
    copy = move(base._local, base._layout, layout)
    if shares_storage(copy, base._local) or not copy.is_contiguous():
        copy = copy.clone(memory_format=torch.contiguous_format)
    result = wrap(copy, Layout(layout.mesh, layout.shape, layout.shardings, layout.partial, base._layout.strides))
    result._mirror = Mirror(base, copy, layout)
    return result


def viewed(base: DTensor, local: Tensor, layout: Layout) -> DTensor:
    """Wraps a shard that may be a view of `base`'s."""
    result = wrap(local, layout)
    if base._mirror is not None and shares_storage(local, base._local):
        result._mirror = base._mirror
    return result
