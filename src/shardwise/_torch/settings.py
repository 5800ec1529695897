"""The settings of PyTorch that users change round their code, as tables of getters and setters."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils._device
import torch.utils.checkpoint
from torch.backends import opt_einsum

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]

_C: Any = torch._C
_precision, _set_precision = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
_PRINT_OPTIONS = vars(torch._tensor_str.PRINT_OPTS)
# An fp32_precision of "none" follows its parent. Parents come first, so that they are restored first.
_PARENTS = {(backend, "all"): ("generic", "all") for backend in ("cuda", "mkldnn")} | {
    (backend, op): (backend, "all") for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")
}


def _own_precision(key: tuple[str, str]) -> str:
    """PyTorch's getter gives the value in force, which does not tell whether it is inherited."""
    value, parent = _precision(*key), _PARENTS.get(key)
    if parent is None or _precision(*parent) == "none":
        return value
    with _precisions("tf32" if value == "ieee" else "ieee", parent):
        return value if _precision(*key) == value else "none"


@contextmanager
def _precisions(value: str, *keys: tuple[str, str]) -> Iterator[None]:
    before = {key: _own_precision(key) for key in keys}
    try:
        for key in keys:
            _set_precision(*key, value)
        yield
    finally:
        for key in keys:
            _set_precision(*key, before[key])


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it contradicts an fp32_precision, which "ieee" never does
        with _precisions("ieee", ("cuda", "matmul"), ("mkldnn", "matmul")):
            return torch.get_float32_matmul_precision()


def _cudnn_allow_tf32() -> bool:
    try:
        return _C._get_cudnn_allow_tf32()
    except RuntimeError:  # it contradicts the fp32_precision of conv or rnn
        others = [("cuda", op) for op in ("conv", "rnn") if _precision("cuda", op) != "tf32"]
        if len(others) != 1:
            return bool(others)
        with _precisions("tf32", *others):
            return _cudnn_allow_tf32()


def _einsum_overrides() -> dict[str, Any]:
    """An assignment to `opt_einsum.enabled` lands on a wrapper of the module, and hides what `flags()` sets."""
    return {name: value for name, value in vars(opt_einsum).items() if name in ("enabled", "strategy")}


def _set_einsum_overrides(values: dict[str, Any]) -> None:
    for name in _einsum_overrides():
        delattr(opt_einsum, name)
    vars(opt_einsum).update(values)


def _flags(names: str) -> dict[str, Setting]:
    return {name: (getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")) for name in names.split()}


def _attributes(owner: Any, *names: str) -> dict[str, Setting]:
    return {
        f"{owner.__name__}.{name}": (partial(getattr, owner, name), partial(setattr, owner, name)) for name in names
    }


PROCESS_WIDE: dict[str, Setting] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    **{
        f"{name}_sdp": (getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
        for name in ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
    },
    **_flags("""
        sdp_priority_order math_sdp_allow_fp16_bf16_reduction deterministic_fill_uninitialized_memory warnAlways
        cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_depthwise_kernel miopen_immediate nnpack_enabled
        mkldnn_enabled mkldnn_deterministic onednn_allow_tf32 cublas_allow_fp16_accumulation qengine
        cpu_allow_fp16_reduced_precision_reduction blas_preferred_backend linalg_preferred_backend
        rocm_fa_preferred_backend
    """),
    "deterministic_algorithms": (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda pair: _C._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    "anomaly_detection": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda pair: torch.set_anomaly_enabled(*pair),
    ),
    "cublas_fp16_reduction": (
        _C._get_cublas_allow_fp16_reduced_precision_reduction,
        lambda pair: _C._set_cublas_allow_fp16_reduced_precision_reduction(*pair),
    ),
    "cublas_bf16_reduction": (
        _C._get_cublas_allow_bf16_reduced_precision_reduction,
        lambda pair: _C._set_cublas_allow_bf16_reduced_precision_reduction(*pair),
    ),
    # These two setters also write some fp32_precision, so they come before it.
    "float32_matmul_precision": (_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_allow_tf32": (_cudnn_allow_tf32, _C._set_cudnn_allow_tf32),
    **{
        f"{key[0]}.{key[1]}.fp32_precision": (partial(_own_precision, key), partial(_set_precision, *key))
        for key in (("generic", "all"), *_PARENTS)
    },
    "sparse_invariant_checks": (_C._check_sparse_tensor_invariants, _C._set_check_sparse_tensor_invariants),
    "print_options": (_PRINT_OPTIONS.copy, _PRINT_OPTIONS.update),
    "opt_einsum": (_einsum_overrides, _set_einsum_overrides),
    **_attributes(vars(opt_einsum)["m"], "enabled", "strategy"),
    **_attributes(torch.backends.mha, "_is_fastpath_enabled"),
    **_attributes(torch.__future__, "_overwrite_module_params_on_conversion", "_swap_module_params_on_conversion"),
    **_attributes(torch.utils.checkpoint, "_checkpoint_debug_enabled", "_enable_checkpoint_early_stop"),
    **_attributes(torch.nn.utils.parametrize, "_cache_enabled"),
    **_attributes(torch.distributions.Distribution, "_validate_args"),
    **_attributes(torch.utils._device, "CURRENT_DEVICE"),  # torch.compile's copy of the default device
}
if torch.backends.cudnn.is_available():
    PROCESS_WIDE["cudnn_benchmark_limit"] = (_C._cuda_get_cudnn_benchmark_limit, _C._cuda_set_cudnn_benchmark_limit)

PER_THREAD: dict[str, Setting] = {
    "default_device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "num_threads": (torch.get_num_threads, torch.set_num_threads),
}


def read(table: dict[str, Setting]) -> list[Any]:
    return [getter() for getter, _ in table.values()]


def write(table: dict[str, Setting], values: list[Any]) -> None:
    """Writes only what differs: some setters warn, and some change other settings."""
    for (getter, setter), value in zip(table.values(), values, strict=True):
        if getter() != value:
            setter(value)
