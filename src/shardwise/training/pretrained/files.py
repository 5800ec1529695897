"""Finds a pretrained model's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from shardwise.errors import CheckpointError

STEMS = ("model", "diffusion_pytorch_model")  # of the weight files of transformers and of diffusers


def weights_file(stem: str) -> str:
    return f"{stem}.safetensors"


def index_file(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


class _HubName(str):
    """A model's name, with where in its repository to look."""

    place: dict[str, str | None]


def located(weights: str | PathLike[str], revision: str | None, subfolder: str | None) -> str | PathLike[str]:
    """What the functions below take. As in `from_pretrained`, a folder has no revisions."""
    if not isinstance(weights, str) or Path(weights).expanduser().exists():
        return Path(weights, subfolder) if subfolder else weights
    name = _HubName(weights)
    name.place = {"revision": revision, "subfolder": subfolder}
    return name


def weight_files(weights: str | PathLike[str]) -> list[Path]:
    place = Path(weights).expanduser()
    if place.is_file():
        return [place]
    choices = [name(stem) for stem in STEMS for name in (weights_file, index_file)]
    if not place.is_dir():
        found = download(weights, *choices)
        return [download(weights, name) for name in _indexed_files(found)] if found.suffix == ".json" else [found]
    for found in (place / name for name in choices):
        if found.is_file():
            return [place / name for name in _indexed_files(found)] if found.suffix == ".json" else [found]
    if len(others := list(place.glob("*.safetensors"))) == 1:
        return others
    raise CheckpointError(
        f"The folder {weights} has no {choices[0]} and no {choices[1]}. Convert older weights with from_pretrained "
        "and save_pretrained, and open what sw.save wrote with sw.load."
    )


def settings_beside(weights: str | PathLike[str], name: str) -> dict[str, Any] | None:
    """The contents of a JSON file that came with the weights, if it did."""
    place = Path(weights).expanduser()
    try:
        path = (place if place.is_dir() else place.parent) / name if place.exists() else download(weights, name)
        return dict(json.loads(path.read_bytes()))
    except (CheckpointError, FileNotFoundError):
        return None
    except (ValueError, TypeError):
        raise CheckpointError(f"{name} of {weights} is damaged: it is not a JSON object.") from None


def download(name: str | PathLike[str], *choices: str) -> Path:
    """The first of the files `choices` that the hub has for the model `name`, which is known not to be a folder."""
    missing = f"There is no model folder {name}"
    if not isinstance(name, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise CheckpointError(f"{missing}. Give a folder, or a name such as distilbert/distilgpt2.")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise CheckpointError(f"{missing}. To use the Hugging Face hub, run: pip install 'shardwise[hf]'") from None
    place = {key: value for key, value in getattr(name, "place", {}).items() if value}
    try:
        for file in choices[:-1]:
            with contextlib.suppress(EntryNotFoundError):
                return Path(hf_hub_download(str(name), file, **place))
        return Path(hf_hub_download(str(name), choices[-1], **place))
    except Exception as error:  # the hub's client has many kinds
        raise CheckpointError(
            f"{missing}, and the Hugging Face hub gave no {' or '.join(choices)} by that name "
            f"({type(error).__name__}). Check the name, the connection, and your login if the model is gated."
        ) from error


def _indexed_files(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is damaged: it has no weight_map of file names.") from None
    if outside:
        raise CheckpointError(f"{index} names {outside[0]}, a path that leaves its folder.")
    return names
