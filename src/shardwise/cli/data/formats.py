"""Reads the rows of a data file, in any format that people have, without holding the file in memory."""

import codecs
import contextlib
import csv
import gzip
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import charset_normalizer

MAX_LINE_CHARACTERS = 10_000_000
MAX_NESTING = 64
LINE_FORMATS = (".txt", ".jsonl", ".ndjson")
FORMATS = (*LINE_FORMATS, ".json", ".csv", ".tsv", ".parquet")

_BESIDES_UTF8 = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"\xd0" * 8)
_INVISIBLE = "\ufeff\x1a"  # a byte-order mark, also in the middle of joined files, and DOS's end-of-file mark
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
_LINES_ABOVE_A_HEADER = 20
_LIST_COLUMNS = ("messages", "conversations", "conversation", "history")

Row = str | dict[str, Any]


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 100 else f"{text[:100]}..."


class DataFile:
    """`place` follows the reading, so that it names the row that was given last, or the one that failed."""

    def __init__(self, path: Path) -> None:
        self.name, self.path, self.format = str(path), path.absolute(), format_of(path)
        self.is_zipped = path.suffix.lower() == ".gz"
        self.number = 0
        self.encoding = "utf-8"
        if self.format != ".parquet":
            with self.blamed(), self._bytes() as file:
                self.encoding = encoding_of(head := file.read(4096))
                start = head.decode(self.encoding, "ignore").strip(_INVISIBLE).lstrip()
                if not start and len(head) < 4096:
                    self.format = ".txt"  # it has no rows in any format
                elif self.format in (".jsonl", ".ndjson") and start.startswith("["):
                    self.format = ".json"
                if self.format in (".csv", ".tsv") and self.encoding == "utf-8" and _is_windows_text(file):
                    self.encoding = "cp1252"

    @property
    def place(self) -> str:
        unit = "row" if self.format in (".json", ".parquet") else "line"
        return f"{self.name}, {unit} {self.number}" if self.number else self.name

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the place to an error."""
        try:
            yield
        except UnicodeError:
            problem = f"this is not valid {self.encoding.upper()}. Save the file as UTF-8."
            raise ValueError(f"{self.place}: {problem}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self.place}: the gzip file is damaged ({error}). Make or fetch it again.") from None
        except ValueError as error:
            raise ValueError(f"{self.place}: {error}") from None

    def open(self) -> IO[str]:
        # Bad bytes become lone surrogates, so that they are found when their line is read, not some lines before.
        errors = "surrogateescape" if self.encoding in ("utf-8", "cp1252") else "surrogatepass"
        opener: Any = gzip.open if self.is_zipped else open
        return opener(self.path, "rt", encoding=self.encoding, errors=errors)

    def rows(self, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
        """All the rows. `is_header` tells a table's column names from a title above them."""
        if self.format == ".parquet":
            yield from self._parquet_rows()
            return
        with self.open() as file:
            if self.format in LINE_FORMATS:
                yield from self.line_rows(file, 1)
            else:
                yield from self._json_rows(file) if self.format == ".json" else self._csv_rows(file, is_header)

    def line_rows(self, file: IO[str], first_line: int) -> Iterator[Row]:
        """The rows from where `file` stands, with a row on each line. It reads nothing ahead."""
        self.number = first_line
        for line in _lines(file):
            if line := line.rstrip().strip(_INVISIBLE):
                yield line if self.format == ".txt" else _parse_line(line)
            self.number += 1

    def _bytes(self) -> Any:
        return gzip.open(self.path) if self.is_zipped else open(self.path, "rb")

    def _json_rows(self, file: IO[str]) -> Iterator[Row]:
        """The members of an array, or objects one after another."""
        import ijson

        stream = SimpleNamespace(read=lambda size: file.read(size).strip(_INVISIBLE).encode())
        builder, depth, self.number = ijson.ObjectBuilder(), 0, 1
        try:
            for event, value in ijson.basic_parse(stream, use_float=True, multiple_values=True):
                if depth == 0 and event in ("start_array", "end_array"):
                    continue
                builder.event(event, value)
                depth += event.startswith("start") - event.startswith("end")
                if depth > MAX_NESTING:
                    raise ValueError(_TOO_DEEP)
                if depth == 0:
                    yield _as_object(builder.value, "row")
                    builder, self.number = ijson.ObjectBuilder(), self.number + 1
        except ijson.JSONError as error:
            raise ValueError(f"not valid JSON ({' '.join(str(error).partition('(right here)')[0].split())}).") from None

    def _csv_rows(self, file: IO[str], is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        lines = (line.strip(_INVISIBLE) for line in _lines(file))
        above, header, delimiter, is_padded = _find_header(lines, is_header)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_padded)
        self.number = above + 1
        try:
            for cells in reader:
                bare = [cell.strip() for cell in cells]
                cells = bare if is_padded else cells
                if any(bare[len(header) :]):
                    problem = f"there are {len(cells)} cells for {len(header)} columns"
                    raise ValueError(f"{problem}. Put quotes round a cell that holds {delimiter!r}.")
                if any(bare) and bare != header:
                    yield _with_lists({name: cell for name, cell in zip(header, cells, strict=False) if name})
                self.number = above + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"not valid CSV ({error}). Close each quote, and double those within a cell.") from None

    def _parquet_rows(self) -> Iterator[Row]:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError:
            raise ValueError("Parquet needs pyarrow. Install it with: pip install 'shardwise[hf]'") from None
        try:
            with self._bytes() as file:
                table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                for batch in table.iter_batches(batch_size=64, use_threads=False):
                    for row in batch.to_pylist():
                        self.number += 1
                        yield _with_lists({name: _without_nulls(value) for name, value in row.items()})
        except (ArrowException, OSError) as error:
            raise ValueError(f"this cannot be read as Parquet ({error}).") from None


