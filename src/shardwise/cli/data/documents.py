"""Reads documents from `.txt` and `.jsonl` files as people save them, a block at a time."""

import codecs
import contextlib
import itertools
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import charset_normalizer

from shardwise.cli.data.chats import Chat, Message

MAX_LINE_CHARACTERS = 10_000_000
MAX_NESTING = 64
_BLOCK_CHARACTERS = 32_000

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_BESIDES_UTF8 = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"\xd0" * 8)
_INVISIBLE = "\ufeff\x1a"  # a byte-order mark, also in the middle of joined files, and DOS's end-of-file mark


class Document(NamedTuple):
    content: str | Chat
    line: int

    def plain_text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(f"{role}: {said}" for role, said in self.content.lines())

    def outline(self) -> str:
        """The text that sizes blocks and is fingerprinted. Stored runs depend on it, so it may never change."""
        return self.content if isinstance(self.content, str) else Document(self.content.bare(), 0).plain_text()


class Corpus:
    """Documents in blocks that can be read in any order. Blocks depend on the documents, not on how they are saved."""

    name: str
    blocks: int
    fingerprint: str

    def read(self, block: int) -> list[Document]:
        raise NotImplementedError


class PythonManual(Corpus):
    """The paragraphs of the language reference that ships with Python, a topic to a block."""

    name = "Python's documentation"

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        self._topics = list(dict.fromkeys(topics[name] for name in sorted(topics)))
        self.blocks = len(self._topics)
        self.fingerprint = f"{zlib.crc32(''.join(self._topics).encode()):08x}"

    def read(self, block: int) -> list[Document]:
        return [Document(paragraph, 0) for paragraph in self._topics[block].split("\n\n") if paragraph.strip()]


