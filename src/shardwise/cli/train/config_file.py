"""`--config`: a TOML file of options, which the command line overrides."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.data.formats import encoding_of


def _read(context: typer.Context, path: Path | None) -> Path | None:
    if path is None:
        return None
    content = path.read_bytes()
    try:
        text = content.decode(encoding_of(content[:4096])).strip("\ufeff\x1a")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f'{path} is not valid TOML: {error}. Write an option on each line, as in mesh = "dp=2".'
        ) from None
    known = {each.opts[0].lstrip("-").lower(): each for each in context.command.params if each.name != "config"}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (option := known.get(name := key.lower().replace("_", "-"))) is None:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else "The keys are the options' names, with no [sections]."
            raise ValueError(f"{path}: there is no option {key!r}. {advice}")
        if option.name in values:
            raise ValueError(f"{path}: {name!r} is given twice. Keep one.")
        if getattr(option, "is_flag", False) != isinstance(value, bool):
            wanted = "a value" if isinstance(value, bool) else "true or false"
            raise ValueError(f"{path}: {key!r} takes {wanted}, not {value!r}.")
        # As text, a value is checked as on the command line: 2.5 is not rounded to a count.
        values[str(option.name)] = _as_text(value)
    context.default_map = values
    return path


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={each}" for key, each in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


ConfigFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", is_eager=True, callback=_read, help="A TOML file of options, such as lr = 1e-4."),
]
