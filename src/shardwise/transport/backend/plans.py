"""Plans for the calls that torch.distributed has beyond those of a Group: those with a root, and those on lists."""

from collections.abc import Sequence

from shardwise.transport.plans import (
    Plan,
    Route,
    Spec,
    Specs,
    cached,
    call_on,
    dealing,
    make_plan,
    reducing,
    size_of,
    split,
    spreading,
    wholes,
)


def outline(spec: Spec) -> tuple[str, list[int]]:
    """What must agree between a tensor that is sent and the one that takes it. Dims of length 1 change no order."""
    dtype, shape = spec
    return str(dtype), [length for length in shape if length != 1]


def _shares(operands: Sequence[Spec | None]) -> list[str]:
    """In the form that completes "sends ... elements"."""
    return ["no" if spec is None or 0 in spec[1] else "{1} {0}".format(*outline(spec)) for spec in operands]


def _check_members(route: Route, name: str, operands: Specs) -> None:
    if len(operands) != route.size:
        raise ValueError(f"{name} takes a list of one tensor for each of the {route.size} ranks, not {len(operands)}.")


@cached
def reduce(route: Route, x: Spec, op: str, root: int) -> Plan:
    tensor = wholes((x,))
    shares = [tensor if member == root else [] for member in range(route.size)]
    phase = reducing(route, shares, shares[route.index], op)
    return make_plan(route, call_on("reduce", (x,), op, root=root), [phase], 1, size_of(tensor))


@cached
def all_gather_single(route: Route, xs: Specs, outs: Specs) -> Plan:
    inputs = wholes(xs)
    places = split(wholes(outs, len(xs)), tuple((span.length,) * route.size for span in inputs), route.size)
    call = call_on("all_gather", xs)
    agree = ("all_gather", [outline(x) for x in xs])
    return make_plan(route, call, [spreading(route, inputs, places)], 2 * len(xs), size_of(inputs), agree=agree)


@cached
def all_gather(route: Route, xs: Specs, outs: Specs) -> Plan:
    """`outs` holds the first member's tensors, then the second's, and so on."""
    _check_members(route, "all_gather", outs[:: len(xs) or 1])
    inputs, outputs, count = wholes(xs), wholes(outs, len(xs)), len(xs)
    places = [outputs[member * count : (member + 1) * count] for member in range(route.size)]
    expected = [", ".join(_shares(outs[member * count : (member + 1) * count])) for member in range(route.size)]
    shares = ([", ".join(_shares(xs))] * route.size, expected)
    phase, call = spreading(route, inputs, places), call_on("all_gather", xs)
    return make_plan(route, call, [phase], count + len(outs), size_of(inputs), shares=shares)


@cached
def reduce_scatter(route: Route, xs: Specs, out: Spec, op: str) -> Plan:
    _check_members(route, "reduce_scatter", xs)
    inputs = wholes(xs)
    phase = reducing(route, [[span] for span in inputs], wholes((out,), len(xs)), op)
    return make_plan(route, call_on("reduce_scatter", xs, op), [phase], len(xs) + 1, size_of(inputs))


@cached
def all_to_all_single(route: Route, x: Spec, out: Spec, rows_sent: tuple[int, ...], rows_due: tuple[int, ...]) -> Plan:
    """Empty `rows` mean equal shares."""
    sent, due = _split_rows(route, x, rows_sent), _split_rows(route, out, rows_due)
    source, target = wholes((x, out))
    counts = tuple(tuple(span.length for span in wholes(side)) for side in (sent, due))
    phase = dealing(route, split([source], counts[:1], route.size), split([target], counts[1:], route.size))
    # What arrives may be laid out in any shape, but the inputs' rows must be alike.
    row = outline((x[0], (x if source.length else out)[1][1:]))[1]
    told = [[f"{count} (in rows of {row})" if count and row else count for count in side] for side in counts]
    shares = (told[0], told[1])
    return make_plan(route, call_on("all_to_all", (x,)), [phase], 2, size_of([source]), shares=shares)


def _split_rows(route: Route, spec: Spec, rows: tuple[int, ...]) -> Specs:
    dtype, shape = spec
    length = shape[0] if shape else 1
    if not rows and length % route.size:
        raise ValueError(f"all_to_all_single cannot share {length} rows equally among {route.size} ranks. Give sizes.")
    rows = rows or (length // route.size,) * route.size
    if len(rows) != route.size or sum(rows) != length or min(rows) < 0:
        raise ValueError(f"The split sizes {list(rows)} do not share {length} rows among {route.size} ranks.")
    return tuple((dtype, (count, *shape[1:])) for count in rows)


@cached
def deal(route: Route, name: str, xs: Specs, outs: Specs, root: int | None) -> Plan:
    """An all_to_all on lists, or a gather or scatter, in which only `root` has a list."""
    everyone = range(route.size)
    at_root = everyone if route.index == root else ()
    targets, sources = {"gather": ([root], at_root), "scatter": (at_root, [root])}.get(name, (everyone, everyone))
    for members, operands in ((targets, xs), (sources, outs)):
        if len(members) != len(operands):
            raise ValueError(f"On this rank {name} takes a list of {len(members)} tensors, not {len(operands)}.")
    inputs, outputs = (
        dict(zip(targets, wholes(xs), strict=True)),
        dict(zip(sources, wholes(outs, len(xs)), strict=True)),
    )
    phase = dealing(route, *([[side[m]] if m in side else [] for m in everyone] for side in (inputs, outputs)))
    operands = (*xs, *outs)
    sent, due = (
        _shares([operands[side[m].operand] if m in side else None for m in everyone]) for side in (inputs, outputs)
    )
    call = call_on(name, outs if name == "scatter" else xs, root=root)
    nbytes = size_of(list(inputs.values()))
    return make_plan(route, call, [phase], len(operands), nbytes, agree=(name, root), shares=(sent, due))
