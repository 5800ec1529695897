"""Triton compiles the kernel without a GPU. `tests/cuda/on_device` checks its values, in the interpreter."""

import os

import pytest


@pytest.mark.slow
@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="The interpreter compiles nothing.")
@pytest.mark.parametrize(("dtype", "is_mask"), [("bf16", False), ("fp64", True)])
def test_it_compiles_for_a_gpu(tmp_path, monkeypatch, dtype, is_mask):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from shardwise.tensor.dropout_kernel import kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"ONE_RUN": is_mask, "BLOCK": 1024} | ({"x": None} if is_mask else {})
    types = dict.fromkeys(kernel.arg_names, "i64") | {"x": f"*{dtype}", "out": f"*{dtype}", "starts": "*i64"}
    source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
