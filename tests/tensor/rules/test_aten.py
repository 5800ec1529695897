"""The ops of torch.ops.aten reach the rules of their Python forms."""

import torch

from tests.tensor.rules.cases import COLUMNS, ROWS, WHOLE, ids, table

aten = torch.ops.aten
X = ((4, 5), ROWS)

test_aten = table(
    {
        "pointwise": (lambda x: aten.silu.default(aten.rsub.Scalar(aten.add(x, x, alpha=2), 1)), [X], ""),
        "in place": (lambda x: aten.mul_.Tensor(aten.hardtanh_.default(x.clone()), 2), [X], ""),
        "views": (lambda x: aten._unsafe_view.default(aten.alias.default(x), [aten.sym_size.int(x, 0), 5, 1]), [X], ""),
        "split": (lambda x: aten.split.Tensor(x, 2, 1), [X], ""),
        "slice": (lambda x: aten.slice.Tensor(x, -2, 1, 2**63 - 1), [X], ""),
        "index": (lambda x: aten.index.Tensor(x, [None, ids(5, 3)]), [X], ""),
        "index_put": (lambda x, y: aten.index_put.default(x, [None, torch.tensor([3])], y), [X, ((1,), WHOLE)], ""),
        "casts": (lambda x: aten._to_copy.default(x, dtype=torch.float32, layout=torch.strided).double(), [X], ""),
        "metadata": (lambda x: aten._assert_tensor_metadata.default(x, dtype=x.dtype) or x, [X], ""),
        "embedding": (aten.embedding.default, [((5, 3), COLUMNS), (ids(5, 4), None)], ""),
        "einsum": (lambda x: aten.einsum.default("ij,ij->i", [x, x]), [X], ""),
        "pad": (lambda x: aten.pad.default(x, [0, 1], "constant", -1.0), [X], ""),
        "cross entropy": (lambda x: aten.cross_entropy_loss.default(x, ids(5, 4), None, 2, 1, 0.1), [X], "all_reduce"),
        "mse": (aten.mse_loss.default, [X, X], "all_reduce"),
    }
)
