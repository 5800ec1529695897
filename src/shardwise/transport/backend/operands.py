"""Makes what torch.distributed passes fit for a channel: any tensor, a sparse one, and a reduce op."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_PLAIN = (Tensor, torch.nn.Parameter)
_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_SUM = ReduceOp.SUM
_OPS_BY_NUMBER = {int(getattr(ReduceOp, name)): op for name, op in _OPS.items()}


def op_of(options: Any) -> str:
    """`options` is a call's options, a reduce op, or None for a sum."""
    op = getattr(options, "reduceOp", options)
    if op == _SUM:
        return "sum"
    op = getattr(op, "op", op)
    name = "sum" if op is None else _OPS_BY_NUMBER.get(int(op))
    if name is None:
        raise ValueError(f"The shardwise backend, like Gloo, has no {op}. Its ops are {', '.join(_OPS)}.")
    return name


def single(tensors: Any) -> Any:
    """The one item of the list in which torch.distributed wraps each operand."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"A rank gives one tensor to this call, not {len(tensors)}. Use its coalesced form for more.")
    return tensors[0]


def _is_direct(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        raise TypeError(f"Only all_reduce takes sparse tensors, and this one's layout is {tensor.layout}.")
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def stage(tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[tuple, Callable[[], None] | None]:
    """Contiguous CPU stand-ins for `tensors`, and if need be the function that writes `outputs` among them back."""
    copies = {id(tensor): _copy(tensor) for tensor in tensors if not _is_direct(tensor)}
    if not copies:
        return tuple(tensors), None

    def write_back() -> None:
        for output in outputs:
            if id(output) in copies:
                overwrite(output, copies[id(output)])

    written = any(id(output) in copies for output in outputs)
    return tuple(copies.get(id(tensor), tensor) for tensor in tensors), write_back if written else None


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Works in any thread, and like the transport's own writes is not seen by autograd."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        (tensor.data if type(tensor) in _PLAIN and not tensor.is_sparse else tensor).copy_(value)


def pack_sparse(tensor: Tensor) -> bytes:
    tensor = tensor.detach().cpu().coalesce()
    values = tensor.values().clone(memory_format=torch.contiguous_format).flatten()
    return pickle.dumps((tensor.indices().numpy(), values.view(torch.uint8).numpy() if len(values) else None))


def sum_sparse(like: Tensor, parts: Sequence[bytes]) -> Tensor:
    """The sum, in order, of the tensors that `pack_sparse` made `parts` of."""
    total = None
    for indices, data in map(pickle.loads, parts):
        values = (
            torch.empty(0, dtype=like.dtype, device="cpu") if data is None else torch.from_numpy(data).view(like.dtype)
        )
        values = values.view(indices.shape[1], *like.shape[like.sparse_dim() :])
        part = torch.sparse_coo_tensor(
            torch.from_numpy(indices), values, like.shape, device="cpu", check_invariants=False
        )
        total = part if total is None else total + part
    assert total is not None
    return total.coalesce()
