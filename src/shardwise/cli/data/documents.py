"""A corpus: the documents of a file or a folder, in blocks that can be read in any order."""

import contextlib
import json
import os
import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardwise.cli.data.formats import FORMATS, LINE_FORMATS, DataFile, Row, format_of
from shardwise.cli.data.rows import Document, document_of, is_header

_BLOCK_CHARACTERS = 32_000
_SUPPORTED = f"{', '.join(FORMATS)}, or any of them with .gz"


class Corpus:
    """Blocks depend on the documents, not on how they are saved."""

    name: str
    blocks: int
    fingerprint: str
    kinds: frozenset[str] = frozenset({"text"})  # of its rows
    notes: tuple[str, ...] = ()  # what the user should know about how it was read

    def read(self, block: int) -> list[Document]:
        raise NotImplementedError

    def _index(self, blocks: Iterable[list[Document]]) -> None:
        """Reads every row, so that none can stop a run half-way."""
        outlines = details = self.blocks = 0
        kinds = set()
        for block in blocks:
            self.blocks += 1
            for document in block:
                kinds.add(document.kind)
                outlines = zlib.crc32(document.outline().encode() + b"\0", outlines)
                chat = document.content
                if not isinstance(chat, str) and (document.kind != "messages" or chat != chat.bare()):
                    described = json.dumps([outlines, document.kind, chat], sort_keys=True, default=str)
                    details = zlib.crc32(described.encode(), details)
        if not self.blocks:
            raise ValueError(f"{self.name} is empty: it holds no text to train on.")
        self.kinds, self.fingerprint = frozenset(kinds), f"{outlines:08x}" + (f"-{details:08x}" if details else "")


class PythonManual(Corpus):
    """The paragraphs of the language reference that ships with Python, a topic to a block."""

    name = "Python's documentation"

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        self._topics = list(dict.fromkeys(topics[name] for name in sorted(topics)))
        self.blocks = len(self._topics)
        self.fingerprint = f"{zlib.crc32(''.join(self._topics).encode()):08x}"

    def read(self, block: int) -> list[Document]:
        return [Document(paragraph, self.name) for paragraph in self._topics[block].split("\n\n") if paragraph.strip()]


class TextFile(Corpus):
    """A file with a row on each line, which is read where it lies."""

    def __init__(self, path: Path, field: str | None = None) -> None:
        self.name, self._file, self._field = str(path), DataFile(path), field
        self._stamp = self._current_stamp()
        self._starts: list[tuple[int, int]] = []  # of each block: its place in the file, and its first line
        self._index(self._all_blocks())

    def read(self, block: int) -> list[Document]:
        if self._current_stamp() != self._stamp:
            raise ValueError(f"{self.name} has changed since the run began. Train on a copy that stays as it is.")
        place, line = self._starts[block]
        with self._file.open() as file:
            file.seek(place)
            return _take_block(_documents(self._file, self._file.line_rows(file, line), self._field))

    def _all_blocks(self) -> Iterator[list[Document]]:
        with self._file.open() as file:
            documents, start = _documents(self._file, self._file.line_rows(file, 1), self._field), (0, 1)
            while block := _take_block(documents):
                self._starts.append(start)
                start = (file.tell(), self._file.number + 1)
                yield block

    def _current_stamp(self) -> tuple[int, int]:
        status = self._file.path.stat()
        return status.st_size, status.st_mtime_ns


class SpooledFiles(Corpus):
    """Files that can be read only from their start. Their blocks go to a temporary file, which the ranks share."""

    def __init__(self, name: str, paths: list[Path], field: str | None) -> None:
        self.name = name
        self._starts: list[int] = []
        descriptor, self._spool = tempfile.mkstemp(prefix="shardwise-data-")
        os.close(descriptor)
        weakref.finalize(self, _remove, self._spool, os.getpid())
        self._index(self._all_blocks(self._all_documents(paths, field)))

    def read(self, block: int) -> list[Document]:
        with open(self._spool, "rb") as spool:
            spool.seek(self._starts[block])
            return pickle.load(spool)

    def _all_documents(self, paths: list[Path], field: str | None) -> Iterator[Document]:
        for file in map(DataFile, paths):
            if file.encoding == "cp1252":
                self.notes += (f"{file.name} is not UTF-8, and is read as Windows-1252. Else save it as CSV UTF-8.",)
            yield from _documents(file, file.rows(lambda names: is_header(names, field)), field)

    def _all_blocks(self, documents: Iterator[Document]) -> Iterator[list[Document]]:
        with open(self._spool, "wb") as spool:
            while block := _take_block(documents):
                self._starts.append(spool.tell())
                pickle.dump(block, spool)
                yield block


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _documents(file: DataFile, rows: Iterator[Row], field: str | None) -> Iterator[Document]:
    with file.blamed():
        for row in rows:
            document = document_of(row, field, file.place)
            document.plain_text().encode()  # finds the file's bad bytes
            if document.outline().strip():
                yield document


def _take_block(documents: Iterator[Document]) -> list[Document]:
    block, characters = [], 0
    while characters < _BLOCK_CHARACTERS and (document := next(documents, None)):
        block.append(document)
        characters += len(document.outline())
    return block


def open_corpus(path: Path | None, field: str | None) -> Corpus:
    if path is None:
        if field is not None:
            raise ValueError("--text-field names a field of the data file. Give that file with --data.")
        return PythonManual()
    if path.is_dir():
        return _open_folder(path, field)
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"The data file {path} {problem}. Give the path of a file or a folder.")
    if format_of(path) not in FORMATS:
        raise ValueError(f"{path}: this format is not supported. Save it as {_SUPPORTED}.")
    if field is not None and format_of(path) == ".txt":
        raise ValueError(f"--text-field names a field of each row, but {path} is plain text. Leave it out.")
    file = DataFile(path)
    has_lines = file.format in LINE_FORMATS and not file.is_zipped
    return TextFile(path, field) if has_lines else SpooledFiles(str(path), [path], field)


def _open_folder(folder: Path, field: str | None) -> Corpus:
    everything = sorted(path for path in folder.rglob("*") if path.is_file())
    visible = [path for path in everything if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    if not (paths := [path for path in visible if format_of(path) in FORMATS]):
        raise ValueError(f"The folder {folder} holds no data files. They end in {_SUPPORTED}.")
    corpus = SpooledFiles(str(folder), paths, field)
    if others := [path for path in visible if format_of(path) not in FORMATS]:
        more = f" and {len(others) - 1} more files" if len(others) > 1 else ""
        corpus.notes += (f"Left out, as of no data format: {others[0]}{more}.",)
    return corpus
