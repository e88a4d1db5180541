"""A cache that needs no lock, and so suits the path that every run takes."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")
REMEMBERED_SHAPES = 64


class ByShape(dict[Hashable, T]):
    """What was worked out for recent shapes. When it is full it starts afresh."""

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= REMEMBERED_SHAPES:
            self.clear()
        self[key] = value
        return value
