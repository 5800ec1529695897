"""The manual's snippets run, its links lead somewhere, and it documents exactly the public names."""

import importlib
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
}
MODULES = ["", ".collectives", ".pipelining", ".sequence", ".compat.xla", ".compat.fastvideo"]


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, tmp_path, monkeypatch):
    script = tmp_path / "snippet.py"
    script.write_text(SNIPPETS[name])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_documented(module):
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES)))
    assert set(importlib.import_module(f"shardwise{module}").__all__) - words == set()


def test_every_documented_name_is_public():
    mentioned = set(re.findall(r"\bsw\.(\w+)", "".join(page.read_text() for page in PAGES)))
    assert mentioned - set(importlib.import_module("shardwise").__all__) == set()
