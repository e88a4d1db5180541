"""One copy of each weight, for all the programs that are compiled from one model.

Sharing takes two steps. While a program is planned, it follows the layouts that earlier programs
chose (`kernels/weight_layouts.py`). Once a weight is packed, it is replaced by an earlier program's
array if all their bytes are equal. Only that comparison decides what is shared.

The pool holds everything weakly, so it forgets what no program uses.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np

from opweld.kernels.weight_layouts import WeightLayouts
from opweld.runtime.arrays import address_of
from opweld.support.locks import new_lock
from opweld.tensor.dtypes import Array

SAMPLES = 64  # elements, evenly spread, by which an array finds those that it may equal
COMPARED_BYTES = 1 << 18  # at once, since a comparison makes a temporary of that size


class HeldArrays:
    """The constants of earlier programs, by content. Each is a row of bytes."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._by_sample = defaultdict[Hashable, list[Array]](list)
        self.added: list[Array] = []  # by the program that is being compiled
        for array in arrays:
            self._by_sample[_sample(array)].append(array)

    @property
    def is_empty(self) -> bool:
        return not self._by_sample

    def find(self, array: Array, alignment: int = 1) -> Array | None:
        """One with the same bytes, at an address that is a multiple of `alignment`."""
        for held in self._by_sample.get(_sample(array), ()):
            if address_of(held) % alignment == 0 and _same_bytes(held, array):
                return held
        return None


class WeightPool:
    """Threads take turns to plan and to pack, so that each sees what the others have made."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._arrays = WeakValueDictionary[int, Array]()  # by identity, as are the layouts
        self._layouts = WeakValueDictionary[int, WeightLayouts]()

    @contextmanager
    def planning(self) -> Iterator[WeightLayouts]:
        """The layouts for one program. Later ones follow them for as long as they are alive."""
        with self._lock:
            yield (layouts := WeightLayouts(self._layouts.values()))
            self._layouts[id(layouts)] = layouts

    @contextmanager
    def packing(self) -> Iterator[HeldArrays]:
        """What earlier programs hold. Later ones also find what the block has `added`."""
        with self._lock:
            yield (held := HeldArrays(self._arrays.values()))
            self._arrays.update({id(array): array for array in held.added})

    def add(self, weights: Mapping[int, Array], layouts: WeightLayouts) -> None:
        """Those of a program that was not compiled here."""
        with self._lock:
            self._arrays.update({id(array): array for array in weights.values()})
            self._layouts[id(layouts)] = layouts


def _sample(array: Array) -> Hashable:
    return array.size, array[:: array.size // SAMPLES + 1].tobytes()


def _same_bytes(a: Array, b: Array) -> bool:
    pieces = (slice(start, start + COMPARED_BYTES) for start in range(0, a.size, COMPARED_BYTES))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)
