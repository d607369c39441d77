"""`help()` describes every public name, and every parameter of every public call."""

import inspect
import re
from importlib import import_module

import pytest

PACKAGES = ["commlib", *(f"commlib.{n}" for n in ("autograd", "pipeline", "sequence", "testing"))]
# Programs get these from a call, and never construct them.
RETURNED = {
    "Communicator",
    "Listener",
    "Mesh",
    "P2PBackend",
    "RecvChannel",
    "Request",
    "SendChannel",
}
UNCHECKED = {"commlib.communicator", "commlib.runtime.requests", "commlib.start.startup"}


def public_things(package):
    module = import_module(package)
    for name in module.__all__:
        thing = getattr(module, name)
        if thing.__module__ in UNCHECKED:
            continue
        yield name, thing
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
                yield f"{name}.{member}", value


def parameters(name, thing):
    if name in RETURNED or isinstance(thing, property):
        return []
    if inspect.isclass(thing) and issubclass(thing, Exception) and "__init__" not in vars(thing):
        return []
    return [each for each in inspect.signature(thing).parameters if each != "self"]


def faults(name, thing):
    if not thing.__doc__:
        return [f"{name} has no docstring"]
    quoted = re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", thing.__doc__)))
    return [f"{name} does not name `{p}`" for p in parameters(name, thing) if p not in quoted]


@pytest.mark.parametrize("package", PACKAGES)
def test_docstrings_name_each_parameter(package):
    found = [fault for each in public_things(package) for fault in faults(*each)]
    assert not found, "\n".join(found)
