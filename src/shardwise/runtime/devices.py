"""Which device a rank computes on."""

import os

import torch

VARIABLE = "SHARDWISE_DEVICE"


def gpu_count() -> int:
    """How many GPUs the ranks of this host take turns to pick from: none if they compute on the CPU."""
    choice = os.environ.get(VARIABLE) or "auto"
    if choice not in ("auto", "cpu", "cuda"):
        raise ValueError(f"{VARIABLE} is auto, cpu or cuda, not {choice!r}.")
    count = torch.cuda.device_count() if choice != "cpu" and torch.cuda.is_available() else 0
    if choice == "cuda" and not count:
        cause = "sees no GPU" if torch.backends.cuda.is_built() else "is built without CUDA"
        raise ValueError(f"The device is to be cuda, but this PyTorch {cause}. Use --device cpu, or unset {VARIABLE}.")
    return count


def device_of(local_rank: int | None) -> torch.device:
    """Without a `local_rank`, the GPU is the current one."""
    if not (count := gpu_count()):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if local_rank is None else local_rank % count)
