"""The calls by which a loop of the user's own drives a stage, one microbatch at a time.

Messages carry their shapes, so no buffer can be posted ahead. The `get_*_ops` calls thus transfer by themselves, and
leave the caller no op to run: a send is buffered, and a receive waits until a pass needs the message.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import collectives
from shardwise.compat.torch.pipelining.messages import MeshLike, packed, unpacked
from shardwise.compat.torch.pipelining.replicas import average_gradients, ddp_wrappers, has_fsdp
from shardwise.pipelining.executor import Message
from shardwise.pipelining.split_backward import input_pass, whole_backward
from shardwise.runtime.world import current
from shardwise.tensor import DTensor
from shardwise.transport.group import Group


class DrivenByHand:
    """The part of a `PipelineStage` that no schedule uses. Backward does nothing until `has_backward` is set."""

    submod: nn.Module
    stage_index: int
    num_stages: int
    device: torch.device | str
    dw_builder: Callable[[], Callable[[], Any]] | None
    stage_index_to_group_rank: dict[int, int]
    _members: Group
    _mesh_like: MeshLike

    def __init__(self) -> None:
        self.has_backward = False
        self.output_chunks: list[Any] = []  # of the last stage, from the latest step
        self.fwd_cache: dict[int, tuple[Message, list[Tensor]]] = {}  # each forward's results and received tensors
        self.bwd_cache: dict[int, tuple[Tensor | None, ...]] = {}  # the gradients of those tensors
        self._given: dict[tuple[str, int], Any] = {}  # by a stage on this rank
        self._expected: set[tuple[str, int]] = set()  # from another rank
        self._weight_passes: dict[int, Callable[[], Any]] = {}

    @property
    def is_first(self) -> bool:
        """Whether this stage takes the step's positional arguments."""
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        """Whether this stage's results go to the loss."""
        return self.stage_index == self.num_stages - 1

    def clear_runtime_states(self) -> None:
        """Lets go of the latest step's outputs."""
        self.output_chunks.clear()
        self.fwd_cache.clear()
        self.bwd_cache.clear()

    def scale_grads(self, grad_scale_factor: float) -> None:
        """Divides the gradients of the stage's parameters."""
        for parameter in self.submod.parameters():
            if parameter.grad is not None:
                parameter.grad.div_(grad_scale_factor)

    def perform_reduce_grad(self, grad_scale_factor: float) -> None:
        """`scale_grads`, since FSDP has reduced for each microbatch already."""
        self.scale_grads(grad_scale_factor)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, in such a way that DDP reduces nothing in its backward."""
        with self._no_sync():
            return self.submod(*args, **kwargs)

    def forward_one_chunk(
        self,
        fwd_chunk_id: int,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        save_forward_output: bool = True,
    ) -> Any:
        """Runs one microbatch. The first stage takes `args`, and the others what the stage before them gave."""
        inputs = []
        if not self.is_first:
            note, tensors, tracked = self._take("fwd", fwd_chunk_id, self.stage_index - 1)
            inputs = [each.requires_grad_(flag) for each, flag in zip(tensors, tracked, strict=True)]
            args = unpacked(note, inputs, self._mesh_like, {})
        output = self.forward_maybe_with_nosync(*args, **kwargs or {})
        self.fwd_cache[fwd_chunk_id] = Message(None, []) if self.is_last else packed(output, {}), inputs
        if self.is_last and save_forward_output:
            self.output_chunks.append(output)
        return output

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        """The last stage starts from `loss`. Without `full_backward`, `backward_weight_one_chunk` must follow.

        DDP averages the gradients after the `last_backward`.
        """
        if not self.has_backward:
            return
        if self.is_last and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ValueError("The last stage's backward starts from a tensor of one element. Pass it as loss=.")
        (_, outputs), inputs = _held(self.fwd_cache, bwd_chunk_id, "forward_one_chunk")
        if self.is_last:
            outputs = [loss.full_tensor() if isinstance(loss, DTensor) else loss]
            given = [torch.ones_like(outputs[0])]
        else:
            given = self._take("bwd", bwd_chunk_id, self.stage_index + 1)
        del self.fwd_cache[bwd_chunk_id]
        with self._no_sync():
            if full_backward or self.dw_builder is not None or has_fsdp(self.submod):
                found = whole_backward(outputs, given, inputs)
                rest = self.dw_builder() if self.dw_builder is not None else lambda: None
            else:
                found, rest = input_pass(outputs, given, inputs)
        self.bwd_cache[bwd_chunk_id], self._weight_passes[bwd_chunk_id] = tuple(found), rest
        if full_backward:
            self.backward_weight_one_chunk(bwd_chunk_id, last_backward)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        """Makes the weight gradients that `backward_one_chunk(full_backward=False)` left."""
        if not self.has_backward:
            return
        with self._no_sync():
            _held(self._weight_passes, bwd_chunk_id, "backward_one_chunk(full_backward=False)")()
        del self._weight_passes[bwd_chunk_id]
        for wrapper in ddp_wrappers(self.submod) if last_backward else ():
            average_gradients(wrapper)

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        """Takes what `forward_one_chunk` of the stage before it gave, on this rank."""
        self._given["fwd", mb_index] = _detached(packed(prev_stage_outputs, {}))

    def get_local_bwd_output(self, mb_index: int) -> tuple[Tensor | None, ...]:
        """What `set_local_bwd_input` of the stage before it takes."""
        _held(self.bwd_cache, mb_index, "backward_one_chunk, with has_backward set,")
        return self.bwd_cache.pop(mb_index)

    def set_local_bwd_input(self, next_stage_bwd_outputs: tuple[Tensor | None, ...], mb_index: int) -> None:
        """Takes the `get_local_bwd_output` of the next stage, on this rank."""
        self._given["bwd", mb_index] = next_stage_bwd_outputs

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[Any]:
        """Has `forward_one_chunk` wait for its arguments. The list is empty."""
        if not self.is_first:
            self._expected.add(("fwd", fwd_chunk_id))
        return []

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[Any]:
        """Has `backward_one_chunk` wait for its gradients. The list is empty."""
        if self.has_backward and not self.is_last:
            self._expected.add(("bwd", bwd_chunk_id))
        return []

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[Any]:
        """Sends a forward's results to the next stage. The list is empty."""
        if not self.is_last:
            message, _ = _held(self.fwd_cache, fwd_chunk_id, "forward_one_chunk")
            self._send("fwd", fwd_chunk_id, self.stage_index + 1, _detached(message))
        return []

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[Any]:
        """Sends a backward's gradients to the stage before. The list is empty."""
        if self.has_backward and not self.is_first:
            self._send("bwd", bwd_chunk_id, self.stage_index - 1, self.get_local_bwd_output(bwd_chunk_id))
        return []

    def _send(self, way: str, microbatch: int, stage: int, content: Any) -> None:
        if torch.device(self.device).type != "cpu":
            raise NotImplementedError("On a GPU, sends block, so only a schedule can order them. Use pipeline_order.")
        peer = self.stage_index_to_group_rank[stage]
        if peer == self._members.index:
            self._mail()[way, stage, microbatch] = content
        else:
            collectives.send(((way, stage, microbatch), content), peer, group=self._members)

    def _take(self, way: str, microbatch: int, sender: int) -> Any:
        if (way, microbatch) in self._given:
            return self._given.pop((way, microbatch))
        mail, wanted, peer = self._mail(), (way, self.stage_index, microbatch), self.stage_index_to_group_rank[sender]
        if (way, microbatch) not in self._expected or (peer == self._members.index and wanted not in mail):
            raise RuntimeError(
                f"Stage {self.stage_index} has nothing from stage {sender} for microbatch {microbatch}. "
                f"Call that stage's get_{way}_send_ops and this one's get_{way}_recv_ops, or set_local_{way}_input."
            )
        self._expected.remove((way, microbatch))
        while wanted not in mail:
            mail.update([collectives.recv(peer, group=self._members)])
        return mail.pop(wanted)

    def _mail(self) -> dict[tuple[str, int, int], Any]:
        """What has arrived ahead of its pass. This rank's stages share it, since they share their peers."""
        return current().state.setdefault((DrivenByHand, self._members.ranks), {})

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in ddp_wrappers(self.submod):
                stack.enter_context(wrapper.no_sync())
            yield


def _held(cache: dict[int, Any], microbatch: int, call: str) -> Any:
    if microbatch not in cache:
        raise RuntimeError(f"The stage holds nothing of microbatch {microbatch}. Call {call} for it first.")
    return cache[microbatch]


def _detached(message: Message) -> tuple[Any, list[Tensor], list[bool]]:
    return message.note, [each.detach() for each in message.tensors], [each.requires_grad for each in message.tensors]
