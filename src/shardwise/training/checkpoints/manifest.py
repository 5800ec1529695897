"""The manifest, which alone says what a checkpoint is, and the order of writes that makes replacing it atomic."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import CheckpointError
from shardwise.training.safetensors_files import reopened

FORMAT = "shardwise-checkpoint"
VERSION = 1
MANIFEST = "shardwise-manifest.json"

_RECEIPT = ".done"
_DRAFT = f"{MANIFEST}.partial"
_DATA_FILE = re.compile(r"shardwise-[0-9a-f]{16}-\d+\.safetensors")
_BLANK_CHECKSUM = b"0" * 64
_REMEDY = "Restore it from a copy, or use an earlier checkpoint."

Manifest = dict[str, Any]


def data_file(token: str, index: int) -> str:
    """Each save has a random token of its own, so it never writes to an earlier one's files."""
    return f"shardwise-{token}-{index}.safetensors"


def read_manifest(folder: Path) -> Manifest:
    """The version is checked first, since a later one may change everything else, the checksum included."""
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"{MANIFEST} is missing, so it holds no finished checkpoint" if folder.is_dir() else "no such folder"
        raise CheckpointError(f"{cause}. Give a folder that sw.save wrote, and that every host can see.")
    text = path.read_bytes()
    try:
        manifest = json.loads(text)
        version = manifest["version"]
        if manifest["format"] != FORMAT or type(version) is not int or version < 1:
            raise ValueError("it names no known format and version")
        if version > VERSION:
            raise CheckpointError(
                f"its format version {version} is newer than version {VERSION}, which this release reads. "
                "Upgrade shardwise."
            )
        for file in manifest["files"]:
            if (folder / file["name"]).resolve().parent != folder.resolve() or "/" in file["name"]:
                raise CheckpointError(f"{MANIFEST} names {file['name']}, a path that leaves the folder. {_REMEDY}")
        checksum = manifest["sha256"]
        if hashlib.sha256(text.replace(checksum.encode(), _BLANK_CHECKSUM, 1)).hexdigest() != checksum:
            raise ValueError("its checksum does not match")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{MANIFEST} is damaged: {reason}. {_REMEDY}") from None
    return manifest


def receipt_of(path: Path) -> Path:
    """The file by which a background save tells that a data file is whole."""
    return path.with_name(path.name + _RECEIPT)


def check_size(folder: Path, file: dict[str, Any]) -> None:
    path = folder / file["name"]
    if not path.is_file():
        raise CheckpointError(f"the file {file['name']} is missing. Every host must see the same, complete folder.")
    if (size := path.stat().st_size) != file["bytes"]:
        raise CheckpointError(f"{file['name']} is damaged: it has {size} bytes, not {file['bytes']}. {_REMEDY}")


def check_contents(folder: Path, file: dict[str, Any], descriptor: int | None) -> None:
    with reopened(folder / file["name"], descriptor) as opened:
        if hashlib.file_digest(opened, "sha256").hexdigest() != file["sha256"]:
            raise CheckpointError(f"{file['name']} is damaged: its checksum does not match. {_REMEDY}")


def open_checkpoint(folder: Path, closing: contextlib.ExitStack) -> tuple[Manifest, dict[str, int]]:
    """The manifest and its files' descriptors, which stay readable when a later save deletes the files."""
    manifest = read_manifest(folder)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    while True:
        descriptors: dict[str, int] = {}
        try:
            for file in manifest["files"]:
                check_size(folder, file)
                if most < 0 or len(descriptors) < most:
                    descriptors[file["name"]] = os.open(folder / file["name"], os.O_RDONLY)
                    closing.callback(os.close, descriptors[file["name"]])
            return manifest, descriptors
        except (CheckpointError, FileNotFoundError):
            replaced, manifest = manifest, read_manifest(folder)
            if manifest["sha256"] == replaced["sha256"]:
                raise


def commit(folder: Path, contents: Manifest) -> None:
    """Makes files that are already synced the checkpoint. Until the rename, the folder holds the earlier one."""
    manifest = {"format": FORMAT, "version": VERSION, "sha256": _BLANK_CHECKSUM.decode(), **contents}
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
    with open(folder / _DRAFT, "wb") as draft:
        draft.write(text.replace(_BLANK_CHECKSUM, hashlib.sha256(text).hexdigest().encode(), 1))
        draft.flush()
        os.fsync(draft.fileno())
    _sync(folder)
    os.replace(folder / _DRAFT, folder / MANIFEST)
    _sync(folder)


@contextlib.contextmanager
def claimed(folder: Path, wait: bool) -> Iterator[None]:
    """Keeps other saves out. Before and after, it deletes what unfinished and replaced saves have left."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        _sync(each.parent)
    with locked(folder, "another job is saving there now. Give each job a folder of its own.", wait):
        _sweep(folder)
        try:
            yield
        finally:
            _sweep(folder)


@contextlib.contextmanager
def locked(folder: Path, busy: str, wait: bool = False) -> Iterator[None]:
    lock = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise CheckpointError(busy) from None
        yield
    finally:
        os.close(lock)


def _sweep(folder: Path) -> None:
    """It goes by the manifest on disk, so it is right wherever a save stopped. Failing to tidy up harms nothing."""
    with contextlib.suppress(CheckpointError, OSError):
        used = {file["name"] for file in read_manifest(folder)["files"]} if (folder / MANIFEST).exists() else set()
        for path in folder.iterdir():
            if path.name == _DRAFT or (
                _DATA_FILE.fullmatch(path.name.removesuffix(_RECEIPT)) and path.name not in used
            ):
                path.unlink()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
