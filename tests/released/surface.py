"""Describes the public names of whichever shardwise is imported. Run as a script, it prints them as JSON."""

import dataclasses
import enum
import importlib
import inspect
import json
import pickle
from pathlib import Path

import torch
import typer

import shardwise as sw
from shardwise.cli import app

MODULES = ("", ".collectives", ".pipelining", ".sequence", ".errors", ".compat.xla", ".compat.fastvideo")
OPERATORS = ("__call__", "__getitem__", "__len__", "__iter__", "__bool__", "__enter__", "__exit__")


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("shardwise")


def parameters(function):
    """Each as [name, kind], and then its default if it has one."""
    found = []
    for each in inspect.signature(function).parameters.values():
        default = "object()" if type(each.default) is object else repr(each.default)
        found.append([each.name, each.kind.name, *([] if each.default is each.empty else [default])])
    return [each for each in found if not each[0].startswith("_")]


def members(name, kind, instance=None):
    """The public members and operators that shardwise gives a class, and the attributes of one of its instances."""
    names = {key for base in kind.__mro__ if is_ours(base) for key in vars(base)}
    if issubclass(kind, torch.Tensor):  # these are PyTorch's to keep
        names -= set(dir(torch.Tensor))
    found = {}
    for key in sorted(names):
        value = getattr(kind, key, None)
        if not key.startswith("_") or (key in OPERATORS and is_ours(value)):
            is_python = inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value)))
            found[f"{name}.{key}"] = parameters(value) if is_python else []
    attributes = [*getattr(instance, "__dict__", ())]
    attributes += [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {f"{name}.{key}": [] for key in attributes if not key.startswith("_")} | found


def module_names(instances):
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"shardwise{suffix}")
        for key in getattr(module, "__all__", [key for key in vars(module) if not key.startswith("_")]):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if not inspect.isclass(value):
                found[name] = parameters(value) if callable(value) else []
                found |= members(name, type(value), value) if is_ours(type(value)) else {}
                continue
            is_made_by_call = is_ours(value.__init__) or (is_ours(value.__new__) and not issubclass(value, enum.Enum))
            found[name] = parameters(value) if is_made_by_call else []
            found |= members(name, value, next((each for each in instances if type(each) is value), None))
            if issubclass(value, BaseException):
                found |= {f"{name} is a {base.__name__}": [] for base in value.__mro__[1:-2]}
    return found


class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def on_a_rank(rank):
    mesh = sw.make_mesh("dp=2")
    before = set(vars(Model(2, 2)))
    model = sw.parallelize(Model(2, 2), mesh)
    with sw.record() as events:
        sw.collectives.all_reduce(torch.ones(1))
    given = [key for key in vars(model) if key not in before and not key.startswith("_")]
    schedule = sw.pipelining.make_schedule("1f1b", 2, 2)
    pipe = pickle.loads((Path(__file__).parent / "stored" / "pipe.pickle").read_bytes())
    instances = [mesh, model.weight, schedule, sw.RankError("", 0), pipe]
    return (
        module_names(instances)
        | {f"parallelize().{key}": parameters(getattr(model, key)) for key in given}
        | members("record()[0]", type(events[0]), events[0])
    )


def commands():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"shardwise {name}"] = []
        for each in command.params:
            default = [] if each.required else [repr(each.default)]
            if each.param_type_name == "argument":
                found[f"shardwise {name}"].append([each.name, "POSITIONAL_ONLY", *default])
            else:
                kind = "FLAG" if each.is_flag else "OPTION"
                found[f"shardwise {name}"] += [[flag, kind, *default] for flag in each.opts]
    return found


def surface():
    with torch.random.fork_rng():
        report = sw.check(Model(2, 2), {"x": torch.ones(2, 2)}, "dp=2")
        found = sw.simulate(on_a_rank, ranks=2)[0]
    found |= members("check()", type(report), report) | members("check().ranks[0]", type(report.ranks[0]))
    return found | commands()


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface().items()) + "\n}")
