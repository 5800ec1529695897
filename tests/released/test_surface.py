"""Every call that the release took still means the same. New names and new optional parameters are welcome."""

import json
from pathlib import Path

import pytest

from tests.released.surface import parameters, surface

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def keeps(old, new):
    """Whether the parameters `new` take every call that `old` took, with the same defaults."""
    old_places, new_places = ([each[0] for each in side if each[1] in POSITIONAL] for side in (old, new))
    takes_the_rest = any(kind == "VAR_POSITIONAL" for _, kind, *_ in old)
    if old_places != (new_places if takes_the_rest else new_places[: len(old_places)]):
        return False
    left = {name: (kind, default) for name, kind, *default in new}
    for name, kind, *default in old:
        new_kind, new_default = left.pop(name, (None, None))
        widened = kind in ("POSITIONAL_ONLY", "KEYWORD_ONLY") and new_kind == "POSITIONAL_OR_KEYWORD"
        if (new_kind != kind and not widened) or (default and new_default != default):
            return False
    return all(default or kind in VARIADIC for kind, default in left.values())


def test_every_released_name_keeps_its_signature():
    released, now = json.loads((Path(__file__).parent / "stored" / "surface.json").read_text()), surface()
    assert [name for name in released if name not in now] == []
    assert {name: (old, now[name]) for name, old in released.items() if not keeps(old, now[name])} == {}


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, renamed=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, required: 0, False),
    ],
)
def test_only_growth_is_compatible(changed, is_compatible):
    assert keeps(parameters(lambda a, b=1, *, c=2: 0), parameters(changed)) == is_compatible
