"""Private names of Dynamo, fake tensors, AOTAutograd and Inductor. Importing them takes seconds."""

import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._functorch.autograd_function import autograd_function_apply
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.nn.modules.module import _has_any_global_hook as has_global_hooks

from shardwise._torch import onednn
from shardwise.errors import ShardwiseError

__all__ = ["has_global_hooks", "make_fx"]

READS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
without_autocast = torch._C._DisableAutocast
dispatch_modes = torch._C._len_torch_dispatch_stack

_DYNAMO = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later, or to one block alone, would never run
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "suppress_errors": False,
    "trace_numpy": False,  # it would draw NumPy's random numbers from another generator
    "record_runtime_overhead": False,
    "replay_side_effects": True,
    "specialize_float": True,
}
_AOT = {
    "donated_buffer": False,  # which forbids retain_graph=True
    "enable_autograd_cache": False,  # its key would not see into the graph's one function
    "force_non_lazy_backward_lowering": True,  # so that nothing is left to fail in backward
    "recompute_views": True,  # so that backward saves a gathered weight itself, which fsdp then knows and frees
    "unlift_effect_tokens": True,  # so that the graphs take and give nothing but tensors
}
_STARTS_TRANSFORM = (
    "_vmap_increment_nesting",
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
    "_enter_dual_level",
)
_INDUCTOR = {"emulate_precision_casts": True}  # a fused kernel rounds where the eager ops would
CHECKPOINTS = "it has activation checkpointing of its own. Turn that off, and pass recompute=True"


class Uncompilable(ShardwiseError):
    """The message says why, and goes on from "because"."""


