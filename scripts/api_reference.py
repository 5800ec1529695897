"""Writes docs/api.md from the signatures and docstrings of the public names. Usage: python scripts/api_reference.py"""

import dataclasses
import enum
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import torch

import shardwise as sw

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
MODULES = ["", ".collectives", ".pipelining", ".sequence", ".hf", ".testing", ".compat.xla", ".compat.fastvideo"]
MODEL = "A parallelized model"
WIDTH = 120
INTRODUCTION = """# API reference

Made from the docstrings by `make docs`; edit those, not this page. `sw` is `shardwise`, and the
[glossary](glossary.md) explains the terms."""


def model_methods(rank):
    """The methods that `parallelize` adds to a model."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    before = set(dir(model))
    sw.parallelize(model, sw.make_mesh(dp=1))
    return [(f"model.{name}", getattr(model, name)) for name in dir(model) if name not in before and name[0] != "_"]


def members(cls):
    """The public methods and properties of `cls`, less those that PyTorch or Python already documents."""
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("shardwise")]
    inherited = {name for base in cls.__mro__ if base not in own for name in vars(base)} - {"forward"}
    for name, member in {name: member for base in own for name, member in vars(base).items()}.items():
        is_public = name in ("__call__", "__getitem__") or not name.startswith("_")
        is_method = inspect.isroutine(member) or isinstance(member, property)
        if is_public and is_method and name not in inherited:
            yield name, getattr(cls, name)


def sections():
    """For each section's title, its (name, object) pairs. A class is followed by its members."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"shardwise{suffix}")
        prefix = suffix.rpartition(".")[2] or "sw"
        entries = found[f"`{module.__name__}`"] = []
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                entries.append((f"{prefix}.{name}", value))
            if inspect.isclass(value):
                entries += [(f"{prefix}.{name}.{attribute}", member) for attribute, member in members(value)]
        if not suffix:
            sw.simulate(lambda rank: found.update({MODEL: model_methods(rank)}), ranks=1)
    return found


def docstring(value):
    """What was written for `value`: not an inherited docstring, nor the one that a dataclass makes up."""
    while isinstance(value, functools.partial):
        value = value.func
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if dataclasses.is_dataclass(value) and re.match(r"\w+\(", text) else text


def signature(name, value):
    """The call with its defaults. Annotations are left out: they name private aliases, and vary with Python."""
    if not callable(value):
        return None
    if inspect.isclass(value):
        constructors = [each for each in (value.__init__, value.__new__) if inspect.isfunction(each)]
        if issubclass(value, torch.Tensor | enum.Enum) or not constructors:
            return None
        value = functools.partial(constructors[0], None)
    parameters = inspect.signature(value).parameters.values()
    public = [each for each in parameters if each.name != "self" and not each.name.startswith("_")]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in public])
    return textwrap.fill(f"{name}{bare}", WIDTH, subsequent_indent="    ")


def markdown(text):
    """Turns a section such as `Args:` into a list, and fences examples and any other indented block."""

    def convert(match):
        lead, block = match[1], textwrap.dedent(match[2]).rstrip()
        if re.fullmatch(r"(Args|Attributes|Raises):\n", lead):
            return lead + "\n" + re.sub(r"^(\S+):", r"- `\1`:", block, flags=re.M) + "\n"
        return f"{lead.rstrip()}\n\n```text\n{block}\n```\n"

    text = re.sub(r"^>>> .*(\n.+)*", lambda match: textwrap.indent(match[0], "    "), text, flags=re.M)
    return re.sub(r"^(\S.*\n\n?)((?:\n*    .*\n)+)", convert, text + "\n", flags=re.M).rstrip()


def describe(name, value):
    heading = f"{'#' * (2 + name.count('.'))} `{name}`"
    if isinstance(value, str | int | float):
        return f"{heading}\n\nThe constant `{value!r}`."
    call = signature(name, value)
    parts = [heading, call and f"```text\n{call}\n```", markdown(docstring(value))]
    if isinstance(value, enum.EnumType):
        parts.append(f"Values: {', '.join(f'`{member.name}`' for member in value)}.")
    return "\n\n".join(filter(None, parts))


def render(found):
    anchors = {title: re.sub(r"[`.]", "", title).lower().replace(" ", "-") for title in found}
    parts = [INTRODUCTION, "\n".join(f"- [{title}](#{anchor})" for title, anchor in anchors.items())]
    for title, entries in found.items():
        parts += [f"## {title}", *(describe(name, value) for name, value in entries)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(sections()))
