"""A stand-in for NCCL: Gloo on the same memory, with NCCL's refusals."""

import collections
import ctypes

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

calls = collections.Counter()  # of this process, by the method's name


def _on_host(tensor):
    assert tensor.is_cuda and tensor.is_contiguous(), "NCCL takes contiguous CUDA tensors."
    current = torch.cuda.current_device()
    assert tensor.device.index == current, f"A tensor is on {tensor.device}, but the thread is on cuda:{current}."
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)


class Work:
    """Keeps the tensors of a call alive, as NCCL's does."""

    def __init__(self, work, tensors):
        self.wait, self._tensors = work.wait, tensors


class ProcessGroupNCCL:
    def __init__(self, store, rank, size, timeout):
        store.set(f"gpu{rank}", str(torch.cuda.current_device()))
        if len({store.get(f"gpu{member}") for member in range(size)}) < size:
            raise dist.DistBackendError("ncclInvalidUsage: Duplicate GPU detected")
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def __getattr__(self, name):
        method = getattr(self._gloo, name)

        def call(*args):
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            if not tensors:
                return method(*args)
            calls[name] += 1
            return Work(method(*tree_map_only(torch.Tensor, _on_host, args)), tensors)

        return call


def install():
    init_process_group = dist.init_process_group
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.init_process_group = lambda backend=None, **options: init_process_group("gloo", **options)
