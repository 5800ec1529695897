"""All that shardwise patches in PyTorch; docs/pytorch-patches.md has the table.

A new release can make a patch useless without any error, so on an untested one each is probed when first installed.
`import shardwise` loads this file, so slow imports stay inside the functions.
"""

import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import function
from torch.utils import dlpack

from shardwise.errors import ShardwiseError

TESTED_RELEASES = ("2.13", "2.14")

_APPLY_IS_PYTHON = isinstance(vars(function.Function).get("apply"), classmethod)  # as in 2.13; it calls its base's
_passed: set[str] = set()


@contextlib.contextmanager
def _probed(patch: str, harm: str, works: Callable[[], bool]) -> Iterator[None]:
    """Surrounds a patch's installation. On an untested release, that must succeed and `works()` must then be true."""
    if patch in _passed or ".".join(torch.__version__.split(".")[:2]) in TESTED_RELEASES:
        yield
        return
    failure = ShardwiseError(
        f"shardwise's patch of {patch} does not work on PyTorch {torch.__version__}, so {harm}. "
        f"Install PyTorch {' or '.join(TESTED_RELEASES)}, or a newer shardwise."
    )
    try:
        yield
        passed = works()
    except Exception as error:
        raise failure from error
    if not passed:
        raise failure
    _passed.add(patch)


def intercept_functions(apply: Callable[..., Any]) -> set[Any]:
    """Sends every custom Function's `apply` through `apply(cls, *args)`, also one that was bound earlier.

    Gives the Functions for which that failed, since an earlier binding is kept where it cannot be replaced.
    """

    class Probe(function.Function):
        @staticmethod
        def forward(ctx: Any) -> Any:
            ctx.needs_input_grad = (True,)
            return ctx.saved_tensors, ctx.needs_input_grad

    def works() -> bool:
        extend_context(Probe, {"saved_tensors": property(lambda ctx: "ours")})
        _route_apply(
            lambda cls, *args, **kwargs: [function_apply(cls)] if cls is Probe else apply(cls, *args, **kwargs)
        )
        try:
            return all(call() == [("ours", (True,))] for call in (Probe.apply, *bound_earlier))
        finally:
            _route_apply(apply)

    bound_earlier = [Probe.apply] if _APPLY_IS_PYTHON else []
    with _probed("autograd.Function", "custom Functions would lose their gradients", works):
        _route_apply(apply)
    if _APPLY_IS_PYTHON:
        return set()
    _rebind_applies()
    return {method.__self__ for method in _bound_applies()}


def _route_apply(apply: Callable[..., Any]) -> None:
    owner: Any = function._SingleLevelFunction if _APPLY_IS_PYTHON else function.Function
    owner.apply = classmethod(apply)


def function_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a custom Function as PyTorch would, below anything that `intercept_functions` installed."""
    return super(function._SingleLevelFunction, cls).apply(*args, **kwargs)


def extend_context(cls: Any, members: dict[str, Any]) -> None:
    """Overrides members of the `ctx` objects, which are also the graph nodes, of one custom Function."""
    for name, member in members.items():
        setattr(cls._backward_cls, name, member)


def _bound_applies() -> list[Any]:
    builtins = (each for each in gc.get_objects() if type(each) is types.BuiltinMethodType)
    return [each for each in builtins if each.__name__ == "apply" and isinstance(each.__self__, function.FunctionMeta)]


def _rebind_applies() -> None:
    """Replaces what `op = Op.apply` left in modules, objects and closures. Those are C methods, with no way in."""
    stale = _bound_applies()
    fresh = {id(method): method.__self__.apply for method in stale}
    for holder in gc.get_referrers(*stale) if stale else ():
        if type(holder) is types.CellType:
            holder.cell_contents = fresh[id(holder.cell_contents)]
        elif type(holder) is dict and "__weakref__" not in holder and "__module__" not in holder:  # not a class's own
            holder.update({key: fresh[id(value)] for key, value in holder.items() if id(value) in fresh})
        elif isinstance(attributes := getattr(holder, "__dict__", None), dict):
            attributes.update({key: fresh[id(value)] for key, value in attributes.items() if id(value) in fresh})


def track_checkpoint_inputs(kind: type[Tensor], track: Callable[[Any], None]) -> None:
    """Calls `track` on a checkpoint's inputs of this kind that needed a gradient, and were detached when saved.

    Autograd restores that by itself only for tensors that are in its graph.
    """
    frame: Any = torch.utils.checkpoint._CheckpointFrame

    def save_inputs(self: Any, *args: Any) -> None:
        self.tracked_inputs = [place for place, each in enumerate(args) if type(each) is kind and each.requires_grad]
        save(self, *args)

    def get_inputs(self: Any) -> list[Any]:
        inputs = get(self)
        for place in getattr(self, "tracked_inputs", ()):
            if type(inputs[place]) is kind and not inputs[place].requires_grad:
                track(inputs[place])
        return inputs

    def works() -> bool:
        with torch.inference_mode(False), torch.enable_grad():
            output = torch.utils.checkpoint.checkpoint(
                torch.sin, torch.ones((), device="cpu", requires_grad=True), use_reentrant=False
            )
        cells = _cells(output.grad_fn._raw_saved_self.unpack_hook)
        return any(hasattr(cell.cell_contents, "tracked_inputs") for cell in cells)

    with _probed("checkpoint", "nested activation checkpoints would fail", works):
        save, get = frame.save_inputs, frame.get_inputs
        frame.save_inputs, frame.get_inputs = save_inputs, get_inputs


def allow_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers and clipping choose their list kernels for tensors of this kind, as they do for plain ones."""

    def works() -> bool:
        from torch.optim.optimizer import _default_to_fused_or_foreach
        from torch.utils._foreach_utils import _has_foreach_support

        probe: Any = torch.empty(0, device="cpu").as_subclass(type("Probe", (Tensor,), {}))
        _list_for_foreach(type(probe))
        return _default_to_fused_or_foreach([probe], False, True)[0] and _has_foreach_support([probe], probe.device)

    with _probed("the foreach type lists", "optimizers and clipping would miss their list kernels", works):
        _list_for_foreach(kind)


