"""Stands for `torch.distributed.tensor.debug`."""

import contextlib
import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardwise._torch import communication_ops as ops
from shardwise._torch.tensors import current_backward
from shardwise.runtime.world import current
from shardwise.tensor import DTensor
from shardwise.transport.group import Event

__all__ = ["CommDebugMode", "visualize_sharding"]

_TOP = "Global"


class CommDebugMode:
    """Counts this rank's collectives by PyTorch's ops, such as `torch.ops.c10d_functional.all_reduce`, and by module.

    Messages, barriers and exchanges of shapes are left out, and `sw.record` shows them. Entering starts from zero.
    """

    def __init__(self) -> None:
        self.comm_counts: dict[Any, int] = defaultdict(int)
        self.comm_module_counts: dict[str, dict[str, dict[Any, int]]] = {}
        self._modules: dict[str, nn.Module] = {}  # those that ran

    def __enter__(self) -> "CommDebugMode":
        self.comm_counts.clear()
        self.comm_module_counts = {_TOP: _no_counts()}
        self._modules = {}
        self._names: dict[nn.Module, str] = {}
        self._open: list[str] = []
        self._calls: list[tuple[int, int, str]] = []  # the autograd nodes that each finished call of a module made
        self._thread = threading.get_ident()
        logs, log = current().fabric.logs, _Log(self)
        self._exits = contextlib.ExitStack()
        self._dispatcher = self._exits.enter_context(ops.WatchCollectives(self._count))
        self._exits.enter_context(register_module_forward_pre_hook(self._module_starts))
        logs.append(log)
        self._exits.callback(lambda: logs.pop([each is log for each in logs].index(True)))
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def get_total_counts(self) -> int:
        """The number of collectives."""
        return sum(self.comm_counts.values())

    def get_comm_counts(self) -> dict[Any, int]:
        """The number of calls of each op, which is 0 for one that was not called."""
        return self.comm_counts

    def get_parameter_info(self) -> dict[str, dict[str, Tensor]]:
        """The parameters of each module that ran."""
        found = {name: dict(module.named_parameters(recurse=False)) for name, module in self._modules.items()}
        return {name: {key: value.detach() for key, value in own.items()} for name, own in found.items() if own}

    def get_sharding_info(self) -> dict[str, Any]:
        """The placements of those parameters that are DTensors."""
        return {f"{name}.{key}": placements for name in self._modules for key, placements in self._placements(name)}

    def generate_comm_debug_tracing_table(self, noise_level: int = 3) -> str:
        """The collectives of each module's forward and backward. From level 1 on, also its type and placements."""
        return "".join(_lines(self._summary(_TOP, noise_level), ""))

    def log_comm_debug_tracing_table_to_file(self, file_name: str = "comm_mode_log.txt", noise_level: int = 3) -> None:
        """Writes the table to a file."""
        Path(file_name).write_text(self.generate_comm_debug_tracing_table(noise_level))

    def generate_json_dump(self, file_name: str = "comm_mode_log.json", noise_level: int = 3) -> None:
        """Writes what the table shows as a JSON tree."""
        Path(file_name).write_text(json.dumps(self._summary(_TOP, noise_level), indent=1))

    def _placements(self, name: str) -> list[tuple[str, Any]]:
        own = self._modules[name].named_parameters(recurse=False)
        return [(key, value.placements) for key, value in own if isinstance(value, DTensor)]

    def _summary(self, name: str, noise_level: int) -> dict[str, Any]:
        detailed = noise_level > 0 and name != _TOP
        counts = self.comm_module_counts.get(name) or _no_counts()
        return {
            "fqn": name,
            "module_type": type(self._modules[name]).__name__ if detailed else "",
            "parameters": [(key, str(value)) for key, value in self._placements(name)] if detailed else [],
            **{f"collectives_{way}": [(str(op), n) for op, n in found.items()] for way, found in counts.items()},
            "children": [self._summary(each, noise_level) for each in self._modules if self._parent(each) == name],
        }

    def _parent(self, name: str) -> str:
        return max((other for other in self._modules if name.startswith(f"{other}.")), key=len, default=_TOP)

    def _module_starts(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() != self._thread:  # the hook is global, and simulated ranks share it
            return
        if module not in self._names:
            self._names.update({part: name for name, part in module.named_modules(prefix=type(module).__name__)})
        name, first = self._names[module], ops.next_node_number()
        self._modules[name] = module
        self.comm_module_counts.setdefault(name, _no_counts())
        self._open.append(name)

        def ends(*_: Any) -> None:
            if threading.get_ident() == self._thread:
                handle.remove()
                self._calls.append((first, ops.next_node_number(), self._open.pop()))

        handle = module.register_forward_hook(ends, always_call=True)  # it runs last, so after those that redistribute

    def _count(self, op: Any) -> None:
        self.comm_counts[op] += 1
        node = ops.running_node_number()
        owners = self._open if node is None else [name for first, end, name in self._calls if first <= node < end]
        forward = node is None and current_backward() == -1
        for name in {_TOP, *owners}:
            self.comm_module_counts[name]["forward" if forward else "backward"][op] += 1


class _Log(list[Event]):
    """Counts each event as it happens, while the module that caused it is still running."""

    def __init__(self, mode: CommDebugMode) -> None:
        self.mode = mode

    def append(self, event: Event) -> None:
        if event.op in ops.BY_EVENT and not self.mode._dispatcher.inside:
            scatters = event.op == "all_to_all" and current().state.get(counted_as_scatter)
            self.mode._count(ops.SCATTER if scatters else ops.BY_EVENT[event.op])


@contextlib.contextmanager
def counted_as_scatter() -> Iterator[None]:
    """For an all-to-all in which only one rank sends."""
    state = current().state
    state[counted_as_scatter] = True
    try:
        yield
    finally:
        state[counted_as_scatter] = False


def _no_counts() -> dict[str, dict[Any, int]]:
    return {"forward": defaultdict(int), "backward": defaultdict(int)}


def _lines(summary: dict[str, Any], indent: str) -> Iterator[str]:
    yield f"{indent}{summary['fqn']} {summary['module_type']}".rstrip() + "\n"
    for key, placements in summary["parameters"]:
        yield f"{indent}  {key}: {placements}\n"
    for way in ("forward", "backward"):
        for op, count in summary[f"collectives_{way}"]:
            yield f"{indent}  {way}: {count} x {op}\n"
    for child in summary["children"]:
        yield from _lines(child, indent + "    ")


def visualize_sharding(dtensor: DTensor, header: str = "", use_rich: bool = False) -> None:
    """Prints, on the mesh's first rank, which ranks hold each block of a vector or a matrix."""
    if not 1 <= dtensor.ndim <= 2:
        raise RuntimeError(f"A table has room for 1 or 2 dims, not {dtensor.ndim}. Print .placements instead.")
    mesh = dtensor.device_mesh
    if mesh.get_coordinate() != (0,) * mesh.ndim or not dtensor.numel():
        return
    holders = defaultdict(list)
    for rank in mesh._ranks:
        for box, _ in dtensor._layout.boxes(mesh._coordinate_of(rank)):
            sides = [(side.start, side.stop - 1) for side in (*box, slice(0, 1))]
            holders[sides[0], sides[1]].append(str(rank))
    rows, columns = (sorted(set(spans)) for spans in zip(*holders, strict=True))
    cells = [["", *("Col {}-{}".format(*column) for column in columns)]]
    for row in rows:
        cells.append(["Row {}-{}".format(*row), *(f"{mesh.device_type}:{','.join(holders[row, c])}" for c in columns)])
    if use_rich:
        import rich.table

        table = rich.table.Table(*cells[0], title=header or None, show_lines=True)
        for line in cells[1:]:
            table.add_row(*line)
        rich.print(table)
    else:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print(*filter(None, [header]), *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells), sep="\n")