def encoding_of(head: bytes) -> str:
    """Almost any bytes are valid UTF-16, so without a byte-order mark a guess must be over a quarter ASCII."""
    # One broken character rules an encoding out, so the sample has whole code units and no halves of pairs.
    head = (head[: len(head) // 4 * 4] or head).translate(_NO_SURROGATES)
    guesses = charset_normalizer.from_bytes(head, cp_isolation=_BESIDES_UTF8, threshold=math.inf)
    credible = (each.encoding for each in guesses if each.bom or sum(map(str.isascii, str(each))) > len(head) / 8)
    return codecs.lookup(next(credible, "utf-8")).name


def _is_windows_text(file: IO[bytes]) -> bool:
    """Excel's plain "CSV" is in Windows-1252. Other scripts' code pages read as nonsense in it, and are refused."""
    file.seek(0)
    lines = iter(lambda: file.readline(4096), b"")
    sample = b"".join(itertools.islice((line for line in lines if not line.isascii()), 64))
    if not (sample and sample.decode(errors="ignore").isascii()):
        return False
    return bool(charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=0.5))


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
            raise ValueError(f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Split it up.")
        if "\0" in line:
            raise ValueError("the line holds a NUL byte, so this is not a text file. Save it as UTF-8 text.")
        yield line


def _find_header(lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> tuple[int, list[str], str, bool]:
    """The header's line, its names, its delimiter, and whether spaces round that are padding and not text."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _LINES_ABOVE_A_HEADER), 1):
        first = first or line.strip()
        for delimiter in ",;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [name.strip() for name in names]
            if not is_header(names):
                continue
            if twice := next((name for name in names if name and names.count(name) > 1), None):
                raise ValueError(f"two columns are called {twice!r}. Rename one.")
            is_padded = f"{delimiter} " in line or f" {delimiter}" in line
            return number, names, delimiter if len(names) > 1 else "\x1f", is_padded  # a lone column holds any text
    raise ValueError(
        f"no header names the columns, and the file begins with {shown(first)}. Call them text, or prompt and "
        "completion, or instruction and output, or name the text's column with --text-field."
    )


def _with_lists(row: dict[str, Any]) -> dict[str, Any]:
    """A table's cell holds a list as JSON."""
    for name, cell in row.items():
        if name.casefold() in _LIST_COLUMNS and isinstance(cell, str):
            row[name] = parse_json(cell, f"Write the cell {name!r} as a JSON list.") if cell else None
    return row


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None or key == "content"}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def parse_json(text: str, advice: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"not valid JSON ({problem}). {advice}") from None
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _parse_line(line: str) -> dict[str, Any]:
    return _as_object(parse_json(line, "Put one object on each line."), "line")


def _as_object(value: Any, unit: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f'each {unit} is an object such as {{"text": "..."}}, not {shown(value)}.')
    return value


def _is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = list(itertools.chain.from_iterable(members))
    return any(isinstance(each, dict | list) for each in level)
