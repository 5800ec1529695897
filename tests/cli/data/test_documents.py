import json
import tracemalloc

import pytest

from shardwise.cli.data import formats
from shardwise.cli.data.documents import TextFile, open_corpus

TEXTS = [f"Document {n}, with café, 日本語, 🙂 and \u2028 in it. " * (1 + n % 50) + "End." for n in range(120)]


def blocks(corpus):
    return [[document.content for document in corpus.read(block)] for block in range(corpus.blocks)]


def lines(suffix, field="text"):
    return TEXTS if suffix == ".txt" else [json.dumps({"id": 1, field: text}, ensure_ascii=False) for text in TEXTS]


SAVED = {
    "clean": lambda lines: "".join(line + "\n" for line in lines).encode(),
    "mark": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "joined files": lambda lines: b"".join((line + "\n").encode("utf-8-sig") for line in lines),
    "crlf": lambda lines: "\r\n".join(lines).encode(),
    "cr": lambda lines: "\r".join(lines).encode(),
    "blank lines": lambda lines: ("\n" + " \n\t\n\n".join(lines) + "\n\n\x1a").encode(),
    "utf-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "utf-16-be": lambda lines: ("\ufeff" + "\n".join(lines)).encode("utf-16-be"),
    "utf-16 without a mark": lambda lines: "\n".join(lines).encode("utf-16-le"),
    "utf-32": lambda lines: "\n".join(lines).encode("utf-32"),
}


@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, suffix, tmp_path):
    clean, path = tmp_path / "clean.txt", tmp_path / f"data{suffix}"
    clean.write_bytes(SAVED["clean"](TEXTS))
    path.write_bytes(SAVED[form](lines(suffix)))
    corpus, reference = TextFile(path), TextFile(clean)
    assert corpus.blocks > 1
    assert [text for block in blocks(corpus) for text in block] == TEXTS
    assert (blocks(corpus), corpus.fingerprint) == (blocks(reference), reference.fingerprint)


@pytest.mark.parametrize(("field", "asked"), [("Text", None), (" TEXT", None), ("body", "body"), ("Body", "body")])
def test_other_names_for_the_text(field, asked, tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes(SAVED["clean"](lines(".jsonl", field)))
    assert blocks(TextFile(path, asked))[0][:2] == TEXTS[:2]


def test_chat_messages(tmp_path):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    path = tmp_path / "chat.jsonl"
    path.write_text(json.dumps({"messages": [{"role": "User", "content": "Hi"}, {"role": "bot", "content": parts}]}))
    assert [document.plain_text() for document in TextFile(path).read(0)] == ["user: Hi\nbot: Hello"]


GOOD = b'{"text": "fine"}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf\r\n  \n", "is empty"),
        ("a.jsonl", b'{"text": ""}', "is empty"),
        ("a.xlsx", b"text\nhello", "not supported"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: .*UTF-8"),
        ("a.txt", b"fine\nPK\x03\x04\x00" + b"x" * 100, "line 2: .*NUL"),
        ("a.txt", "fine\ncut".encode("utf-16")[:-1], "line 2: .*UTF-16"),
        ("a.txt", b"fine\n" + b"x" * (formats.MAX_LINE_CHARACTERS + 1), "line 2: .*10,000,000"),
        ("a.jsonl", GOOD + b'{"text": "cut', "line 3: not valid JSON"),
        ("a.jsonl", GOOD + b'["text"]', "line 3: each line is an object"),
        ("a.jsonl", GOOD + b'{"body": "x"}', 'line 3: .*"body".*--text-field'),
        ("a.jsonl", GOOD + b'{"Text": "x", "TEXT": "y"}', "line 3: both"),
        ("a.jsonl", GOOD + b'{"text": null}', "line 3: .*holds null"),
        ("a.jsonl", GOOD + b'{"text": "\\ud800"}', "line 3: .*not valid"),
        ("a.jsonl", GOOD + b'{"messages": [{"role": "user"}]}', 'line 3: .*"content"'),
        ("a.jsonl", GOOD + b"[" * 1_000_000, "line 3: .*64 levels"),
        ("a.jsonl", GOOD + b'{"text": "x", "more": ' + b"[" * 64 + b"]" * 64 + b"}", "line 3: .*64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        open_corpus(tmp_path / name, None)


def test_brackets_in_text_are_not_nesting(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "[{" * 500}))
    assert blocks(TextFile(tmp_path / "a.jsonl")) == [["[{" * 500]]


def test_a_file_that_changes_is_noticed(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("before")
    corpus = TextFile(path)
    path.write_text("and after")
    with pytest.raises(ValueError, match="has changed"):
        corpus.read(0)


def test_the_file_is_never_held_in_memory(tmp_path):
    path = tmp_path / "large.txt"
    path.write_bytes((b"word " * 400 + b"\n") * 10_000)
    tracemalloc.start()
    try:
        corpus = TextFile(path)
        corpus.read(corpus.blocks - 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["Привет, world", "日本語のテキスト, and more", "A smile 🙂🙂 and words"])
def test_the_sample_that_tells_the_encoding_may_end_inside_a_character(text, encoding, tmp_path):
    for shift in range(len(text) + 3):
        texts = ["x" * shift + "y", *[text] * 300]
        (tmp_path / "a.txt").write_bytes("\n".join(texts).encode(encoding))
        assert blocks(TextFile(tmp_path / "a.txt")) == [texts]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_believed_whatever_follows(encoding, tmp_path):
    for text in ("Ø", "🙂" * 3000):
        (tmp_path / "a.txt").write_bytes(f"\ufeff{text}".encode(encoding))
        assert blocks(TextFile(tmp_path / "a.txt")) == [[text]]
    (tmp_path / "a.txt").write_bytes("\ufeffgood\nhalf a pair: \ud83d\ngood\n".encode(encoding, "surrogatepass"))
    with pytest.raises(ValueError, match=f"line 2: this is not valid {encoding[:6].upper()}"):
        TextFile(tmp_path / "a.txt")
