"""A traced pipeline that makes its own stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardwise import pipelining
from shardwise.compat.torch.pipelining.stage import PipeInfo, PipelineStage, build_stage


class Pipe(pipelining.Pipe):
    """A `sw.pipelining.Pipe` whose stages can go to a schedule."""

    def info(self) -> PipeInfo:
        """What `build_stage` needs to know of the other stages. It holds no tensor."""
        parameters = dict(self.named_parameters(remove_duplicate=False))
        uses: dict[int, dict[int, str]] = defaultdict(dict)
        for index, names in enumerate(self._stage_state):
            for name in sorted(names & parameters.keys()):
                uses[id(parameters[name])][index] = name
        return PipeInfo(self.num_stages, tuple(names for names in uses.values() if len(names) > 1))

    def build_stage(self, stage_index: int, device: torch.device | str, group: Any = None) -> PipelineStage:
        """One stage, moved to `device`."""
        return build_stage(self.get_stage_module(stage_index), stage_index, self.info(), device, group)

    def print_readable(self) -> None:
        """Prints each stage's code."""
        print(*(self.get_stage_module(index).extra_repr() for index in range(self.num_stages)), sep="\n\n")

    @staticmethod
    def from_tracing(
        mod: nn.Module,
        example_args: Sequence[Any],
        example_kwargs: Mapping[str, Any] | None = None,
        split_policy: Any = None,
    ) -> "Pipe":
        """`pipeline` without a `split_spec`."""
        return pipeline(mod, example_args, example_kwargs, None, split_policy)


def pipeline(
    module: nn.Module,
    mb_args: Sequence[Any],
    mb_kwargs: Mapping[str, Any] | None = None,
    split_spec: Mapping[str, Any] | None = None,
    split_policy: Any = None,
) -> Pipe:
    """`sw.pipelining.pipeline`. A `split_policy` is refused."""
    if split_policy is not None:
        raise NotImplementedError(
            "A split_policy edits an fx graph, and these stages are Python source. Use split_spec or pipe_split()."
        )
    return Pipe(module, pipelining.pipeline(module, mb_args, mb_kwargs, split_spec)._programs)
