"""Cases from PyTorch's operator database, and the verdict on a sharded run of one. See docs/ops.md for the method."""

import dataclasses
import functools
import math
import random
import warnings
from collections.abc import Callable

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

import shardwise as sw

VERDICTS = ("right without fallback", "right through fallback", "refused", "hanging", "wrong")
"""From best to worst. An op gets the worst verdict of its cases."""

STANDARD = ("first", "last")
VARIANTS = ("mixed", "strided", "method", "in place", "out")
DTYPES = (torch.float64, torch.complex128, torch.float32, torch.int64, torch.bool, torch.complex64)


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def is_deterministic(op):
    seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_random = seeded and "scaled_dot_product" not in op.name
    return not (is_random or op.has_nondeterministic_output or "empty" in op.name)


def deterministic_ops():
    return [op for op in op_db if is_deterministic(op) and op.supported_dtypes("cpu")]


@dataclasses.dataclass
class Case:
    """One call, with its tensors taken out so that they can be placed in any way."""

    function: Callable
    arguments: tuple
    variant: str
    seed: str
    differentiable: bool = True

    @property
    def tensors(self):
        return [each for each in tree_leaves(self.arguments) if isinstance(each, torch.Tensor)]

    def outcome(self, place):
        """The outputs, the operands afterwards, and their gradients. `place(tensor)` makes a leaf of each tensor."""
        leaves = [place(each.detach().clone(memory_format=torch.contiguous_format)) for each in self.tensors]
        for leaf in leaves:
            leaf.requires_grad_(self.differentiable and (leaf.is_floating_point() or leaf.is_complex()))
        operands = [_strided(leaf) if self.variant == "strided" else leaf for leaf in leaves]
        if self.variant == "in place":
            operands[0] = operands[0].clone()
        outputs = [_whole(each) for each in tree_leaves(self._call(operands, place))]
        afterwards = [_whole(each.detach()) for each in operands]
        tracked = [each for each in outputs if getattr(each, "requires_grad", False)]
        if tracked:
            sum((each * _weights(each, seed)).sum().real for seed, each in enumerate(tracked)).backward()
        grads = [
            torch.zeros(each.shape, dtype=each.dtype, device=each.device) if each.grad is None else each.grad
            for each in leaves
        ]
        return outputs, afterwards, [_whole(grad) for grad in grads]

    def _call(self, operands, place):
        values, structure = tree_flatten(self.arguments)
        waiting = iter(operands)
        values = [next(waiting) if isinstance(each, torch.Tensor) else each for each in values]
        args, kwargs = tree_unflatten(values, structure)
        if self.variant != "out":
            return self.function(*args, **kwargs)
        plain_args, plain_kwargs = tree_map(_copied, self.arguments)
        direct = self.function(*plain_args, **plain_kwargs)
        written = self.function(*plain_args, **plain_kwargs, out=tree_map(torch.ones_like, direct))
        torch.testing.assert_close(written, direct, equal_nan=True)  # a few of PyTorch's out= forms are wrong
        out = tree_map(lambda each: place(torch.ones_like(each)), direct)
        return self.function(*args, **kwargs, out=out), out

    def __str__(self):
        shown = tree_map(lambda each: f"{list(each.shape)}" if isinstance(each, torch.Tensor) else each, self.arguments)
        return f"{self.seed}: {shown}"


def _copied(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def _strided(tensor):
    """The same values, with the dims in memory in reverse order."""
    backwards = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(backwards).contiguous().permute(backwards)


def _whole(value):
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.to_dense() if isinstance(value, torch.Tensor) and value.layout != torch.strided else value


def _weights(like, seed):
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(seed)).to(like.device)


def _can_be_cut(sample):
    tensors = [each for each in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(each)]
    dense = all(each.layout == torch.strided for each in tensors)
    return dense and any(each.ndim for each in tensors) and not sample.kwargs.get("dropout_p")