def _list_for_foreach(kind: type[Tensor]) -> None:
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        sys.modules[module]._foreach_supported_types.append(kind)


def route_norms(total_norm: Callable[..., Any], clip: Callable[..., Any]) -> None:
    """Sends `get_total_norm` and `clip_grad_norm_` through these, which get PyTorch's own function first.

    Both are thin wrappers of a function in a closure. Replacing that one also reaches those who imported them earlier.
    """
    utils = torch.nn.utils

    def works() -> bool:
        cells = [cell.cell_contents for each in (utils.get_total_norm, utils.clip_grad_norm_) for cell in _cells(each)]
        calls_norm = "_get_total_norm" in cells[1].args[0].__code__.co_names
        return calls_norm and [cell.func for cell in cells] == [total_norm, clip]

    with _probed("clip_grad_norm_", "a pipeline's stages would each be clipped alone", works):
        for public, ours in ((utils.get_total_norm, total_norm), (utils.clip_grad_norm_, clip)):
            (cell,) = _cells(public)
            cell.cell_contents = functools.partial(ours, cell.cell_contents)


def _cells(closure: Any) -> tuple[types.CellType, ...]:
    return closure.__closure__


def share_overflows(devices_of: Callable[[Any], list[Any]], agree: Callable[[Any, Tensor], None]) -> None:
    """Has a GradScaler call `agree(optimizer, found)` on its flag for an overflow, if `devices_of(optimizer)` has one.

    Such a scaler also gets its scale on ranks that never see a loss.
    """
    kind: Any = torch.amp.GradScaler
    unscale = kind._unscale_grads_

    def starting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._enabled and self._scale is None and (devices := devices_of(optimizer)):
                self._lazy_init_scale_growth_tracker(devices[0])
            return method(self, optimizer, *args, **kwargs)

        return call

    def unscale_together(self: Any, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        found = unscale(self, optimizer, inv_scale, found_inf, allow_fp16)
        if not (devices := devices_of(optimizer)):
            return found
        anywhere = sum((each.to(devices[0]) for each in found.values()), torch.zeros((), device=devices[0]))
        agree(optimizer, anywhere)
        return {devices[0]: anywhere.clamp(max=1).float()}

    def works() -> bool:
        arguments = list(inspect.signature(unscale).parameters)[1:]
        return arguments == ["optimizer", "inv_scale", "found_inf", "allow_fp16"] and kind("cpu")._scale is None

    with _probed("GradScaler", "only some of a pipeline's stages would skip a step", works):
        kind.step, kind.unscale_, kind._unscale_grads_ = starting(kind.step), starting(kind.unscale_), unscale_together


def intercept_memory_sharing(kind: type[Tensor], handle: Callable[..., Any]) -> None:
    """Some calls take a tensor's memory unasked. For this kind, `handle(func, *args, **kwargs)` runs instead.

    They are `plain.data = tensor`, `plain.set_(tensor)` and `to_dlpack(tensor)`, and `func` is PyTorch's own.
    """
    handlers = {kind: handle}

    def asking(func: Callable[..., Any]) -> Any:
        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            for value in (*args, *kwargs.values()):
                if type(value) in handlers:
                    return handlers[type(value)](func, *args, **kwargs)
            return func(*args, **kwargs)

        return call

    class Data(property):
        __name__ = "data"  # overrides name an attribute by its descriptor

    def works() -> bool:
        seen: list[Any] = []
        plain, probe = torch.empty(0, device="cpu"), type("Probe", (Tensor,), {})
        handlers[probe] = lambda func, *args: seen.append(func)
        value: Any = plain.as_subclass(probe)
        plain.data = value
        plain.set_(value)
        dlpack.to_dlpack(value)
        return len(seen) == 3

    with _probed("Tensor.data, set_ and to_dlpack", "a DTensor given to them would crash the process", works):
        data = vars(torch._C.TensorBase)["data"]
        Tensor.data = Data(data.__get__, asking(data.__set__), data.__delete__)  # type: ignore[assignment]
        Tensor.set_ = asking(torch._C.TensorBase.set_)  # type: ignore[method-assign]
        torch.to_dlpack = dlpack.to_dlpack = asking(torch._C._to_dlpack)


def register_backend(name: str, create: Callable[[Any, Any], Any]) -> None:
    """Registers a CPU backend, and leaves the jobs that do not use it as they were."""

    class Plugins(dict):
        # If any plug-in is listed here, PyTorch gives a group made with "cpu:gloo" no default backend.
        def keys(self) -> Any:
            return [key for key in self if key != name.upper()]

    def works() -> bool:
        plugins = dist.Backend._plugins
        return plugins[name.upper()].creator_fn is create and name.upper() not in plugins.keys()  # noqa: SIM118

    with _probed("Backend._plugins", "process groups could get the wrong backend", works):
        dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu"])
        dist.Backend._plugins = Plugins(dist.Backend._plugins)


@functools.cache
def admit_to_monitored_barrier(kind: Any) -> None:
    """`dist.monitored_barrier` refuses every backend that is not named gloo. This lets groups of `kind` through."""
    stock = dist.monitored_barrier

    @functools.wraps(stock)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        chosen: Any = dist.group.WORLD if group is None else group
        if not isinstance(chosen, kind):
            return stock(group, timeout, wait_all_ranks)
        timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return chosen.monitored_barrier(timeout, wait_all_ranks)

    def works() -> bool:
        return list(inspect.signature(stock).parameters) == ["group", "timeout", "wait_all_ranks"]

    with _probed("monitored_barrier", "its arguments would be misread", works):
        dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


@contextlib.contextmanager
def while_tracing() -> Iterator[list[Any]]:
    """Mends what torch.export would lose without a word, and collects the module's own conditions on sizes."""
    from unittest import mock

    branches: list[Any] = []
    decide, length = torch.SymBool.__bool__, len

    def note_branch(condition: torch.SymBool) -> bool:
        # Export takes every size to be 2 or more, so it keeps no guard for `if len(x) == 1`.
        taken = decide(condition)
        if _caller_is_users():
            branches.append(condition.node._expr if taken else ~condition.node._expr)
        return taken

    def free_length(value: Any, /) -> Any:
        # The real len() must give an int, which would fix the batch size in `x.view(len(x), -1)`.
        return value.shape[0] if type(value) is FakeTensor and value.ndim and _caller_is_users() else length(value)

    def refuse_hook(*_: Any) -> None:
        raise ValueError("A trace cannot hold the hook that the module's forward registers on a tensor. Remove it.")

    def works() -> bool:
        example = torch.ones(2, device="cpu")
        program = torch.export.export(_Traced(), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=False)
        regions = {torch._C._set_grad_enabled, torch.amp._enter_autocast}
        return bool(branches) and regions <= {node.target for node in program.graph.nodes}

    with contextlib.ExitStack() as stack:
        with _probed("torch.export", "a traced pipeline could lose a no_grad, a hook or a branch", works):
            from torch._dynamo.trace_rules import is_builtin_callable
            from torch._subclasses import FakeTensor

            is_builtin_callable(len)  # Dynamo lists the builtins once, when first asked, and must find the real ones
            stack.enter_context(mock.patch.object(torch.SymBool, "__bool__", note_branch))
            stack.enter_context(mock.patch("builtins.len", free_length))
            stack.enter_context(mock.patch.object(Tensor, "register_hook", refuse_hook))
            # These passes fold no_grad and autocast regions into subgraphs, which hides marks, and drops a no_grad that
            # lies inside an autocast.
            for name in ("replace_set_grad_with_hop_pass", "replace_autocast_with_hop_pass"):
                stack.enter_context(mock.patch(f"torch._export.passes.{name}.{name}", lambda *same: same))
        branches.clear()  # of the probe's
        yield branches


def _caller_is_users() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] != "torch"


class _Traced(torch.nn.Module):
    """Needs every patch of `while_tracing`."""

    def forward(self, x: Tensor) -> Tensor:
        with contextlib.suppress(ValueError):
            x.register_hook(print)
            raise RuntimeError("The hook was not refused.")
        with torch.autocast("cpu"), torch.no_grad():
            return x if len(x) == 1 else x * 2
