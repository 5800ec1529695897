"""Triangles, diagonals, products and batched linear algebra."""

import torch
from torch import linalg

import shardwise as sw
from tests.tensor.rules.cases import COLUMNS, LAST, ROWS, WHOLE, table

TWO = ((2, 3, 3), ROWS)

test_matrices = table(
    {
        "triangles of cut dims": (lambda x, y: (x.tril(1), y.triu(-1)), [((4, 5), ROWS), ((2, 4, 5), LAST)], ""),
        "diagonals": (lambda x: x.diagonal(1, 1, 2).diag_embed(), [TWO], ""),
        "inverse": (lambda x: (linalg.inv(x), linalg.slogdet(x), linalg.matrix_exp(x)), [TWO], ""),
        "cholesky": (lambda x: linalg.cholesky(x @ x.mT), [TWO], ""),
        "factors": (lambda x: (linalg.qr(x), linalg.svdvals(x), linalg.eigvalsh(x + x.mT)), [TWO], ""),
        "solve for vectors": (linalg.solve, [TWO, ((2, 3), ROWS)], ""),
        # Each piece of two matrices has the shape that would make the right side a batch of vectors.
        "solve for one matrix": (linalg.solve, [((6, 2, 2), ROWS), ((2, 2), WHOLE)], ""),
        "norms": (lambda x: (linalg.matrix_norm(x), linalg.matrix_norm(x, "nuc")), [TWO], ""),
        "cross": (linalg.cross, [((2, 3), ROWS), ((1, 3), None)], ""),
        "einsum": (lambda x, y: torch.einsum("bik,kj->bij", x, y), [((2, 3, 4), LAST), ((4, 5), ROWS)], ""),
        "addmv": (torch.addmv, [((), None), ((2, 4), ROWS), ((4,), WHOLE)], ""),
        "bilinear": (torch.bilinear, [((4, 2), COLUMNS), ((4, 3), WHOLE), ((5, 2, 3), sw.Shard(1)), ((5,), None)], ""),
    }
)
