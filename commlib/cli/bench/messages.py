"""What the contestants send, and how what arrives is checked. All arrays are float32."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, islice
from math import prod
from typing import Any

import numpy as np

Shape = tuple[int, ...]

_ONE = 0x3F800000  # counting up from the bits of 1.0 gives distinct, ordinary floats
_NEW_SHAPES = 8192  # more than any of commlib's caches holds


def convert(values: Any, framework: str) -> Any:
    if framework == "numpy":
        return values
    import torch

    return torch.from_numpy(values)


def array(shape: Shape, framework: str, seed: int = 0) -> Any:
    bits = np.arange(_ONE + seed, _ONE + seed + prod(shape), dtype=np.uint32)
    return convert(bits.view(np.float32).reshape(shape), framework)


def tree(shapes: dict[str, Shape], framework: str) -> dict[str, Any]:
    return {key: array(shape, framework, seed) for seed, (key, shape) in enumerate(shapes.items())}


def distilgpt2(framework: str) -> dict[str, Any]:
    """That model's state dict in shape: 312 MiB, with the head tied to the embedding."""
    width = 768
    shapes: dict[str, Shape] = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    block: dict[str, Shape] = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{n}.{name}": shape for n in range(6) for name, shape in block.items()}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    state = tree({f"transformer.{key}": shape for key, shape in shapes.items()}, framework)
    return state | {"lm_head.weight": state["transformer.wte.weight"]}


def _shapes_near(length: int) -> Iterator[Shape]:
    def splits(n: int, dims: int) -> Iterator[Shape]:
        if dims == 1:
            yield (n,)
        else:
            for first in range(1, min(n, 128) + 1):
                if n % first == 0:
                    yield from ((first, *rest) for rest in splits(n // first, dims - 1))

    for step in count():
        yield from splits(length + (step // 2 if step % 2 else -1 - step // 2), 4)


def new_shapes(length: int, framework: str) -> list[Any]:
    """Arrays of about `length` elements, no two of one shape. They share their memory."""
    shapes = list(islice(_shapes_near(length), _NEW_SHAPES))
    order = np.random.default_rng(0).permutation(len(shapes))
    base = array((max(map(prod, shapes)),), "numpy")
    return [convert(base[: prod(shapes[i])].reshape(shapes[i]), framework) for i in order]


def leaves(message: Any) -> list[Any]:
    """Each array once, however often it appears."""
    values = message.values() if isinstance(message, dict) else [message]
    return list({id(value): value for value in values}.values())


def clear(message: Any) -> None:
    for leaf in leaves(message):
        np.asarray(leaf).fill(0)


def equal(got: Any, expected: Any) -> bool:
    if type(got) is not type(expected):
        return False
    if isinstance(expected, dict):
        return list(got) == list(expected) and all(map(equal, got.values(), expected.values()))
    if isinstance(expected, list):
        return len(got) == len(expected) and all(map(equal, got, expected))
    if isinstance(expected, int):
        return bool(got == expected)
    return bool(got.dtype == expected.dtype) and np.array_equal(got, expected)
