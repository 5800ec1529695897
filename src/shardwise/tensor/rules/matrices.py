"""Ops on batches of matrices: triangles, diagonals and linear algebra. The batch dims keep their shardings."""

from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished
from shardwise.tensor.rules.along import along
from shardwise.tensor.rules.labelled import by_equations, run_filled, through_copy
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.rules.view import view_of
from shardwise.tensor.solver import Labels, Shapes, equation


def _identities(shard: Tensor, shape: list[int]) -> Tensor:
    """Stand-ins that every factorisation accepts. Integers are pivots, which count from 1."""
    if len(shape) < 2 or not (shard.is_floating_point() or shard.is_complex()):
        return shard.new_ones(shape)
    return torch.eye(*shape[-2:], dtype=shard.dtype, device=shard.device).expand(shape)


_MATRIX_TO_MATRIX = """
inverse pinverse matrix_exp matrix_power cholesky cholesky_inverse
linalg.inv linalg.pinv linalg.matrix_exp linalg.matrix_power linalg.cholesky
"""

by_equations(
    {
        _MATRIX_TO_MATRIX: "... _ _ -> ... _ _",
        "linalg.inv_ex linalg.cholesky_ex": "... _ _ -> ... _ _, ...",
        "det logdet slogdet linalg.det linalg.slogdet linalg.matrix_rank linalg.cond": "... _ _ -> ..., ...",
        "linalg.eigvals linalg.eigvalsh linalg.svdvals": "... _ _ -> ... _",
        "linalg.eig linalg.eigh": "... _ _ -> ... _, ... _ _",
        "linalg.svd svd": "... _ _ -> ... _ _, ... _, ... _ _",
        "geqrf linalg.ldl_factor linalg.ldl_factor_ex": "... _ _ -> ... _ _, ... _, ...",
        "linalg.lu_factor linalg.lu_factor_ex": "... _ _ -> ... _ _, ... _, ...",
        "cholesky_solve linalg.solve_triangular": "... _ _, ... _ _ -> ... _ _",
        "linalg.householder_product orgqr": "... _ _, ... _ -> ... _ _",
        "linalg.vander": "... _ -> ... _ _",
    },
    _identities,
)
by_equations({"torch.cdist": "... _ _, ... _ _ -> ... _ _"})


@rule("linalg.qr")
def qr(func: Op, A: Tensor, mode: str = "reduced") -> Any:
    if mode == "r" or A.ndim < 3:
        return fallback(func, A, mode)
    return run_filled(
        equation("... _ _ -> ... _ _, ... _ _"), lambda shard: func(shard, mode), (A,), filler=_identities
    )


@rule("linalg.solve")
def solve(func: Op, A: Tensor, B: Tensor, *, left: bool = True) -> Any:
    """PyTorch tells vectors from matrices by their shapes, which the shards' shapes must not decide."""
    if A.ndim < 2 or B.ndim < 1 or max(A.ndim, B.ndim) < 3:
        return fallback(func, A, B, left=left)
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]

    def on_shards(matrices: Tensor, sides: Tensor) -> Tensor:
        return func(matrices, sides[(None,) * (matrices.ndim - sides.ndim)], left=left)

    operands = (A, B.unsqueeze(-1) if vectors else B)
    result = run_filled(equation("... _ _, ... _ _ -> ... _ _"), on_shards, operands, filler=_identities)
    return result.squeeze(-1) if vectors else result


@rule("tril triu")
def triangle(func: Op, input: DTensor, diagonal: int = 0) -> Any:
    input = finished(input)
    layout, shard = input._layout.with_partial(()), input._local
    if input.ndim < 2 or not layout.axes(-2, -1):
        return wrap(func(shard, diagonal), layout)
    offsets = layout.positions(-1, shard.device) - layout.positions(-2, shard.device).unsqueeze(1)
    return wrap(shard.masked_fill(offsets > diagonal if func.__name__ == "tril" else offsets < diagonal, 0), layout)


rule("T.tril_ T.triu_")(through_copy)


@rule("diagonal")
def diagonal(func: Op, input: DTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    result = func(input._layout.stand_in(), offset, dim1, dim2)
    dims = (dim1 % input.ndim, dim2 % input.ndim)
    if input._layout.axes(*dims):
        return fallback(func, input, offset, dim1, dim2)
    layout = input._layout
    shardings = [sharding for dim, sharding in enumerate(layout.shardings) if dim not in dims]
    target = Layout(layout.mesh, result.shape, (*shardings, ()), layout.partial).like(result)
    return view_of(input, func(input._local, offset, dim1, dim2), target)


def _embedding_diagonals(shapes: Shapes, dims: tuple[int, int]) -> Labels:
    batch = list(range(len(shapes[0] or ()) - 1))
    remaining = iter(batch)
    output = tuple(None if dim in dims else next(remaining) for dim in range(len(batch) + 2))
    return Labels([(*batch, None)], [output])


@rule("diag_embed")
def diag_embed(func: Op, input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    dims = (wrapped_dim(dim1, input.ndim + 1), wrapped_dim(dim2, input.ndim + 1))
    if input.ndim < 2 or dims[0] == dims[1]:
        return fallback(func, input, offset, dim1, dim2)
    return run_filled(_embedding_diagonals, lambda shard: func(shard, offset, dim1, dim2), (input,), dims)


@rule("linalg.matrix_norm")
def matrix_norm(
    func: Op, input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord == "fro" and len(dim) == 2:
        return torch.linalg.vector_norm(input, 2, dim, keepdim, dtype=dtype)
    return along(func, input, dim, keepdim, ord, dim, keepdim, dtype=dtype)


@rule("cross linalg.cross")
def cross(func: Op, input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    if dim is None and func is torch.linalg.cross:
        dim = -1
    if dim is None or input.ndim != other.ndim or input.ndim < 2:
        return fallback(func, input, other, dim=dim)
    vectors = (input.movedim(dim, -1), other.movedim(dim, -1))
    return run_filled(equation("... _, ... _ -> ... _"), torch.linalg.cross, vectors).movedim(-1, dim)
