"""Moves tensors between ranks: through shared memory, Gloo or NCCL, or within one process."""

BACKEND_NAME = "shardwise"
