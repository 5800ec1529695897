"""One step of hand-made stages, as the executor sees it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwise import trees
from shardwise.compat.torch.pipelining.messages import packed, unpacked
from shardwise.compat.torch.pipelining.stage import PipelineStage
from shardwise.pipelining.chunks import Assignment
from shardwise.pipelining.executor import Message
from shardwise.pipelining.microbatches import merge_as_split, split_call, tensors_to_split
from shardwise.tensor.dtensor import DTensor


@dataclasses.dataclass
class Step:
    stages: dict[int, PipelineStage]
    microbatches: int
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    target: Any
    specs: tuple[Any, Any]  # of `args` and of `kwargs`
    loss_fn: Callable[[Any, Any], Tensor] | None
    scale: float | None  # of each microbatch's loss; None without backward
    keeps_outputs: bool

    def __post_init__(self) -> None:
        self.losses: dict[int, Tensor] = {}
        self.outputs: dict[int, Any] = {}
        self._chunks: tuple[list[Any], list[Any], list[Any]] | None = None
        # The first stage says which samples each microbatch has, since those of a sharded batch are not consecutive.
        self._assignments: dict[int, Assignment] = {}
        self._meshes: dict[Any, Any] = {}
        self._built: set[tuple[int, int]] = set()

    def forward(self, stage: int, microbatch: int, received: Message | None) -> Message:
        own = self.stages[stage]
        if self._chunks is None:
            self._assignments = {} if received is None else dict(received.note[1])
            self._chunks = self._split()
        args, kwargs, target = (chunks[microbatch] for chunks in self._chunks)
        if received is not None:
            args = unpacked(received.note[0], received.tensors, own._mesh_like, self._meshes)
            kwargs = kwargs if own._pipe is None else {}  # a trace hands on whatever later stages need
        output = own.submod(*args, **kwargs)
        if not own.is_last:
            note, tensors = packed(output, self._meshes)
            return Message((note, self._assignments), [t.detach() if self.scale is None else t for t in tensors])
        if self.keeps_outputs:
            self.outputs[microbatch] = trees.map_leaves(_detached, output)
        if self.loss_fn is None:
            return Message(None, [])
        loss = self.loss_fn(output, target)
        self.losses[microbatch] = trees.map_leaves(_detached, loss)
        if self.scale is None:
            return Message(None, [])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(
                f"loss_fn must give a tensor of one element, not {found}. Reduce it with .sum() or .mean()."
            )
        return Message(None, [(loss.full_tensor() if isinstance(loss, DTensor) else loss) * self.scale])

    @contextlib.contextmanager
    def backward_context(self, stage: int, microbatch: int) -> Iterator[None]:
        yield
        # Such a stage's backward is never split, but the executor comes back here for the products that it deferred.
        if (builder := self.stages[stage].dw_builder) is not None and (stage, microbatch) not in self._built:
            self._built.add((stage, microbatch))
            builder()()

    def merged_outputs(self, spec: Any) -> Any:
        return merge_as_split(in_order(self.outputs), spec, self._assignments)

    def _split(self) -> tuple[list[Any], list[Any], list[Any]]:
        def split(args: Sequence[Any], kwargs: Mapping[str, Any], *specs: Any) -> tuple[list[Any], list[Any]]:
            to_split = tensors_to_split(args, kwargs, self.microbatches, *specs)
            return split_call(args, kwargs, to_split, self.microbatches, self._assignments)

        args, kwargs = split(
            self.args if 0 in self.stages else (),
            self.kwargs,
            self.specs[0] if 0 in self.stages else None,
            self.specs[1] if self.kwargs else None,
        )
        scores = self.loss_fn is not None and any(stage.is_last for stage in self.stages.values())
        _, targets = split((), {"target": self.target if scores else None}, None, None)
        return args, kwargs, [each["target"] for each in targets]


def in_order(by_microbatch: dict[int, Any]) -> list[Any]:
    return [by_microbatch[microbatch] for microbatch in sorted(by_microbatch)]


def _detached(_: trees.Path, leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
