"""Seeded cases that compare each collective with a plain computation over the list of all ranks' inputs.

Every rank draws the same case, all the members' inputs included, so `check_all` runs on any transport.
"""

import functools
import random

import torch

import shardwise as sw
from shardwise import collectives

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *COMPLEX, *INTEGERS, torch.bool]
COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def ops_for(dtype):
    if dtype.is_complex:
        return {"sum", "avg", "prod"}
    return {"sum", "prod", "min", "max"} | ({"avg"} if dtype.is_floating_point else {"and", "or"})


def reduced(parts, op, scale):
    dtype = parts[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    total = functools.reduce(COMBINE[op], [part.to(wide) for part in parts])
    if op == "avg":
        total = total / len(parts)
    return (total * scale).to(dtype)


def chunks(x, count, dim):
    pieces = list(x.chunk(count, dim))
    return pieces + [x.narrow(dim, 0, 0)] * (count - len(pieces))


def with_length(shape, dim, length):
    shape = list(shape)
    shape[dim] = length
    return shape


def assert_equal(got, expected):
    got = got.cpu()
    if expected.dtype in (torch.uint16, torch.uint32, torch.uint64):
        assert (got.dtype, got.shape, got.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    else:
        torch.testing.assert_close(got, expected, equal_nan=True)


class Case:
    """One draw. A method gives the call, each member's inputs, and each member's right results."""

    def __init__(self, seed, world_size, differentiable):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.differentiable = differentiable
        count = self.random.choice([world_size, self.random.randint(1, world_size)])
        self.group = self.random.sample(range(world_size), count)
        self.size = count
        self.ndim = self.random.randint(1, 3)
        self.dim = self.random.randrange(-self.ndim, self.ndim)
        self.listed = self.random.random() < 0.4
        pool = [torch.float64, torch.complex128] if differentiable else DTYPES
        self.dtypes = self.random.choices(pool, k=self.random.randint(1, 4) if self.listed else 1)
        ops = {"sum", "avg"} if differentiable else set.intersection(*map(ops_for, self.dtypes))
        self.op = self.random.choice(sorted(ops))
        inexact = all(dtype.is_floating_point or dtype.is_complex for dtype in self.dtypes)
        self.scale = self.random.choice([1, 1, 0.25] if inexact else [1] if torch.bool in self.dtypes else [1, 1, 2])
        self.bucket_mb = self.random.choice([None, 0, 1e-4])

    def shape(self):
        return self.random.choices([0, 1, 2, 3, 5, 7], weights=[1, 3, 3, 3, 3, 3], k=self.ndim)

    def tensor(self, shape, dtype):
        """Small whole numbers, so that every dtype holds the sums exactly. A few floats are NaN."""
        if self.differentiable or dtype.is_complex:
            return torch.randn(shape, dtype=dtype, generator=self.generator)
        values = torch.randint(-3 if dtype.is_signed else 0, 4, shape, generator=self.generator)
        if dtype.is_floating_point:
            return values.to(dtype).masked_fill(torch.rand(shape, generator=self.generator) < 0.03, torch.nan)
        return values.to(dtype)

    def alike(self):
        """For each tensor of the call, every member's."""
        shapes = [self.shape() for _ in self.dtypes]
        return [[self.tensor(s, dtype) for _ in self.group] for s, dtype in zip(shapes, self.dtypes, strict=True)]

    def unequal(self, dim):
        """Like `alike`, but the members' lengths along `dim` often differ."""
        if self.random.random() < 0.4:
            return self.alike()
        shapes = [self.shape() for _ in self.dtypes]
        return [
            [self.tensor(with_length(shape, dim, self.random.randint(0, 4)), dtype) for _ in self.group]
            for shape, dtype in zip(shapes, self.dtypes, strict=True)
        ]

    def single(self):
        self.listed, self.dtypes = False, self.dtypes[:1]

    def all_reduce(self):
        options = {"op": self.op, "scale": self.scale, "bucket_mb": self.bucket_mb}
        return options, self.alike(), lambda parts, index: [reduced(parts, self.op, self.scale)] * self.size

    def reduce_scatter(self):
        inputs, sizes = self.alike(), None
        if self.random.random() < 0.4:
            sizes = [self.split(parts[0].shape[self.dim]) for parts in inputs]

        def plain(parts, index):
            total = reduced(parts, self.op, self.scale)
            return chunks(total, self.size, self.dim) if sizes is None else total.split(sizes[index], self.dim)

        options = {"op": self.op, "scale": self.scale, "dim": self.dim, "bucket_mb": self.bucket_mb}
        return options | {"sizes": sizes if self.listed or sizes is None else sizes[0]}, inputs, plain

    def split(self, length):
        ends = sorted(self.random.randint(0, length) for _ in range(self.size - 1))
        return [end - start for start, end in zip([0, *ends], [*ends, length], strict=True)]

    def all_gather(self):
        inputs = self.unequal(self.dim)
        options = {"dim": self.dim, "bucket_mb": self.bucket_mb}
        if self.random.random() < 0.4:
            sizes = [[part.shape[self.dim] for part in parts] for parts in inputs]
            options["sizes"] = sizes if self.listed else sizes[0]
        return options, inputs, lambda parts, index: [torch.cat(parts, self.dim)] * self.size

    def all_to_all(self):
        self.single()
        gather_dim = self.random.randrange(-self.ndim, self.ndim)

        def plain(parts, index):
            sent = [chunks(part, self.size, self.dim) for part in parts]
            return [torch.cat(arrived, gather_dim) for arrived in zip(*sent, strict=True)]

        return {"scatter_dim": self.dim, "gather_dim": gather_dim}, self.unequal(gather_dim), plain

    def broadcast(self):
        self.single()
        src = self.random.randrange(self.size)
        return {"src": src}, self.alike(), lambda parts, index: [parts[src]] * self.size

    def permute(self):
        self.single()
        count = self.random.randint(0, self.size)
        sources = dict(zip(*(self.random.sample(range(self.size), count) for _ in range(2)), strict=True))

        def plain(parts, index):
            return [parts[sources[m]] if m in sources else torch.zeros_like(parts[m]) for m in range(self.size)]

        return {"pairs": [(source, target) for target, source in sources.items()]}, self.alike(), plain


def disguised(x, own):
    """The values of `x` in some layout. Each rank chooses for itself."""
    form = own.choice(["plain", "plain", "gaps", "transposed", "conjugate"])
    if form == "gaps":
        return torch.stack([x, x], -1)[..., 1]
    if form == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    return x.conj_physical().conj() if form == "conjugate" and x.is_complex() else x.clone()


def check(name, seed, differentiable, device):
    case = Case(seed, sw.world_size(), differentiable)
    options, inputs, plain = getattr(case, name)()
    if sw.rank() not in case.group:
        return
    member, own = case.group.index(sw.rank()), random.Random(seed * 100 + sw.rank())
    xs = [disguised(parts[member].to(device), own).requires_grad_(differentiable) for parts in inputs]
    inputs = [[part.requires_grad_(differentiable) for part in parts] for parts in inputs]
    expected = [plain(parts, index) for index, parts in enumerate(inputs)]

    outs, place = None, own.choice(["new", "out", "in place"])
    if name != "permute" and place != "new":
        fits = all(x.shape == results[member].shape for x, results in zip(xs, expected, strict=True))
        fresh = [disguised(torch.ones_like(results[member]).to(device), own).detach() for results in expected]
        outs = xs if fits and place == "in place" and not differentiable else fresh
        options["out"] = outs if case.listed else outs[0]
    later = own.random() < 0.4
    result = getattr(collectives, name)(xs if case.listed else xs[0], group=case.group, async_op=later, **options)
    result = result.wait() if later else result

    got = result if case.listed else [result]
    assert outs is None or result is options["out"]
    for x, parts, value, results in zip(xs, inputs, got, expected, strict=True):
        assert_equal(value, results[member])
        if outs is not xs:
            assert_equal(x, parts[member])
    if differentiable:
        check_gradients(case, member, xs, got, inputs, expected)


def check_gradients(case, member, xs, got, inputs, expected):
    """Backward gives the gradient of the sum of all the members' losses."""
    weights = [[case.tensor(result.shape, result.dtype) for result in results] for results in expected]
    sum((value * each[member].to(value.device)).real.sum() for value, each in zip(got, weights, strict=True)).backward()
    for x, parts, results, each in zip(xs, inputs, expected, weights, strict=True):
        total = sum((result * weight).real.sum() for result, weight in zip(results, each, strict=True))
        (total + 0 * parts[member].real.sum()).backward()
        assert_equal(x.grad, parts[member].grad)


NAMES = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "permute"]


def check_all(rank, cases, names=NAMES, device="cpu"):
    """Gives the transports that the calls went through."""
    with sw.record() as log:
        for name in names:
            for seed in range(cases):
                try:
                    check(name, seed + 1000 * sw.world_size(), seed % 3 == 0, device)
                except Exception as error:
                    error.add_note(f"in case {seed} of {name}")
                    raise
    return {event.transport for event in log}