class TextFile(Corpus):
    """A file with a document on each line. Opening it checks every line, so that none can stop a run half-way."""

    def __init__(self, path: Path, field: str | None = None) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._field = field
        self._is_json = path.suffix.lower() in _JSON_SUFFIXES
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise ValueError(f"The data file {path} {problem}. Give the path of a .txt or .jsonl file.")
        if not self._is_json and path.suffix.lower() != ".txt":
            raise ValueError(
                f"{path}: this format is not supported. Save it as .txt or .jsonl, a document on each line."
            )
        if field is not None and not self._is_json:
            raise ValueError(f"--text-field names a field of a .jsonl file, but {path} is plain text. Leave it out.")
        self._encoding = _encoding_of(path)
        self._stamp = self._current_stamp()
        self._starts: list[tuple[int, int]] = []  # of each block: its place in the file, and its first line
        self._index()

    def read(self, block: int) -> list[Document]:
        if self._current_stamp() != self._stamp:
            raise ValueError(f"{self.name} has changed since the run began. Train on a copy that stays as it is.")
        place, line = self._starts[block]
        with self._open() as file:
            file.seek(place)
            return [document for document, _ in self._block(file, line)]

    def _index(self) -> None:
        checksum, line = 0, 1
        with self._open() as file:
            while True:
                start = (file.tell(), line)
                for document, encoded in self._block(file, line):
                    checksum, line = zlib.crc32(encoded + b"\0", checksum), document.line + 1
                if line == start[1]:
                    break
                self._starts.append(start)
        if not self._starts:
            raise ValueError(f"{self.name} is empty: it holds no text to train on.")
        self.blocks, self.fingerprint = len(self._starts), f"{checksum:08x}"

    def _open(self) -> TextIO:
        # Bad bytes become lone surrogates, so that they are found when their line is read, not some lines before.
        errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        return open(self._path, encoding=self._encoding, errors=errors)

    def _current_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def _block(self, file: TextIO, first_line: int) -> Iterator[tuple[Document, bytes]]:
        """The next block's documents, each with its text in UTF-8."""
        characters = 0
        for number in itertools.count(first_line):
            try:
                line = file.readline(MAX_LINE_CHARACTERS + 1)
                if not line:
                    return
                document = Document(self._content(line), number)
                text = document.outline()
                encoded = text.encode()
            except UnicodeError:
                raise ValueError(
                    f"{self.name}, line {number}: this is not valid {self._encoding.upper()}. Save the file as UTF-8."
                ) from None
            except ValueError as error:
                raise ValueError(f"{self.name}, line {number}: {error}") from None
            if text and not text.isspace():
                yield document, encoded
                characters += len(text)
                if characters >= _BLOCK_CHARACTERS:
                    return

    def _content(self, line: str) -> str | Chat:
        if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
            raise ValueError(f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Split it up.")
        if "\0" in line:
            raise ValueError("the line holds a NUL byte, so this is not a text file. Save it as UTF-8 text.")
        line = line.rstrip().strip(_INVISIBLE)
        if not (self._is_json and line):
            return line
        record = _parse(line)
        field = _find_field(record, self._field)
        value = record[field]
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            return _chat([_message(item, field) for item in value], _folded(record))
        raise ValueError(f"the field {field!r} holds {_shown(value)}, not text or a list of chat messages.")


def _encoding_of(path: Path) -> str:
    """Almost any bytes are valid UTF-16, so without a byte-order mark a guess must be over a quarter ASCII."""
    with open(path, "rb") as file:
        head = file.read(4096)
    # One broken character rules an encoding out, so the sample has whole code units and no halves of pairs.
    head = (head[: len(head) // 4 * 4] or head).translate(_NO_SURROGATES)
    guesses = charset_normalizer.from_bytes(head, cp_isolation=_BESIDES_UTF8, threshold=math.inf)
    credible = (each.encoding for each in guesses if each.bom or sum(map(str.isascii, str(each))) > len(head) / 8)
    return codecs.lookup(next(credible, "utf-8")).name


def _parse(line: str) -> dict[str, Any]:
    too_deep = f"the JSON is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
    try:
        record = json.loads(line)
    except RecursionError:
        raise ValueError(too_deep) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Put one object on each line."
        ) from None
    if line.count("[") + line.count("{") > MAX_NESTING and _is_too_deep(record):
        raise ValueError(too_deep)
    if not isinstance(record, dict):
        raise ValueError(f'each line is an object such as {{"text": "..."}}, not {_shown(record)}.')
    return record


def _is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = list(itertools.chain.from_iterable(members))
    return any(isinstance(each, dict | list) for each in level)


def _find_field(record: dict[str, Any], asked: str | None) -> str:
    for name in ("text", "messages") if asked is None else (asked,):
        if name in record:
            return name
        alike = [key for key in record if key.strip().casefold() == name.casefold()]
        if len(alike) > 1:
            raise ValueError(f"both {alike[0]!r} and {alike[1]!r} could be the text. Name one with --text-field.")
        if alike:
            return alike[0]
    raise ValueError(
        f"there is no field {asked or 'text'!r} among {_shown(list(record))}. Name the text's field with --text-field."
    )


def _folded(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in record.items()}


def _chat(messages: list[Message], fields: dict[str, Any]) -> Chat:
    system, tools = fields.get("system") or "", fields.get("tools") or None
    if not isinstance(system, str):
        raise ValueError(f"the field 'system' holds {_shown(system)}, not text.")
    if isinstance(tools, str):
        with contextlib.suppress(json.JSONDecodeError):
            tools = json.loads(tools)
    if not isinstance(tools, list | None):
        raise ValueError(f"the field 'tools' holds {_shown(tools)}, not a list of tools.")
    repeated = messages and (messages[0]["role"], messages[0].get("content")) == ("system", system)
    return Chat(messages, "" if repeated else system, tools or None)


def _message(item: Any, field: str) -> Message:
    # Tables give every message every field, with nulls, and templates ask only whether a field is there.
    given = _folded(item) if isinstance(item, dict) else {}
    message = {key: value for key, value in given.items() if key == "content" or value not in (None, [])}
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        message["content"] = content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and (isinstance(content, str) or (content is None and "tool_calls" in message))):
        raise ValueError(
            f'each chat message of {field!r} needs a "role" and a "content" of text, unlike {_shown(item)}.'
        )
    return message | {"role": role.strip().lower()}  # a chat template may skip a role that it does not know


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def open_corpus(path: Path | None, field: str | None) -> Corpus:
    if path is None and field is not None:
        raise ValueError("--text-field names a field of the data file. Give that file with --data.")
    return PythonManual() if path is None else TextFile(path, field)
