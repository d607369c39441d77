"""The scalars that MessagePack has no type for, each as an extension."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from enum import Flag
from importlib import import_module
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from commlib.arrays import adapter_named
from commlib.arrays.dtypes import dtype_named, name_of
from commlib.errors import UnsupportedType
from commlib.objects import classes

BIG_INT, TEXT, NUMPY, NUMPY_BYTES, NUMPY_TEXT, COMPLEX, BYTEARRAY, PATH = range(1, 9)
DTYPE, TORCH_SIZE, TORCH_DTYPE, TORCH_DEVICE, ENUM, SET, FROZENSET, TUPLE, DICT = range(9, 18)

LOWEST, HIGHEST = -(1 << 63), (1 << 64) - 1
_PATHS = (PosixPath, PurePosixPath, PureWindowsPath)
_COMPLEX = struct.Struct("<dd")
_TYPESTR = re.compile(r"[<>|][biufcOSUVMm][0-9]{0,9}(\[[0-9]{0,6}[A-Za-z]{1,2}\])?")
_CODES: dict[type, int] = {
    int: BIG_INT,
    str: TEXT,
    np.bytes_: NUMPY_BYTES,
    np.str_: NUMPY_TEXT,
    complex: COMPLEX,
    bytearray: BYTEARRAY,
    set: SET,
    frozenset: FROZENSET,
    **dict.fromkeys(_PATHS, PATH),
}
_TORCH_CODES = {"Size": TORCH_SIZE, "dtype": TORCH_DTYPE, "device": TORCH_DEVICE}

encode = msgspec.msgpack.Encoder().encode


def code_of(kind: type) -> int | None:
    """Gives the extension for a scalar's type, or None if it is not a scalar's."""
    if kind in _CODES:
        return _CODES[kind]
    if kind in classes.ENUM_NAMES:
        return ENUM
    if issubclass(kind, np.generic):
        return NUMPY
    if issubclass(kind, np.dtype):
        return DTYPE
    return _TORCH_CODES.get(kind.__name__) if kind.__module__ == "torch" else None


def _text(value: str) -> bytes:
    return str.encode(value, "utf-8", "surrogatepass")  # file names may hold lone surrogates


def _read_text(data: memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")


def _numpy_scalar(value: np.generic) -> bytes:
    try:
        name = name_of(value.dtype)
    except UnsupportedType:
        raise UnsupportedType(
            f"a NumPy scalar of dtype {value.dtype}, which cannot travel"
        ) from None
    return name.encode() + b"\0" + np.asarray(value, dtype_named(name)).tobytes()


def _read_numpy_scalar(data: memoryview) -> Any:
    name, _, raw = bytes(data).partition(b"\0")
    dtype = dtype_named(name.decode())
    if dtype.kind in "SU":
        raise ValueError("text has an extension of its own")
    return np.frombuffer(raw, dtype).reshape(()).copy()[()]


def _dtype(dtype: np.dtype[Any]) -> bytes:
    if _TYPESTR.fullmatch(dtype.str) and np.dtype(dtype.str) == dtype:
        return dtype.str.encode()
    try:
        if dtype_named(name := name_of(dtype)) == dtype:
            return name.encode()
    except UnsupportedType:
        pass
    raise UnsupportedType(f"the dtype {dtype}, which cannot travel")


def _read_dtype(data: memoryview) -> np.dtype[Any]:
    name = str(data, "ascii")
    return np.dtype(name) if _TYPESTR.fullmatch(name) else dtype_named(name)


def _torch() -> Any:
    adapter_named("torch")  # which says what to install
    return import_module("torch")


def _read_torch_dtype(data: memoryview) -> Any:
    name = str(data, "ascii")
    dtype = vars(_torch()).get(name)
    if not isinstance(dtype, _torch().dtype):
        raise UnsupportedType(f"the message holds torch.{name[:40]}, which this torch lacks")
    return dtype


def _read_torch_device(data: memoryview) -> Any:
    try:
        return _torch().device(name := str(data, "ascii"))
    except RuntimeError:
        raise UnsupportedType(f"the message holds a device {name[:40]}, unknown to torch") from None


def _member(member: Any) -> bytes:
    label = member.value if isinstance(member, Flag) else member.name
    return encode(nested([classes.ENUM_NAMES[type(member)], label]))


def _read_member(data: memoryview) -> Any:
    name, label = decode(data)
    if name not in classes.ENUMS:
        raise classes.not_registered(name)
    cls = classes.ENUMS[name]
    try:
        return cls(label) if type(label) is int and issubclass(cls, Flag) else cls[label]
    except (KeyError, ValueError):
        raise UnsupportedType(f"this rank's {name} has no member {label!r}") from None


def _read_path(data: memoryview) -> Any:
    return _PATHS[data[0]](_read_text(data[1:]))


def _items(items: Any) -> bytes:
    return encode([nested(item) for item in items])


def _read_items(data: memoryview) -> list[Any]:
    items = decode(data)
    if type(items) is not list:
        raise ValueError("a container's items are not a list")
    return items


_CODECS: dict[int, tuple[Callable[[Any], bytes], Callable[[memoryview], Any]]] = {
    BIG_INT: (
        lambda value: value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True),
        lambda data: int.from_bytes(data, "little", signed=True),
    ),
    TEXT: (_text, _read_text),
    NUMPY: (_numpy_scalar, _read_numpy_scalar),
    # Through an array, these two would lose their trailing NULs.
    NUMPY_BYTES: (lambda value: b"".join([value]), lambda data: np.bytes_(bytes(data))),
    NUMPY_TEXT: (_text, lambda data: np.str_(_read_text(data))),
    COMPLEX: (
        lambda value: _COMPLEX.pack(value.real, value.imag),
        lambda data: complex(*_COMPLEX.unpack(data)),
    ),
    BYTEARRAY: (bytes, bytearray),
    PATH: (lambda path: bytes([_PATHS.index(type(path))]) + _text(str(path)), _read_path),
    DTYPE: (_dtype, _read_dtype),
    TORCH_SIZE: (_items, lambda data: _torch().Size(_read_items(data))),
    TORCH_DTYPE: (lambda dtype: str(dtype).removeprefix("torch.").encode(), _read_torch_dtype),
    TORCH_DEVICE: (lambda device: str(device).encode(), _read_torch_device),
    ENUM: (_member, _read_member),
    SET: (_items, lambda data: set(_read_items(data))),
    # As a dict's key it is part of the tree, whose bytes must be equal where the trees are.
    FROZENSET: (
        lambda items: encode(sorted(map(nested, items), key=encode)),
        lambda data: frozenset(_read_items(data)),
    ),
    TUPLE: (_items, lambda data: tuple(_read_items(data))),
    DICT: (lambda items: _items(map(list, items.items())), lambda data: dict(_read_items(data))),
}


def extension(value: Any) -> Ext:
    """Raises UnsupportedType, with a text that follows "the value is"."""
    code = code_of(type(value))
    if code is None:
        raise UnsupportedType(classes.refusal(type(value)))
    try:
        return Ext(code, _CODECS[code][0](value))
    except UnsupportedType as error:
        inside = "a set that holds " * (code in (SET, FROZENSET))
        raise UnsupportedType(f"{inside}{error}") from None


def nested(value: Any) -> Any:
    """Gives a scalar, or a container of scalars, in a form that MessagePack keeps exactly."""
    kind = type(value)
    if kind in (type(None), bool, float, bytes):
        return value
    if (kind is int and LOWEST <= value <= HIGHEST) or (kind is str and value.isascii()):
        return value
    if kind is list:
        return [nested(item) for item in value]
    if kind is tuple or isinstance(value, dict):
        code = TUPLE if kind is tuple else DICT
        return Ext(code, _CODECS[code][0](value))
    if classes.registered(kind) is not None or hasattr(kind, "__dlpack__"):
        raise UnsupportedType(f"a {kind.__name__}, which is not a scalar")
    return extension(value)


def restore(code: int, data: memoryview) -> Any:
    if code not in _CODECS:
        raise ValueError(f"unknown extension {code}")
    return _CODECS[code][1](data)


decode = msgspec.msgpack.Decoder(ext_hook=restore).decode
