"""Private PyTorch names, but for a Module's own tables, so that a new PyTorch release has one place to break."""

OPTIMIZER_IMPORTS = "torch._dynamo"
"""The slow import that the first optimizer of a process sets off."""
