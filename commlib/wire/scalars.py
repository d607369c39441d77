"""The leaves that are not arrays, and dict keys, as MessagePack."""

from __future__ import annotations

import struct
from typing import Any

import msgspec

from commlib.errors import ProtocolError, UnsupportedType
from commlib.interrupts import reraise_interrupt
from commlib.protocol import Bytes
from commlib.wire.values import HIGHEST, LOWEST, code_of, extension, restore
from commlib.wire.values import encode as encode

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})

# What decoding bytes that are not ours can raise.
DECODE_ERRORS = (
    *(msgspec.MsgspecError, struct.error),
    *(ValueError, TypeError, IndexError, OverflowError, RecursionError),
)


def unreadable(what: str, error: Exception) -> Exception:
    """Gives the error for bytes that did not decode, or that name what this rank lacks."""
    reraise_interrupt(error)
    if isinstance(error, UnsupportedType):
        return error
    return ProtocolError(f"{what} cannot be read: {error}")


def portable(value: Any) -> Any:
    """Gives a scalar in a form that MessagePack keeps exactly, or raises UnsupportedType."""
    kind = type(value)
    if kind is int:
        return value if LOWEST <= value <= HIGHEST else extension(value)
    if kind is str:
        return value if value.isascii() else extension(value)
    return value if kind in _PLAIN else extension(value)


def is_scalar(value: object) -> bool:
    return type(value) in _PLAIN or code_of(type(value)) is not None


_decode = msgspec.msgpack.Decoder(list, ext_hook=restore).decode


def decode_scalars(data: Bytes, count: int) -> list[Any]:
    try:
        values: list[Any] = _decode(data)
    except DECODE_ERRORS as error:
        raise unreadable("a message's scalars", error) from None
    if len(values) != count or not all(map(is_scalar, values)):
        raise ProtocolError(f"a message's header promises {count} scalars, which it does not hold")
    return values
