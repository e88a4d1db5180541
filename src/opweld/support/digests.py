"""Digests of contents. XXH3 runs as fast as memory does, so whole models can be hashed at start-up.

It tells damage and change apart from sameness. It is no defence against an attacker.
"""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from xxhash import xxh3_128

from opweld.version import VERSION

READ_BYTES = 1 << 18  # at once, so that a file passes through the L2 cache and is never resident


def digest(data: Any) -> str:
    """Of text, or of anything with the buffer protocol."""
    return xxh3_128(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()


def file_digest(path: str | os.PathLike[str]) -> str:
    """Equal to the `digest` of its bytes."""
    state, piece = xxh3_128(), memoryview(bytearray(READ_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(piece):
            state.update(piece[:count])
    return state.hexdigest()


@cache
def build_digest() -> str:
    """Of opweld itself. It changes with any edit, even between two releases."""
    state = xxh3_128(VERSION.encode())
    for path in _sources(os.path.dirname(os.path.dirname(__file__))):
        with open(path, "rb", buffering=0) as file:
            state.update(file.readall())
    return state.hexdigest()


def _sources(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py"):
            yield os.path.join(folder, name)
        elif name.isidentifier() and name != "__pycache__":
            if os.path.isdir(inner := os.path.join(folder, name)):
                yield from _sources(inner)
