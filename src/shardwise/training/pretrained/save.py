"""Gives a model's weights back whole: in memory, or as a folder that `from_pretrained` opens."""

import contextlib
import copy
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.modules import unwrapped
from shardwise.tensor.dtensor import DTensor
from shardwise.training.agreement import together
from shardwise.training.inventory import inventory, states_in
from shardwise.training.models import adapted, huggingface
from shardwise.training.pretrained.files import STEMS, index_file, weights_file
from shardwise.training.safetensors_files import check_storable, in_file_order, write_tensors
from shardwise.training.state import State, TensorInfo

_OWN_FILE = re.compile(rf"({'|'.join(STEMS)})(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?(\.partial)?")
_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


@torch.no_grad()
def full_state_dict(state: State) -> dict[str, Tensor]:
    """Gives every rank the whole model's state dict, as plain CPU tensors. Every rank must call it."""
    found: dict[str, Tensor] = {}
    state = inventory(state.model) or state
    for info in state.infos:
        if info.saved:
            found |= dict.fromkeys(info.names, whole_tensor(state, info).cpu())
    return found


@torch.no_grad()
def save_pretrained(
    state: State,
    folder: str | PathLike[str],
    *,
    max_shard_size: int | str = "50GB",
    dtype: torch.dtype | None = None,
    merge_adapters: bool = False,
) -> None:
    """Writes a folder that `from_pretrained` opens: safetensors weights and the config, or a peft model's adapters.

    Every rank must call it. The first one writes, and holds one whole tensor at a time.

    Args:
        folder: Where the model goes. Earlier weights there stay until the new ones are all on disk.
        max_shard_size: The size above which the weights are split into several files, in bytes or such as "5GB".
        dtype: The dtype in which floating-point weights are written. By default each keeps its own.
        merge_adapters: Whether to write the model with its adapters merged in. The model on the mesh keeps them, and
            the first rank holds all weights for a moment.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating dtype, such as torch.bfloat16, not {dtype!r}.")

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor

    state = inventory(state.model) or state
    model, folder, first = unwrapped(state.model), Path(folder), state.everyone.index == 0
    doing, limit = f"save the model to {folder}", _byte_count(max_shard_size)
    infos = {name: info for info in state.infos if info.saved for name in info.names}
    likes = {name: cast(torch.empty(info.shape, dtype=info.dtype, device="meta")) for name, info in infos.items()}
    if adapted.has_adapters(model) and (merge_adapters or huggingface.is_diffusers_model(model)):
        twin = _on_first_rank(state, lambda name: merge_adapters or adapted.is_adapter(name))
        options: Any = {"dtype": dtype, "max_shard_size": int(limit)}
        write_twin: Any = functools.partial(adapted.save_merged, **options) if merge_adapters else adapted.save_lora
        together(state.everyone, doing, lambda: write_twin(twin, folder) if first else None)
        return
    with _all_parameters_listed(state):
        if (adapters := huggingface.adapter_names(model, likes)) is not None:
            weights = likes | {name: cast(whole_tensor(state, infos[name])).cpu() for name in sorted(adapters)}
            together(
                state.everyone, doing, lambda: huggingface.save_adapters(model, folder, weights) if first else None
            )
            return
    exports = {key: export for export in huggingface.exports(model, likes) for key in export.likes}
    stored = in_file_order({key: export.likes[key] for key, export in exports.items()})
    for key, like in stored.items():
        check_storable(key, like.dtype)

    def gathered() -> Iterator[Tensor]:
        ready: dict[str, Tensor] = {}
        for key in stored:
            if key not in ready:
                ready = exports[key].convert(
                    {name: cast(whole_tensor(state, infos[name])) for name in exports[key].names}
                )
            yield ready.pop(key)

    stem = STEMS[huggingface.is_diffusers_model(model)]
    files, tensors = _split_into_files(stored, limit, stem), gathered()
    main_dtype = next((like.dtype for like in likes.values() if like.is_floating_point()), None)

    def write() -> None:
        try:
            if first:
                _write_weights(folder, files, tensors, index_file(stem))
                huggingface.save_config(model, folder, main_dtype)
        finally:
            for _ in tensors:  # even after a failure, since the other ranks are gathering too
                pass

    together(state.everyone, doing, write)


def _on_first_rank(state: State, is_wanted: Callable[[str], bool]) -> Any:
    """A plain copy of the model on the CPU. Its unwanted parameters, and on other ranks all, are on the meta device."""
    values = {}
    for info in state.infos:
        whole = whole_tensor(state, info) if is_wanted(info.names[0]) or not info.is_parameter else None
        if whole is not None and state.everyone.index == 0 and info.slots:
            values[info.slots[0]] = whole.cpu()

    def value_of(info: TensorInfo) -> Tensor:
        return values.get(info.slots[0], torch.empty(info.shape, dtype=info.dtype, device="meta"))

    memo: dict[int, Any] = {}
    for inner in states_in(state.model):
        inner.bare_copy(value_of, memo)
    return copy.deepcopy(state.model, memo)


@contextlib.contextmanager
def _all_parameters_listed(state: State) -> Iterator[None]:
    """peft asks modules for their state dicts, so meanwhile those list other stages' parameters too, as meta ones."""
    absent = [(*slot, info) for info in state.infos if not info.held for slot in info.slots]
    for module, attribute, info in absent:
        module._parameters[attribute] = nn.Parameter(torch.empty(info.shape, dtype=info.dtype, device="meta"), False)
    try:
        yield
    finally:
        for module, attribute, _ in absent:
            del module._parameters[attribute]


def whole_tensor(state: State, info: TensorInfo) -> Tensor:
    if info.holders[0] != state.pipeline.index:
        whole = torch.empty(info.shape, dtype=info.dtype, device=state.device)
    elif isinstance(tensor := getattr(*info.slots[0]), DTensor):
        whole = tensor.full_tensor().contiguous()
    else:
        whole = tensor.detach().clone(memory_format=torch.contiguous_format)
    state.pipeline.broadcast([whole], info.holders[0], note=info.names[0])
    return whole


def _byte_count(size: int | str) -> float:
    parts = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]B)?", str(size).upper())
    if parts is None:
        raise ValueError(f"max_shard_size must be a number of bytes, or a text such as '5GB', not {size!r}.")
    return float(parts[1]) * _UNITS[parts[2] or ""]


def _split_into_files(likes: Mapping[str, Tensor], limit: float, stem: str) -> dict[str, dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, like in likes.items():
        if files[-1] and size + like.nbytes > limit:
            files.append({})
            size = 0
        files[-1][key] = like
        size += like.nbytes
    if len(files) == 1:
        return {weights_file(stem): files[0]}
    return {f"{stem}-{place:05}-of-{len(files):05}.safetensors": file for place, file in enumerate(files, 1)}


def _write_weights(
    folder: Path, files: Mapping[str, Mapping[str, Tensor]], tensors: Iterator[Tensor], index: str
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f"{name}.partial" for name in files}
    try:
        for name, file in files.items():
            write_tensors(drafts[name], file, (next(tensors) for _ in file))
        if len(files) > 1:
            size = sum(like.nbytes for file in files.values() for like in file.values())
            places = {key: name for name, file in files.items() for key in file}
            drafts[index] = folder / f"{index}.partial"
            drafts[index].write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    for path in folder.iterdir():
        if _OWN_FILE.fullmatch(path.name) and path.name not in drafts:
            path.unlink()
