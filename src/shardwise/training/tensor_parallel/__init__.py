"""Tensor parallelism: finds from data flow how the tp axis should shard a model's weights."""
