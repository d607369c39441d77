"""A message of few and small host arrays, to and from its frame with no layout in between.

The frame is an ordinary one, so each side may take this way or the general one. Nothing here is
cached, so a new shape costs no more than an old one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from commlib.arrays import wrapper
from commlib.arrays.dtypes import BY_NAME
from commlib.wire.frames import FRAME_BYTES, TREE, TREE_PREFIX, Key
from commlib.wire.header import INLINE, SMALL, Outline
from commlib.wire.scalars import decode_scalars, encode
from commlib.wire.tree import Flat, build


def pack(flat: Flat, key: Key, limit: int) -> bytearray | None:
    """None if the message needs more than one frame, or the general way for any other reason."""
    nbytes = flat.small_bytes
    if len(flat.small) != len(flat.arrays) or nbytes > INLINE:
        return None
    header = encode((flat.tree, flat.specs, False))
    scalars = encode(flat.scalars) if flat.scalars else b""
    length = TREE_PREFIX.size + len(header) + len(scalars) + nbytes
    if length > FRAME_BYTES or nbytes + len(scalars) > limit:
        return None
    prefix = TREE_PREFIX.pack(TREE, key[1], key[0], length, 0, 0, len(header), len(scalars))
    try:
        return bytearray().join([prefix, header, scalars, *flat.small])
    except TypeError:  # an array is not contiguous
        return None


def unpack(data: memoryview, key: Key, limit: int) -> tuple[Any, int, int]:
    """The message, its frame's length and its arrays' bytes.

    Raises if the frame is anything else, or has another key. The general way then knows why.
    """
    kind, tag, group, length, serial, stamp, size, scalar_bytes = TREE_PREFIX.unpack_from(data)
    if kind != TREE or (group, tag) != key or serial or stamp or length > len(data):
        raise LookupError
    middle = TREE_PREFIX.size + size
    offset = start = middle + scalar_bytes
    if length - start > INLINE or length - middle > limit:
        raise LookupError
    outline = Outline(data[TREE_PREFIX.size : middle])
    arrays, ndarray = [], np.ndarray
    for framework, dtype, shape, on_gpu in outline.specs:
        values = ndarray(shape, BY_NAME[dtype], data, offset)
        if on_gpu or not 0 < (nbytes := values.nbytes) <= SMALL:
            raise LookupError
        offset += nbytes
        values = values.copy()
        arrays.append(values if framework == "numpy" else wrapper(framework, dtype)(values))
    if offset != length:
        raise LookupError
    scalars = decode_scalars(data[middle:start], outline.scalar_count)
    return build(outline.tree, arrays, scalars), length, length - start
