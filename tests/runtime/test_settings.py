"""Each simulated rank has PyTorch's settings to itself."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.utils.deterministic
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.utils import checkpoint

import shardwise as sw
from shardwise import collectives
from shardwise._torch import settings

ALL = settings.PER_THREAD | settings.PROCESS_WIDE


def assign(owner, name, value):
    return lambda: setattr(owner, name, value)


CHANGES = {
    "sdpa": lambda: sdpa_kernel(SDPBackend.MATH),
    "sdpa priority": lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True),
    "deterministic": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
    "fill": assign(torch.utils.deterministic, "fill_uninitialized_memory", False),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "cublas tf32": assign(backends.cuda.matmul, "allow_tf32", True),
    "cublas fp16": assign(backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", (False, False)),
    "cublas bf16": assign(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "all tf32": lambda: backends.flags(fp32_precision="tf32"),
    "all ieee": lambda: backends.flags(fp32_precision="ieee"),
    "all bf16": lambda: backends.flags(fp32_precision="bf16"),
    "conv ieee": assign(backends.cudnn.conv, "fp32_precision", "ieee"),
    "mkldnn bf16": assign(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "cudnn": lambda: backends.cudnn.flags(benchmark=True, deterministic=True, allow_tf32=False),
    "mkldnn": lambda: backends.mkldnn.flags(enabled=False, allow_tf32=None),
    "nnpack": lambda: backends.nnpack.flags(enabled=False),
    "fast path": lambda: backends.mha.set_fastpath_enabled(False),
    "einsum": assign(backends.opt_einsum, "strategy", "greedy"),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "device": lambda: torch.set_default_device("meta"),
    "denormal": lambda: torch.set_flush_denormal(True),
    "threads": lambda: torch.set_num_threads(torch.get_num_threads() + 1),
    "printing": lambda: torch.set_printoptions(precision=1),
    "future": lambda: torch.__future__.set_swap_module_params_on_conversion(True),
    "sparse": torch.sparse.check_sparse_tensor_invariants,
    "warn always": lambda: torch.set_warn_always(True),
    "early stop": lambda: checkpoint.set_checkpoint_early_stop(False),
    "parametrize": parametrize.cached,
    "validation": lambda: torch.distributions.Distribution.set_default_validate_args(False),
}


def now():
    return dict(zip(ALL, settings.read(ALL), strict=True))


@contextmanager
def changed(name):
    """Changes that are no context managers stay."""
    result = CHANGES[name]()
    with result if hasattr(result, "__enter__") else nullcontext():
        yield


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_stays_on_its_rank(name):
    before = now()

    def work(rank):
        with changed(name) if rank != 1 else nullcontext():
            mine = now()
            collectives.barrier()
            assert now() == mine
            collectives.barrier()
        return mine

    first, second, third = sw.simulate(work, ranks=3)
    assert first == third != before
    assert second == before == now()


@pytest.mark.parametrize("name", CHANGES)
def test_ranks_start_from_the_callers_settings(name):
    before = settings.read(ALL)
    try:
        with changed(name):
            callers = now()
            assert sw.simulate(lambda rank: now(), ranks=2) == [callers, callers]
            assert now() == callers
    finally:
        settings.write(ALL, before)


def test_flash_attention_is_on_again_after_sdpa_kernel_round_a_collective():
    def work(rank):
        with sdpa_kernel(SDPBackend.MATH):
            collectives.barrier()
            inside = backends.cuda.flash_sdp_enabled()
        return inside, backends.cuda.flash_sdp_enabled()

    assert sw.simulate(work, ranks=3) == [(False, True)] * 3
    assert backends.cuda.flash_sdp_enabled()


def test_an_inherited_precision_still_follows_its_parent():
    def work(rank):
        if rank == 1:
            torch.set_float32_matmul_precision("medium")
        with backends.flags(fp32_precision="tf32"):
            collectives.barrier()
        return backends.mkldnn.matmul.fp32_precision

    assert sw.simulate(work, ranks=2) == ["none", "bf16"]


def test_the_callers_settings_come_back_after_a_failure():
    def work(rank):
        torch.use_deterministic_algorithms(True)
        backends.cuda.enable_flash_sdp(False)
        collectives.barrier()
        raise KeyError(rank)

    with pytest.raises(sw.RankError, match="KeyError"):
        sw.simulate(work, ranks=2)
    assert backends.cuda.flash_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
