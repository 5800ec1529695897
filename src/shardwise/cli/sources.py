"""Where the commands get a model and its tokenizer: built in, or from a Hugging Face name or folder."""

import functools
import importlib.util
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import shardwise as sw
from shardwise.cli import byte_model
from shardwise.cli.data import chats
from shardwise.cli.data.documents import Document

_NEEDS_EXTRA = "A Hugging Face model needs transformers. Install it with: pip install 'shardwise[hf]'"
_DROPOUT_SETTING = re.compile("dropout|pdrop|layerdrop")
_PART = re.compile(r".{50000,100000}?\S(?= )|.{1,100000}", re.DOTALL)  # a tokenizer needs far more memory than its text

Built = tuple[nn.Module, dict[str, Any]]


class Source(ABC):
    """Making one is cheap and finds most mistakes. It is then sent to the ranks, which do the heavy work."""

    name: str
    lr: float  # the default that suits the model
    max_length: int | None = None
    modules: tuple[str, ...] = ()  # slow imports that every rank will need

    def __init__(self) -> None:
        self.left_out: dict[str, int] = {}  # fields that the chat template does not write, each with its first line

    @abstractmethod
    def build(self, length: int, dropout: float | None, axes: Collection[str], *, whole: bool) -> Built:
        """The model, and the options that `parallelize` needs for it on `axes`. Unless `whole`, it may lack weights."""

    @abstractmethod
    def encode(self, document: Document) -> list[int]: ...

    def inputs(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The part of a batch that the model takes."""
        return batch

    def save_companions(self, folder: Path) -> None:  # noqa: B027
        """Writes what belongs beside the weights of the finished model, such as a tokenizer if it has one."""


class BuiltIn(Source):
    name = "the built-in model"
    lr = 2e-3

    def build(self, length: int, dropout: float | None, axes: Collection[str], *, whole: bool) -> Built:
        plan = {f"blocks.*.attention.{name}.weight": sw.Shard(0, unit=byte_model.HEAD_WIDTH) for name in "qkv"} | {
            "blocks.*.attention.o.weight": sw.Shard(1, unit=byte_model.HEAD_WIDTH),
            "blocks.*.up.weight": sw.Shard(0),
            "blocks.*.down.weight": sw.Shard(1),
        }
        return byte_model.ByteTransformer(length, dropout or 0.0), {"plan": plan} if "tp" in axes else {}

    def encode(self, document: Document) -> list[int]:
        return [*document.plain_text().encode(), byte_model.END]

    def inputs(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: batch[key] for key in ("input_ids", "labels")}


class Pretrained(Source):
    lr = 5e-5

    def __init__(self, name: str) -> None:
        from shardwise.training.models.huggingface import slow_imports

        if importlib.util.find_spec("transformers") is None:
            raise ValueError(_NEEDS_EXTRA)
        super().__init__()
        self.name = name
        path = _config_file(name)
        try:
            config = json.loads(path.read_bytes())
            family = config["model_type"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"The config.json of {name} is not a transformers config with a model_type.") from None
        limits = [config.get(key) for key in ("max_position_embeddings", "n_positions")]
        self.max_length = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        self.modules = slow_imports(str(family))

    def build(self, length: int, dropout: float | None, axes: Collection[str], *, whole: bool) -> Built:
        transformers = _transformers()
        config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_encoder:
            raise ValueError(
                f"{self.name} is a {config.model_type} model, not a causal language model. "
                "Choose one such as distilbert/distilgpt2, or train this one from Python with sw.parallelize."
            )
        for key, value in config.to_dict().items():
            if dropout is not None and _DROPOUT_SETTING.search(key) and type(value) in (int, float):
                setattr(config, key, 0.0 if "layerdrop" in key else dropout)
        if len(self._tokenizer) > getattr(config.get_text_config(), "vocab_size", len(self._tokenizer)):
            raise ValueError(
                f"The tokenizer of {self.name} has more tokens than the model. Resize its embeddings first."
            )
        auto = transformers.AutoModelForCausalLM
        if whole:
            return auto.from_pretrained(self.name, config=config, dtype=torch.float32), {}
        with torch.device("meta"):
            model = auto.from_config(config, dtype=torch.float32)
        return model, {"weights": self.name}

    def encode(self, document: Document) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(document.content, str) and tokenizer.chat_template:
            text = chats.render(tokenizer, document.content)
            for field in chats.left_out(tokenizer, document.content, text):
                self.left_out.setdefault(field, document.line)
            return self._tokens(text, special=False)
        tokens, end = self._tokens(document.plain_text(), special=True), tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def save_companions(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _tokens(self, text: str, special: bool) -> list[int]:
        tokens: list[int] = []
        for part in _PART.findall(text):
            tokens += self._tokenizer.encode(part, add_special_tokens=special and not tokens, verbose=False)
        return tokens

    @functools.cached_property
    def _tokenizer(self) -> Any:
        missing = f"{self.name} has no tokenizer that loads. Save one beside the model with tokenizer.save_pretrained."
        try:
            tokenizer = _transformers().AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ValueError(f"{missing} ({str(error).strip().splitlines()[0]})") from None
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one if files are missing
            raise ValueError(missing)
        return tokenizer


def open_source(name: str | None) -> Source:
    return BuiltIn() if name is None else Pretrained(name)


def _config_file(name: str) -> Path:
    from shardwise.training.pretrained.files import download

    if (path := Path(name, "config.json")).is_file():
        return path
    if Path(name).is_dir():
        raise ValueError(f"The folder {name} has no config.json. Give a model folder, as save_pretrained writes it.")
    if Path(name).exists():
        raise ValueError(f"MODEL is a Hugging Face name or folder, but {name} is a file. Give data with --data.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return download(name, "config.json")


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError(_NEEDS_EXTRA) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
