"""What compiled partitions share: their programs, and programs with packed constants."""

import numbers
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from opweld.errors import require
from opweld.support.locks import new_lock

T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    value: T
    cost: int
    used: float


class Cache(Generic[T]):
    """Holds entries up to `capacity`, which may be set. 0 turns the cache off.

    The least recently used entry makes room for a new one, but only once it has been idle for
    `patience` seconds. Without that, a loop over more than fits would miss every time.
    """

    def __init__(self, capacity: int, patience: float = 0) -> None:
        self._capacity, self._patience, self._size = capacity, patience, 0
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()
        self._lock = new_lock()

    @property
    def size(self) -> int:
        """How much of the capacity is in use."""
        return self._size

    @property
    def capacity(self) -> int:
        return self._capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        valid = isinstance(capacity, numbers.Integral) and capacity >= 0
        require(valid, f"a cache's capacity must be a whole number from 0 up, not {capacity!r}")
        with self._lock:
            self._capacity = int(capacity)
            self._shrink(self._capacity, patience=0)

    def clear(self) -> None:
        with self._lock:
            self._shrink(0, patience=0)

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            entry.used = time.monotonic()
            return entry.value

    def make_room(self, cost: int) -> bool:
        """Whether an entry of that cost would now be kept."""
        with self._lock:
            return self._shrink(self._capacity - cost, self._patience)

    def put(self, key: Hashable, value: T, cost: int = 1) -> T:
        with self._lock:
            if key not in self._entries and self._shrink(self._capacity - cost, self._patience):
                self._entries[key] = _Entry(value, cost, time.monotonic())
                self._size += cost
        return value

    def _shrink(self, size: int, patience: float) -> bool:
        while 0 <= size < self._size:
            if time.monotonic() - next(iter(self._entries.values())).used < patience:
                break
            self._size -= self._entries.popitem(last=False)[1].cost
        return self._size <= size
