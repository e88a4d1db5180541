"""The cache of specialised programs, for every front end.

A program may be specialised for some shapes, for the contents of an input, for packed constants or
for a thread count. The front end chooses the key and the limits; eviction is least recently used.
"""

import numbers
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from opweld.errors import require
from opweld.support.locks import new_lock

T = TypeVar("T")


@dataclass(kw_only=True)
class _CacheEntry(Generic[T]):
    value: T
    cost: int
    last_used: float


class ProgramCache(Generic[T]):
    """Holds entries whose costs add up to at most `capacity`, which may be set. 0 turns it off.

    The least recently used entry makes room for a new one, but only once it has been idle for
    `patience` seconds. Without that, a loop over more than fits would miss every time.

    With `nbytes`, the entries other than the latest also hold at most `most_idle_bytes`. They are
    measured on each use of the cache, since a program's workspaces grow as it runs.
    """

    def __init__(
        self,
        capacity: int,
        *,
        patience: float = 0,
        nbytes: Callable[[T], int] | None = None,
        most_idle_bytes: int = 0,
    ) -> None:
        self._capacity, self._patience, self._size = capacity, patience, 0
        self._nbytes, self._most_idle_bytes = nbytes, most_idle_bytes
        self._entries: OrderedDict[Hashable, _CacheEntry[T]] = OrderedDict()  # oldest first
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

    def values(self) -> list[T]:
        with self._lock:
            return [entry.value for entry in self._entries.values()]

    def clear(self) -> None:
        with self._lock:
            self._shrink(0, patience=0)

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_used = time.monotonic()
        if len(self._entries) > 1:  # a lone entry is already the latest, and needs no lock
            with self._lock:
                try:
                    self._entries.move_to_end(key)
                except KeyError:  # another thread has just evicted it
                    return None
                if self._nbytes:
                    self._limit_idle_bytes(self._nbytes)
        return entry.value

    def make_room(self, cost: int) -> bool:
        """Evict what may be evicted, and say whether an entry of that cost would now be kept."""
        with self._lock:
            return self._shrink(self._capacity - cost, self._patience)

    def put(self, key: Hashable, value: T, cost: int = 1) -> T:
        """Keep the value if there is room, and return it either way."""
        with self._lock:
            if key not in self._entries and self._shrink(self._capacity - cost, self._patience):
                self._entries[key] = _CacheEntry(value=value, cost=cost, last_used=time.monotonic())
                self._size += cost
                if self._nbytes:
                    self._limit_idle_bytes(self._nbytes)
        return value

    def _shrink(self, size: int, patience: float) -> bool:
        while 0 <= size < self._size:
            if time.monotonic() - next(iter(self._entries.values())).last_used < patience:
                break
            self._evict_oldest()
        return self._size <= size

    def _limit_idle_bytes(self, nbytes: Callable[[T], int]) -> None:
        *idle, _ = self._entries.values()
        held = [nbytes(entry.value) for entry in idle]
        while sum(held) > self._most_idle_bytes:
            del held[0]
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        _, entry = self._entries.popitem(last=False)
        self._size -= entry.cost
