"""Random values that do not depend on the cut."""

from typing import Any

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback


@rule("F.dropout")
def dropout(func: Op, input: DTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input if p == 0 or not training else fallback(func, input, p, training, inplace=inplace)
