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
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, tmp_path, monkeypatch):
    script = tmp_path / "snippet.py"
    script.write_text(SNIPPETS[name])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.fixture(scope="module")
def api():
    return REFERENCE["sections"]()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_api_reference_is_up_to_date(api):
    assert REFERENCE["PAGE"].read_text() == REFERENCE["render"](api), "Rewrite docs/api.md with `make docs`."


def test_every_public_name_has_a_docstring(api):
    assert [name for entries in api.values() for name, value in entries if not REFERENCE["docstring"](value)] == []


@pytest.mark.parametrize("module", REFERENCE["MODULES"])
def test_every_public_name_is_documented(module):
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES if page != REFERENCE["PAGE"])))
    assert set(importlib.import_module(f"shardwise{module}").__all__) - words == set()


def test_every_documented_name_is_public():
    mentioned = set(re.findall(r"\bsw\.(\w+)", "".join(page.read_text() for page in PAGES)))
    assert mentioned - set(importlib.import_module("shardwise").__all__) == set()
