"""The op rules, one file for each family. Importing a file registers its rules."""

from shardwise.tensor.rules import (  # noqa: F401
    attention,
    attributes,
    autograd,
    contraction,
    conversion,
    embedding,
    extremes,
    foreach,
    index,
    join,
    loss,
    normalization,
    pointwise,
    random,
    reduction,
    slicing,
    view,
)
