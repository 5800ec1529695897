"""What training relies on in how models are called, above all those of transformers."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.pipelining.pipe import Pipe

LABELS = "labels"
IGNORED_LABEL = -100
WHOLE_COUNT = "num_items_in_batch"  # with this key, the loss of a microbatch alone is its share of the whole

# Arguments and config fields that gather values from all blocks, which no stage of a pipeline has.
_PER_BLOCK_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values")


class Signature:
    """The arguments that a model's `forward` takes."""

    def __init__(self, model: nn.Module) -> None:
        self._traced = isinstance(model, Pipe)
        signature = model._signature if isinstance(model, Pipe) else inspect.signature(model.forward)
        parameters = signature.parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.names = [each.name for each in named]
        self.positional = [each.name for each in named if each.kind is not each.KEYWORD_ONLY]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._model = model

    def takes(self, key: str) -> bool:
        return self.takes_any or key in self.names

    def cache_off(self) -> dict[str, bool]:
        """The keywords that turn the key-value cache off, if the model has one."""
        caches = "use_cache" in self.names or (self.takes_any and _setting(self._model, "use_cache"))
        return {"use_cache": False} if caches and not self._traced else {}


def refuse_per_block_outputs(model: nn.Module, arguments: Mapping[Any, Any]) -> None:
    for name in (*_PER_BLOCK_OUTPUTS, *_CACHE_ARGUMENTS):
        value = arguments.get(name)
        if value is None and name in _PER_BLOCK_OUTPUTS:
            value = _setting(model, name)
        if value is not None and value is not False:
            off = "use_cache=False and no cache" if name in _CACHE_ARGUMENTS else f"{name}=False"
            raise ValueError(
                f"{name} needs values from inside every block, and on a pipeline no rank has them all. "
                f"Use {off}, or a mesh without pp."
            )


def keep_padding(model: nn.Module) -> None:
    """To evaluate, nn.TransformerEncoder drops its padding into nested tensors, which cannot be sharded or sent."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def own_loss(output: Any) -> Any:
    """The loss in a model's output, or None."""
    if isinstance(output, tuple) and not hasattr(output, "loss"):
        output = output[0] if output else None
    if isinstance(output, Tensor):
        return None if output.ndim else output
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def counted_labels(batch: Mapping[str, Any], default: int) -> Any:
    labels = batch.get(LABELS)
    return (labels != IGNORED_LABEL).sum() if isinstance(labels, Tensor) and labels.dtype == torch.long else default


def likely_inputs(model: nn.Module, signature: Signature) -> Iterator[dict[str, Any]]:
    """Small inputs of the usual kinds, one of which the model may accept."""
    first = getattr(model, "main_input_name", None)
    names = [first] if isinstance(first, str) else signature.required or signature.names[:1]
    for samples in (2, 1):
        tokens = torch.ones(samples, 4, dtype=torch.long, device="cpu")
        decoder = {"decoder_input_ids": tokens} if _setting(model, "is_encoder_decoder") else {}
        for tensor in _likely_tensors(model, tokens):
            yield dict.fromkeys(names, tensor) | decoder | signature.cache_off()


def _likely_tensors(model: nn.Module, tokens: Tensor) -> Iterator[Tensor]:
    def first(kind: type) -> Any:
        return next((module for module in model.modules() if isinstance(module, kind)), None)

    samples = len(tokens)
    if first(nn.Embedding) is not None:
        yield tokens
    if (convolution := first(nn.Conv2d)) is not None:
        size = _setting(model, "image_size") or 32
        sides = (size, size) if isinstance(size, int) else size
        yield tokens.new_zeros(samples, convolution.in_channels, *sides, dtype=convolution.weight.dtype)
    if (linear := first(nn.Linear)) is not None:
        yield tokens.new_zeros(samples, 4, linear.in_features, dtype=linear.weight.dtype)
        yield tokens.new_zeros(samples, linear.in_features, dtype=linear.weight.dtype)


def _setting(model: nn.Module, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, None)
