"""The layer has the installed PyTorch's names, and takes every call that they take."""

import importlib
import inspect

import pytest
import torch

from tests.compat.torch.scripts import OURS, THEIRS

MODULES = "device_mesh tensor tensor.placement_types tensor.parallel tensor.parallel.style tensor.debug pipelining"
MODULES += " pipelining.microbatch pipelining.schedules pipelining.stage"
# The porting page lists these. Their arguments are PyTorch's private structures.
PRIVATE = ("backward_maybe_with_nosync", "register_custom_function")
BASES = (torch.Tensor, torch.nn.Module, torch.utils._python_dispatch.TorchDispatchMode)
OLDER_NAMES = {"local_tensor": "local", "split_dim": "dim"}  # of a place whose PyTorch name is a keyword here
ON_INSTANCES = {"device_type", "mesh_dim_names", "ndim", "shape", "has_backward", "dim"}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # written in C++
        return []
    return [each for each in found if each.name not in ("self", "cls") and not each.name.startswith("_")]


def differences(name, ours, theirs):
    own = parameters(ours)
    by_name = {each.name: each for each in own}
    for place, wanted in enumerate(parameters(theirs)):
        found = by_name.get(wanted.name)
        if found is None and wanted.kind not in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD):
            yield f"{name} lacks {wanted.name}"
        elif found is not None and wanted.default is not wanted.empty and found.default != wanted.default:
            yield f"{name} has another default for {wanted.name}"
        elif wanted.kind is wanted.POSITIONAL_OR_KEYWORD:
            there = own[place]
            if there.kind is not wanted.kind or there.name not in (wanted.name, OLDER_NAMES.get(wanted.name)):
                yield f"{name} takes {wanted.name} in another place"


@pytest.mark.parametrize("module", MODULES.split())
def test_names_and_signatures(module):
    ours, theirs = (importlib.import_module(f"{prefix}.{module}") for prefix in (OURS, THEIRS))
    assert set(theirs.__all__) - set(ours.__all__) == set()
    found = []
    for name in theirs.__all__:
        own, wanted = getattr(ours, name), getattr(theirs, name)
        if name not in ("DTensor", "Pipe", "SplitPoint"):  # which users do not construct
            found += differences(name, own, wanted)
        for member in dir(wanted) if inspect.isclass(wanted) else ():
            inherited = any(issubclass(wanted, base) and hasattr(base, member) for base in BASES)
            if member.startswith("_") or inherited or member in PRIVATE or member in ON_INSTANCES:
                continue
            if not hasattr(own, member):
                found.append(f"{name} lacks {member}")
            elif inspect.isroutine(getattr(wanted, member)):
                found += differences(f"{name}.{member}", getattr(own, member), getattr(wanted, member))
    assert found == []
