"""Fully sharded data parallelism (FSDP, or ZeRO-3): `buckets` gathers, `prefetch` says when, `hooks` joins a model."""
