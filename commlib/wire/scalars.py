"""The leaves that are not arrays, and dict keys, as MessagePack."""

from __future__ import annotations

import struct
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from commlib import primitives
from commlib.arrays.dtypes import dtype_named, name_of
from commlib.errors import ProtocolError
from commlib.interrupts import reraise_interrupt
from commlib.protocol import Bytes

_NONE_TYPE = type(None)
_LOWEST, _HIGHEST = -(1 << 63), (1 << 64) - 1
_BIG_INT, _RAW_TEXT, _NUMPY = 1, 2, 3

# What decoding bytes that are not ours can raise.
DECODE_ERRORS = (
    *(msgspec.MsgspecError, struct.error),
    *(ValueError, TypeError, IndexError, OverflowError, RecursionError),
)

encode = msgspec.msgpack.Encoder().encode


def unreadable(what: str, error: Exception) -> ProtocolError:
    """Gives the error for bytes that did not decode."""
    reraise_interrupt(error)
    return ProtocolError(f"{what} cannot be read: {error}")


def is_plain(kind: type) -> bool:
    is_number = kind is int or kind is float or kind is bool
    return is_number or kind is str or kind is _NONE_TYPE or kind is bytes


def portable(value: Any) -> Any:
    """Gives a scalar in a form that MessagePack keeps exactly."""
    kind = type(value)
    if kind is int:
        if not _LOWEST <= value <= _HIGHEST:
            return Ext(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    elif kind is str:
        if not primitives.is_ascii(
            value
        ):  # file names may hold lone surrogates, which UTF-8 refuses
            return Ext(_RAW_TEXT, value.encode("utf-8", "surrogatepass"))
    elif not is_plain(kind):
        array = np.asarray(value)
        return Ext(_NUMPY, name_of(array.dtype).encode() + b":" + array.tobytes())
    return value


def restore(code: int, data: memoryview) -> Any:
    if code == _BIG_INT:
        return int.from_bytes(data, "little", signed=True)
    if code == _RAW_TEXT:
        return str(data, "utf-8", "surrogatepass")
    if code == _NUMPY:
        name, _, raw = bytes(data).partition(b":")
        dtype = dtype_named(name.decode())
        if dtype.kind == "U":
            raw.decode("utf-32-le", "surrogatepass")  # NumPy trusts code points
        return np.frombuffer(raw, dtype).reshape(())[()]
    raise ValueError(f"unknown extension {code}")


def is_scalar(value: object) -> bool:
    return is_plain(type(value)) or isinstance(value, np.generic)


_decode = msgspec.msgpack.Decoder(list, ext_hook=restore).decode


def _are_scalars(values: list[Any]) -> bool:
    for value in values:
        if not is_scalar(value):
            return False
    return True


def decode_scalars(data: Bytes, count: int) -> list[Any]:
    try:
        values: list[Any] = _decode(data)
    except DECODE_ERRORS as error:
        raise unreadable("a message's scalars", error) from None
    if len(values) != count or not _are_scalars(values):
        raise ProtocolError(f"a message's header promises {count} scalars, which it does not hold")
    return values
