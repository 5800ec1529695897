"""Traces a module with torch.export into lines of Python, which can be split anywhere, copied and pickled."""

import contextlib
import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.fx.node import Node, _get_qualified_name, has_side_effect, map_aggregate
from torch.utils._sympy.printers import PythonPrinter

from shardwise._torch.patches import while_tracing
from shardwise._torch.pytree import tree_leaves

_tracing = ContextVar("tracing", default=False)


class Value(NamedTuple):
    """What is known of a traced value. Sizes are Python expressions over the symbols of the inputs' sizes."""

    shape: tuple[str, ...] | None = None  # of a tensor
    storage: int | None = None  # equal for tensors that share memory
    size: str | None = None  # of an integer


class Step(NamedTuple):
    """A line of Python that sets `name`."""

    name: str
    code: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]  # the values that it changes in place


class Trace(NamedTuple):
    parts: list[list[Step]]  # what lies between the marks
    values: dict[str, Value]
    inputs: list[str]
    outputs: list[str]  # names or literals
    state: dict[str, str]  # from a value's name to a parameter's or buffer's
    constants: dict[str, Any]
    sizes: list[tuple[str, ...]]  # a symbol or a number for each dim of each input
    guards: list[str]  # what must hold of those symbols


def mark() -> None:
    """Ends a part of the trace that is being taken, if there is one."""
    if not torch.compiler.is_dynamo_compiling() and _tracing.get():  # Dynamo cannot read a ContextVar
        _marker()()


def trace(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Trace:
    """Traces `module(*tensors)`, leaving free every size that the module does not fix."""
    _marker()
    free = tuple({dim: torch.export.Dim.AUTO for dim, size in enumerate(each.shape) if size > 1} for each in tensors)
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        branches = stack.enter_context(while_tracing())
        stack.callback(_tracing.reset, _tracing.set(True))
        program = torch.export.export(module, tuple(tensors), dynamic_shapes=(free,), strict=False)

    nodes = {node.name: node for node in program.graph.nodes}
    signature = program.graph_signature
    inputs = [str(name) for name in signature.user_inputs]
    examples = [nodes[name].meta["val"] for name in inputs]
    constants = {name: program.constants[key] for name, key in signature.inputs_to_lifted_tensor_constants.items()}
    constants |= {name: getattr(program.graph_module, n.target) for name, n in nodes.items() if n.op == "get_attr"}
    values = {name: _describe(node.meta.get("val")) for name, node in nodes.items()}
    _loosen_views(program.graph, values)
    return Trace(
        parts=_parts(program.graph, examples[0].device),
        values=values,
        inputs=inputs,
        outputs=[str(output) for output in program.graph.output_node().args[0]],
        state={**signature.inputs_to_parameters, **signature.inputs_to_buffers},
        constants=constants,
        sizes=[tuple(str(_symbol(size)) for size in example.shape) for example in examples],
        guards=_guards([size for example in examples for size in example.shape], branches),
    )


@functools.cache
def _marker() -> Any:
    torch.library.define("shardwise::pipe_split", "() -> ()")
    torch.library.impl("shardwise::pipe_split", "BackendSelect", lambda: None)
    return has_side_effect(torch.ops.shardwise.pipe_split.default)


def _loosen_views(graph: torch.fx.Graph, values: dict[str, Value]) -> None:
    """Turns views into reshapes. A trace omits a `contiguous()` that its example did not need, but a later input, or
    a tensor from another rank, may have other strides."""
    written = {values[name].storage for node in graph.nodes for name in _writes(node)}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        if values[node.name].storage not in written:
            node.target = torch.ops.aten.reshape.default


def _parts(graph: torch.fx.Graph, device: torch.device) -> list[list[Step]]:
    parts: list[list[Step]] = [[]]
    no_grad: list[str] = []
    autocasts: list[str] = []
    for node in graph.nodes:
        if node.op != "call_function" or node.target is torch.ops.aten._assert_tensor_metadata.default:
            continue
        if node.target is _marker() or str(node.target) == "pippy._pipe_split.default":  # ours, or PyTorch's
            parts.append([])
        elif node.target is torch._C._set_grad_enabled:
            no_grad = [] if node.args[0] else ["torch.no_grad()"]
        elif node.target is torch.amp._enter_autocast:
            kind = "device.type" if node.args[0] == device.type else repr(node.args[0])
            autocasts.append(f"torch.autocast({kind}, {', '.join(map(repr, node.args[1:]))})")
        elif node.target is torch.amp._exit_autocast:
            autocasts.pop()
        else:
            opening = f"with {', '.join(no_grad + autocasts)}: " if no_grad or autocasts else ""
            reads = tuple(source.name for source in node.all_input_nodes)
            parts[-1].append(Step(node.name, f"{opening}{node.name} = {_call(node, device)}", reads, _writes(node)))
    return parts


class _Source(str):
    """Text that stands in code as it is."""

    def __repr__(self) -> str:
        return str(self)


def _call(node: Node, device: torch.device) -> str:
    def spell(value: Any) -> Any:
        if isinstance(value, torch.device):
            # The inputs' device is a variable, so that a trace follows its module to another device.
            return _Source("device" if value == device else f"torch.{value!r}")
        return value

    if node.target is torch.ops.aten.sym_size.int:
        return f"{node.args[0]}.size({node.args[1]})"
    arguments = [repr(map_aggregate(value, spell)) for value in node.args]
    arguments += [f"{key}={map_aggregate(value, spell)!r}" for key, value in node.kwargs.items()]
    assert callable(node.target)
    return f"{_get_qualified_name(node.target).replace('_operator.', 'operator.')}({', '.join(arguments)})"


def _writes(node: Node) -> tuple[str, ...]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return ()
    parameters = node.target._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    return tuple(value.name for value in tree_leaves(written) if isinstance(value, Node))


def _describe(example: Any) -> Value:
    if isinstance(example, torch.Tensor):
        storage = example.untyped_storage()._cdata if example.layout == torch.strided else id(example)
        return Value(shape=tuple(map(str, example.shape)), storage=storage)
    return Value(size=str(example) if isinstance(example, torch.SymInt) else None)


def _symbol(size: int | torch.SymInt) -> Any:
    """A size as it was first named, before export found it equal to another."""
    return size.node._expr if isinstance(size, torch.SymInt) else size


def _only_rules_out_one(condition: Any) -> bool:
    """Export notes such conditions as it works out strides, but the ops take any size. A module's own are branches."""
    return condition.is_Relational and (condition.rel_op, condition.rhs) in (("!=", 1), (">=", 2))


def _guards(sizes: list[int | torch.SymInt], branches: list[Any]) -> list[str]:
    free = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    if not free:
        return []
    shapes = free[0].shape_env
    # Export turns a size that it found to be constant into a number. Its symbol may remain in older conditions.
    known = {node._expr for node in free}
    replaced = {symbol: shapes.replace(symbol) for symbol in shapes.replacements if symbol not in known}
    needed = [guard.expr for guard in shapes.guards if not _only_rules_out_one(guard.expr)]
    conditions = [condition.xreplace(replaced) for condition in [*needed, *branches]]
    spell = PythonPrinter().doprint
    guards = [f"{node._expr} == {spell(node.expr)}" for node in free if node._expr != node.expr]
    guards += [spell(condition) for condition in conditions if condition.free_symbols <= known]
    return [guard for guard in dict.fromkeys(guards) if guard != "True"]
