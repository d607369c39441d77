"""`help()` describes every public name, and each of its parameters. The manual has it too."""

import inspect
import re
from importlib import import_module

import jobs
import pytest

PARTS = ["autograd", "pipeline", "sequence", "testing", "torch_backend", "weights"]
PACKAGES = ["commlib", *(f"commlib.{part}" for part in PARTS)]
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
UNLISTED = {"Request.throw"}  # which only asyncio calls


def public_things(package):
    module = import_module(package)
    for name in module.__all__:
        thing = getattr(module, name)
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


@pytest.mark.parametrize("package", PACKAGES)
def test_the_manual_mentions_each_name(package):
    text = "".join(page.read_text() for page in jobs.ROOT.glob("docs/*.md"))
    words = set(re.findall(r"\w+", text))
    names = [name for name, _ in public_things(package) if name not in UNLISTED]
    assert not [name for name in names if name.rpartition(".")[2] not in words]
