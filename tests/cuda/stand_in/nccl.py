"""A stand-in for NCCL: Gloo, with NCCL's refusals.

A call works on copies, and its results appear only at `wait`, which fails if an operand has changed meanwhile. So it
shows a missing or late `wait`, though not a race between streams.
"""

import collections
import ctypes

import torch
import torch.distributed as dist

calls = collections.Counter()  # of this process, by the method's name
latest = collections.deque(maxlen=16)  # the name, dtype and operands' addresses of each
endings = []  # "shutdown" or "abort", for each communicator that has ended

_DTYPES = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
)


def _on_host(tensor):
    assert tensor.is_cuda and tensor.is_contiguous(), "NCCL takes contiguous CUDA tensors."
    assert tensor.dtype in _DTYPES, f"NCCL has no {tensor.dtype}."
    current = torch.cuda.current_device()
    assert tensor.device.index == current, f"A tensor is on {tensor.device}, but the thread is on cuda:{current}."
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)


class Work:
    """Keeps the tensors of a call alive until `wait`, as NCCL's does. The output comes first."""

    def __init__(self, name, start, *tensors):
        calls[name] += 1
        latest.append((name, tensors[0].dtype, *(tensor.data_ptr() for tensor in tensors)))
        self._tensors = tensors
        with torch.inference_mode(False):  # Gloo's threads write to the copies
            self._memory = [_on_host(tensor) for tensor in tensors]
            self._before, self._copies = ([each.clone() for each in self._memory] for _ in range(2))
        self._work = start(*self._copies)

    def wait(self):
        if not self._tensors:
            return True
        self._work.wait()
        for tensor, memory, before in zip(self._tensors, self._memory, self._before, strict=True):
            if len(memory):
                assert tensor.data_ptr() == memory.data_ptr(), "An operand was freed before wait()."
                same = torch.equal(memory.view(torch.uint8), before.view(torch.uint8))
                assert same, "An operand was written to before wait()."
        self._memory[0].copy_(self._copies[0])
        self._tensors = self._memory = self._before = self._copies = self._work = ()
        return True


class ProcessGroupNCCL:
    def __init__(self, store, rank, size, timeout):
        store.set(f"gpu{rank}", str(torch.cuda.current_device()))
        if len({store.get(f"gpu{member}") for member in range(size)}) < size:
            raise dist.DistBackendError("ncclInvalidUsage: Duplicate GPU detected")
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def allreduce(self, tensors, op=dist.ReduceOp.SUM):
        assert op not in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR), "NCCL has no bitwise ops."
        return Work("allreduce", lambda x: self._gloo.allreduce([x], self._as_sum(x, op)), *tensors)

    def _allgather_base(self, out, x):
        assert (out.dtype, out.numel()) == (x.dtype, x.numel() * self._gloo.size()), "NCCL gathers equal shards."
        return Work("_allgather_base", self._gloo._allgather_base, out, x)

    def _reduce_scatter_base(self, out, x, options):
        assert (x.dtype, x.numel()) == (out.dtype, out.numel() * self._gloo.size()), "NCCL scatters equal shards."

        def start(out, x):
            options.reduceOp = self._as_sum(x, options.reduceOp)
            return self._gloo._reduce_scatter_base(out, x, options)

        return Work("_reduce_scatter_base", start, out, x)

    def _as_sum(self, x, op):
        """NCCL scales the terms of an average, in their dtype, and Gloo their sum."""
        if op != dist.ReduceOp.AVG:
            return op
        x.mul_(torch.tensor(1 / self._gloo.size(), dtype=x.dtype, device="cpu"))
        return dist.ReduceOp.SUM

    def alltoall_base(self, out, x, due, sent):
        assert not x.numel() or not out.numel() or out.data_ptr() != x.data_ptr(), "NCCL's all-to-all is not in place."
        return Work("alltoall_base", lambda *both: self._gloo.alltoall_base(*both, due, sent), out, x)

    def broadcast(self, tensor, root):
        return Work("broadcast", lambda x: self._gloo.broadcast(x, root), tensor)

    def send(self, tensors, peer, tag):
        return Work("send", lambda x: self._gloo.send([x], peer, tag), *tensors)

    def recv(self, tensors, peer, tag):
        return Work("recv", lambda x: self._gloo.recv([x], peer, tag), *tensors)

    def shutdown(self):
        endings.append("shutdown")

    def abort(self):
        endings.append("abort")


def install():
    init_process_group = dist.init_process_group
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.init_process_group = lambda backend=None, **options: init_process_group("gloo", **options)