def cases_of(op, samples, variants=STANDARD, seed=0, dtypes=DTYPES, device="cpu"):
    """Pairs of a case and its one-device outcome, for at most `samples` of the op's samples."""
    dtype = next((each for each in dtypes if op.supports_dtype(each, "cpu")), None)
    if dtype is None:
        return
    torch.manual_seed(seed)
    usable = [pair for pair in enumerate(op.sample_inputs("cpu", dtype, set_seed=False)) if _can_be_cut(pair[1])]
    functions = {"method": op.method_variant, "in place": op.inplace_variant, "out": op.op if op.supports_out else None}
    for index, sample in random.Random(seed).sample(usable, min(samples, len(usable))):
        arguments = tree_map_only(
            torch.Tensor, lambda each: each.to(device), ((sample.input, *sample.args), sample.kwargs)
        )
        for variant in variants:
            function = functions.get(variant, op.op)
            case = Case(function, arguments, variant, f"{name_of(op)} sample {index} {variant} seed {seed}")
            for case.differentiable in (True, False) if function else ():
                try:
                    expected = case.outcome(lambda tensor: tensor)
                except Exception:  # one device refuses this call, or its gradient
                    continue
                yield case, expected
                break


def judged(run, expected):
    """The verdict, were there no fallback, and the reason. `run()` gives the outcome on each rank."""
    try:
        outcomes = run()
    except Exception as error:
        stuck = "CollectiveError" in str(error)
        return "hanging" if stuck else "refused", f"{type(error).__name__}: {error}"
    try:
        torch.testing.assert_close(outcomes, [expected] * len(outcomes), equal_nan=True, check_stride=False)
    except AssertionError as error:
        return "wrong", str(error)
    return VERDICTS[0], ""


def standard_placement(tensor, variant, library):
    if not tensor.ndim:
        return library.Replicate()
    return library.Shard(0 if variant == "first" else tensor.ndim - 1)


def _any_placement(pick, tensor, ranks, taken):
    kinds = ["sharded"] * 5 * bool(tensor.ndim) + ["replicated"] + ["partial"] * (tensor.dtype != torch.bool)
    kind = pick.choice(kinds)
    if kind != "sharded":
        return sw.Replicate() if kind == "replicated" else sw.Partial()
    dim = pick.choice([0, pick.randrange(tensor.ndim)])
    length = tensor.shape[dim]
    if dim in taken:
        return sw.Shard(dim, blocks=taken[dim])
    blocks = taken[dim] = 2 if length and length % 2 == 0 and pick.random() < 0.25 else 1
    edges = [0, *sorted(pick.randint(0, length // blocks) for _ in range(ranks - 1)), length // blocks]
    return sw.Shard(dim, pick.choice([None, [edges[rank + 1] - edges[rank] for rank in range(ranks)]]), blocks=blocks)


def _placer(case, mesh):
    """Standard cases shard every operand alike. In the others each is plain, or has placements of its own."""
    pick = random.Random(case.seed)
    sharded = []

    def place(tensor):
        if case.variant in STANDARD:
            placements = [standard_placement(tensor, case.variant, sw)]
        elif pick.random() < 0.25 and (sharded or len(case.tensors) > 1):
            return tensor
        else:
            taken = {}
            placements = [_any_placement(pick, tensor, ranks, taken) for ranks in mesh.shape]
        whole = [sw.Replicate() if each.is_partial() else each for each in placements]
        sharded.append(sw.distribute_tensor(tensor, mesh, whole, src_data_rank=None))
        if whole == placements:
            return sharded[-1]
        local = sharded[-1].to_local()
        for placement, position in zip(placements, mesh.get_coordinate(), strict=True):
            if placement.is_partial():  # the terms 2x, -x and 0 add up exactly
                term = (local + local, -local, torch.zeros_like(local))[min(position, 2)]
                local = torch.where((local + local).isfinite(), term, local if position == 0 else 0)
        return sw.DTensor.from_local(local, mesh, placements)

    return place


def simulated(case, expected, shape):
    """The verdict on shardwise, and the reason, with a simulated mesh of `shape`."""

    def on_rank(rank):
        return case.outcome(
            _placer(case, sw.DeviceMesh(case.tensors[0].device.type, torch.arange(math.prod(shape)).view(shape)))
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        verdict, reason = judged(functools.partial(sw.simulate, on_rank, ranks=math.prod(shape)), expected)
    if verdict == VERDICTS[0] and any(each.category is sw.FallbackWarning for each in caught):
        verdict = VERDICTS[1]
    return verdict, f"{case} on {shape}: {reason}"


def worst(results):
    """Of pairs of a verdict and its reason. None if there are none."""
    return max(results, key=lambda result: VERDICTS.index(result[0]), default=None)
