"""An array's framework, dtype and kind of device, and their code in a frame."""

from __future__ import annotations

from functools import cache

from commlib.arrays import FRAMEWORKS
from commlib.arrays.dtypes import BY_NAME, MAX_NAME, NUMERIC, dtype_named

_FRAMEWORK_NAMES = tuple(FRAMEWORKS)
_ON_GPU = 4  # a bit beside the framework's code
_SPELLED_OUT = 255  # in place of a dtype's code: its name follows


class WouldImport(Exception):
    """Reading on would import a package, and the caller cannot spare the time."""


class Format:
    """What arrays of one framework, dtype and kind of device share."""

    def __init__(self, framework: str, name: str, on_gpu: bool) -> None:
        self.framework = framework
        self.name = name  # the dtype's
        self.on_gpu = on_gpu
        self.dtype = dtype_named(name)
        self.itemsize: int = self.dtype.itemsize
        place = _FRAMEWORK_NAMES.index(framework) | _ON_GPU * on_gpu
        if name in NUMERIC:
            self.code = bytes([place, NUMERIC.index(name)])
        else:
            text = name.encode()
            length = [len(text) & 127 | 128, len(text) >> 7 & 127 | 128, len(text) >> 14]
            self.code = bytes([place, _SPELLED_OUT, *length]) + text


_numeric_format = cache(Format)  # the names of other dtypes have no bound


def format_of(framework: str, name: str, on_gpu: bool) -> Format:
    return (_numeric_format if name in NUMERIC else Format)(framework, name, on_gpu)


def format_for(place: int, code: int, spelled: bytes | None, may_import: bool) -> Format:
    """Reads a format's code, or raises one of `scalars.DECODE_ERRORS`."""
    name = NUMERIC[code] if spelled is None else spelled[: MAX_NAME + 1].decode()
    if spelled is None and not may_import and BY_NAME.get(name) is None:
        raise WouldImport
    framework, on_gpu = _FRAMEWORK_NAMES[place & ~_ON_GPU], bool(place & _ON_GPU)
    if framework == ("numpy" if on_gpu else "cupy") or (on_gpu and name not in NUMERIC):
        raise ValueError(f"{framework} has no such {name[:40]} array")
    return format_of(framework, name, on_gpu)