class Tracer:
    """Runs `function(*args)` under Dynamo, as one graph and without side effects. It has a cache of its own."""

    def __init__(self, backend: Callable[[fx.GraphModule], Callable[..., Any]], most_graphs: int) -> None:
        def checked(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            _refuse_side_effects()
            graph.graph.erase_node(next(node for node in graph.graph.nodes if node.op == "call_function"))
            return backend(graph)

        own = types.FunctionType(_call.__code__.replace(), globals())
        self._config = _DYNAMO | {"recompile_limit": most_graphs}
        self._tracing = torch.compile(own, backend=checked, fullgraph=True, dynamic=False)
        self._own = own

    def cached(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Gives NotImplemented, without calling `function`, unless there is a graph whose guards hold."""
        outer = set_eval_frame(False)  # as torch._dynamo.run does, at several times the cost
        try:
            return self._own(function, args, kwargs)
        finally:
            set_eval_frame(outer)

    def traced(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with torch._dynamo.config.patch(self._config):
                result = self._tracing(function, args, kwargs)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise Uncompilable(f"the blocks have {self._config['recompile_limit']} different graphs already") from None
        except Exception as error:
            if isinstance(inner := getattr(error, "inner_exception", None), Uncompilable):
                raise inner from None
            if "Operator: torch.utils.checkpoint" in str(error):
                raise Uncompilable(CHECKPOINTS) from None
            places = [f" at {frame.filename}:{frame.lineno}" for frame in getattr(error, "real_stack", None) or ()]
            raise Uncompilable(f"torch.compile cannot trace it{''.join(places[-1:])} ({summary(error)})") from None
        if result is NotImplemented:
            raise Uncompilable("torch.compile is turned off")
        return result


def _refuse_side_effects() -> None:
    output = InstructionTranslator.current_tx().output
    effects = output.side_effects
    if output.random_calls:
        raise Uncompilable("it draws from Python's generator")
    if effects.tensor_hooks or output.backward_state:
        raise Uncompilable("it has a gradient hook")
    for variable in effects._get_modified_vars():
        if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            stores = effects.store_attr_mutations.get(variable, {})
            changed = [
                name for name, value in stores.items() if not _has(getattr(variable, "value", None), name, value)
            ]
            if changed or not stores or getattr(variable, "_base_vt", None) is not None:
                raise Uncompilable(f"it sets the attribute {changed[0]}" if changed else "it changes a list or a dict")


def _has(owner: Any, name: str, variable: Any) -> bool:
    """Whether a store leaves a flag as it was, as a context manager's does in the end."""
    value = variable.as_python_constant() if variable.is_python_constant() else ...
    return (value is None or type(value) is bool) and getattr(owner, name, ...) is value


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return NotImplemented
    torch.empty(0, device="cpu")  # without any op, Dynamo would not call the backend, which checks the trace
    return function(*args, **kwargs)


def summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def example_of(node: fx.Node) -> Any:
    """What Dynamo found a node's value to be."""
    return node.meta.get("example_value")


def is_higher_order(node: fx.Node) -> bool:
    """Whether it runs other graphs. One that stands for an autograd.Function applies such a Function again."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target is not autograd_function_apply


def starts_transform(node: fx.Node) -> bool:
    """Whether it enters a level of `vmap`, `grad` or `jvp`."""
    return node.op == "call_function" and getattr(node.target, "__name__", None) in _STARTS_TRANSFORM


def mode_change(node: fx.Node) -> int:
    """1 for a node of Dynamo's that enters autocast or inference mode, and -1 for one that leaves it."""
    entering = (torch.amp._enter_autocast, torch.autograd.grad_mode._enter_inference_mode)
    leaving = (torch.amp._exit_autocast, torch.autograd.grad_mode._exit_inference_mode)
    return (node.target in entering) - (node.target in leaving)


def grad_mode_after(node: fx.Node, before: bool) -> bool:
    return bool(node.args[0]) if node.target is torch._C._set_grad_enabled else before


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


def fake_like(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    """A leaf that has no values, and shares no memory."""
    with mode:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return fake.requires_grad_(tensor.requires_grad)


@contextmanager
def apart_from_the_step(device: torch.device) -> Iterator[None]:
    """Whatever is traced meanwhile, and wherever it fails, changes no mode, attention kernel or generator."""
    kind, grad = device.type, torch.is_grad_enabled()
    with (
        torch.random.fork_rng([device] if kind == "cuda" else []),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
        _disable_saved_tensors_hooks_during_tracing(),
        sdpa_kernel(_cur_sdpa_kernel_backends()),
    ):
        depth = torch.autocast_increment_nesting()
        try:
            yield
        finally:
            while torch.autocast_decrement_nesting() >= depth:
                pass


def define_ordered_op(schema: str, function: Callable[..., Any], on_fakes: Callable[..., Any]) -> Any:
    """An op whose calls a compiled graph neither drops, repeats nor reorders."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{name}", on_fakes, lib=_LIBRARY)
    torch.library._register_effectful_op(f"shardwise::{name}", EffectType.ORDERED, lib=_LIBRARY)
    return getattr(torch.ops.shardwise, name).default


_LIBRARY = torch.library.Library("shardwise", "FRAGMENT")


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and not left.is_contiguous():  # as for a weight's gradient
        return onednn.outer_products(left.t(), right)
    return onednn.linear(left, right.t(), bias)


_LIBRARY.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_LIBRARY.impl("product", _product, "CompositeExplicitAutograd")
torch.library.register_fake(
    "shardwise::product", lambda left, right, _: left.new_empty(left.shape[0], right.shape[1]), lib=_LIBRARY
)


def run_node(target: Any, args: Any, kwargs: Any) -> Any:
    """Calls a recorded op, but gives a large product the kernel that it has in an eager block."""
    if target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not kwargs:
        *added, left, right = args
        is_layer = all(each.shape == right.shape[1:] for each in added)
        if is_layer and onednn.suits(left, left.shape[0], *right.shape):
            return torch.ops.shardwise.product.default(left, right, *added or [None])
    return target(*args, **kwargs)


class Program(NamedTuple):
    """Each function takes a list of tensors, and empties it."""

    forward: Callable[[list[Tensor]], Sequence[Tensor]]  # gives the outputs, and then what backward needs
    backward: Callable[[list[Tensor]], Sequence[Tensor | None]] | None  # takes that, and then the outputs' gradients
    gradients: list[Tensor]  # fakes of those, for the outputs that have one. Their strides are binding.


def compile_function(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], outputs: int, backend: str
) -> Program:
    """For inputs like these. `function` writes to none and returns no view, so it needs none of AOTAutograd's wrappers.

    The backend "aot_eager" makes the same graphs, but no kernels.
    """
    graph = fx.Graph()
    call = graph.call_function(function, tuple(graph.placeholder(f"input_{place}") for place in range(len(inputs))))
    graph.output(tuple(graph.call_function(operator.getitem, (call, place)) for place in range(outputs)))
    module = fx.GraphModule({}, graph)
    examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs]
    examples = [example.requires_grad_(x.requires_grad) for example, x in zip(examples, inputs, strict=True)]
    halves: list[_Half] = []

    def keeping(compile_graph: Callable[..., Any]) -> Any:
        def compile_half(half: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            takes, gives = half.graph.find_nodes(op="placeholder"), half.graph.output_node().args[0]
            compiled = compile_graph(half, *args, **kwargs)
            halves.append(_Half(getattr(compiled, "current_callable", compiled), takes, gives))
            return compiled

        return compile_half

    with torch._functorch.config.patch(_AOT), without_autocast():
        if backend == "inductor":
            from torch._inductor.compile_fx import compile_fx, compile_fx_inner

            compile_fx(module, examples, keeping(compile_fx_inner), _INDUCTOR)
        else:
            as_it_is = keeping(lambda half, _: make_boxed_func(half.forward))
            aot_module_simplified(module, examples, as_it_is, as_it_is, min_cut_rematerialization_partition)
    return _program(halves, len(inputs), outputs)


class _Half(NamedTuple):
    run: Any
    takes: list[fx.Node]
    gives: Any


def _program(halves: list[_Half], inputs: int, outputs: int) -> Program:
    forward, *rest = halves
    saved = len(forward.gives) - outputs
    takes = rest[0].takes if rest else []
    names = [node.name for node in takes if not node.name.startswith("tangents")]
    if len(forward.takes) != inputs or len(names) != saved or (rest and len(rest[0].gives) != inputs):
        raise Uncompilable(f"PyTorch {torch.__version__} passes values to its graphs in a way that is not known")
    return Program(forward.run, rest[0].run if rest else None, [node.meta["val"] for node in takes[saved:]])
