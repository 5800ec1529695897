"""Facts about a tensor. None of them communicates."""

from typing import Any, NoReturn

import torch

from shardwise._torch.tensors import without_interception
from shardwise.errors import ShardwiseError
from shardwise.tensor.dispatch import Op, reads_no_values, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import name_of
from shardwise.tensor.layout import contiguous_strides


@rule(
    "T.size T.shape T.ndim T.dim T.ndimension T.dtype T.device numel T.nelement T.__len__ T.element_size T.itemsize "
    "T.nbytes T.layout T.is_cpu T.is_cuda T.is_meta T.is_mps T.is_xpu T.is_xla T.is_ipu T.is_mtia T.is_maia "
    "T.is_vulkan T.is_quantized is_signed get_device T.storage_offset T.__dir__"
)
@reads_no_values
def of_wrapper(func: Op, *args: Any, **kwargs: Any) -> Any:
    with without_interception():
        return func(*args, **kwargs)


@rule("is_floating_point is_complex")
@reads_no_values
def of_dtype(func: Op, input: DTensor) -> bool:
    return getattr(input.dtype, func.__name__)


@rule("T.is_sparse T.is_sparse_csr T.is_mkldnn T.is_nested")
@reads_no_values
def never(func: Op, input: DTensor) -> bool:
    return False


@rule("result_type is_same_size")
@reads_no_values
def of_stand_ins(func: Op, *args: Any, **kwargs: Any) -> Any:
    """These are ops, which in inference mode would be given the wrapper itself."""

    def stand_in(value: Any) -> Any:
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, DTensor) else value

    return func(*map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()})


@rule(
    "T.requires_grad T.is_leaf T.grad_fn T.retains_grad T.retain_grad T.output_nr T._version is_conj is_neg "
    "is_inference T.is_pinned T.is_shared T.record_stream T.grad_dtype T.grad_dtype= T.sparse_dim T.dense_dim"
)
@reads_no_values
def of_shard(func: Op, input: DTensor, *args: Any) -> Any:
    return func(input._local, *args)


@rule("T._base")
@reads_no_values
def base(func: Op, input: DTensor) -> None:
    return None


@rule("T.stride")
@reads_no_values
def stride(func: Op, input: DTensor, dim: int | None = None) -> Any:
    strides = input._layout.strides or contiguous_strides([max(length, 1) for length in input.shape])
    return strides if dim is None else strides[dim]


@rule("T.is_contiguous")
@reads_no_values
def is_contiguous(func: Op, input: DTensor, **kwargs: Any) -> bool:
    # The shard cannot tell: it may be contiguous on one rank and not on another.
    return bool(func(input._layout.stand_in(), **kwargs))


@rule(
    "T.data_ptr T.const_data_ptr T.untyped_storage T.storage T.share_memory_ T.__dlpack__ torch.to_dlpack T.is_set_to"
)
@reads_no_values
def memory(func: Op, *args: Any, **kwargs: Any) -> NoReturn:
    raise ShardwiseError(
        f"A DTensor has no {name_of(func)}(), since its memory is spread over the ranks. "
        "Use .to_local() for this rank's shard, or .full_tensor() for the whole."
    )
