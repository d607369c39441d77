"""Chooses between the compiled engine and its Python source, before either is imported.

The modules that have a `.pxd` beside them are compiled into `_built/`, where Python finds nothing
by itself. They are used, all or none, only if they were built from the very sources that are here
now, so an edited source never runs stale. The build runs this file, so it imports no commlib.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import find_spec, spec_from_file_location

MANIFEST = f"manifest{EXTENSION_SUFFIXES[0]}.json"
_PACKAGE = os.path.dirname(__file__)
_BUILT = os.path.join(_PACKAGE, "_built")

COMPILED = "compiled"
TURNED_OFF = "Python source, as COMMLIB_COMPILED=0"
NOT_BUILT = "Python source, which is slower; install commlib where a C compiler is at hand"
STALE = "Python source, which has changed since it was compiled; install commlib again"


def built_name(module: str) -> str:
    return module.replace(".", "_")


def checksum(modules: Iterable[str], folders: Mapping[str, str]) -> str:
    """Sums the modules' sources. `folders` says where each top-level package is."""
    digest = blake2b(digest_size=16)
    for module in modules:
        package, *rest = module.split(".")
        stem = os.path.join(folders[package], *rest)
        for path in filter(os.path.exists, [stem + suffix for suffix in (".py", ".pxd", ".pyx")]):
            with open(path, "rb") as source:
                digest.update(source.read())
    return digest.hexdigest()


class _Finder:
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


def _choose() -> str:
    if os.environ.get("COMMLIB_COMPILED") == "0":
        return TURNED_OFF
    if not os.path.exists(os.path.join(_BUILT, MANIFEST)):
        return NOT_BUILT
    backends = find_spec("commlib_backends")
    folders = {
        "commlib": _PACKAGE,
        "commlib_backends": os.path.dirname(getattr(backends, "origin", "")),
    }
    try:
        with open(os.path.join(_BUILT, MANIFEST), "rb") as file:
            manifest = json.load(file)
        fresh = checksum(manifest["modules"], folders) == manifest["checksum"]
    except (OSError, ValueError):
        return STALE
    files = {
        module: os.path.join(_BUILT, built_name(module) + EXTENSION_SUFFIXES[0])
        for module in manifest["modules"]
    }
    if not (fresh and all(map(os.path.exists, files.values()))):
        return STALE
    sys.meta_path.insert(0, _Finder(files))
    return COMPILED


IN_USE = _choose() if __name__ == "commlib.compiled" else NOT_BUILT
