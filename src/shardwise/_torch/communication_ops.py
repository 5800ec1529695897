"""The ops by which PyTorch names its collectives, and where in the autograd graph a call is made."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed._functional_collectives  # defines the ops of torch.ops.c10d_functional
from torch.utils._python_dispatch import TorchDispatchMode

_functional, _c10d = torch.ops.c10d_functional, torch.ops.c10d

SCATTER = _c10d.scatter_
BY_EVENT = {
    "all_reduce": _functional.all_reduce,
    "all_gather": _functional.all_gather_into_tensor,
    "reduce_scatter": _functional.reduce_scatter_tensor,
    "all_to_all": torch.ops._dtensor.shard_dim_alltoall,
    "broadcast": _c10d.broadcast_,
    "scatter": SCATTER,
    "gather": _c10d.gather_,
    "reduce": _c10d.reduce_,
}
_MOVES_NO_SHARDS = ("wait", "wrap", "barrier", "send", "recv", "check")

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr


def running_node_number() -> int | None:
    """What `next_node_number` gave just before the node that backward is running was made. None outside backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


class WatchCollectives(TorchDispatchMode):
    """Calls `seen` with each collective that passes PyTorch's dispatcher. `inside` is true while one runs."""

    def __init__(self, seen: Callable[[Any], None]) -> None:
        super().__init__()
        self.seen = seen
        self.inside = False

    # The base class would also swap flags of the whole process, which simulated ranks would restore out of order.
    def __enter__(self) -> "WatchCollectives":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if "c10d" not in func.namespace or any(word in name for word in _MOVES_NO_SHARDS):
            return func(*args, **kwargs or {})
        self.seen(func.overloadpacket if func.namespace == "c10d" else getattr(_functional, name, func.overloadpacket))
        self.inside = True
        try:
            return func(*args, **kwargs or {})
        finally:
            self.inside = False
