"""Lists of keyed entries in scratch memory, and their stable sort by bottom-up merging."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

from opweld.jit.control import Var, block, loop, repeat, when
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, select, smaller
from opweld.tensor.dtypes import s64

ENTRY_WORDS = 2


class KeyedEntry(NamedTuple):
    key: Val
    number: Val  # of what it stands for

    @classmethod
    def load(cls, entries: Pointer, i: Int) -> Self:
        return cls(entries[ENTRY_WORDS * i], entries[ENTRY_WORDS * i + 1])

    def store(self, entries: Pointer, i: Int) -> None:
        entries[ENTRY_WORDS * i], entries[ENTRY_WORDS * i + 1] = self


Precedes: TypeAlias = Callable[[KeyedEntry, KeyedEntry], Val]


def by_key(a: KeyedEntry, b: KeyedEntry) -> Val:
    return a.key < b.key


def sorted_entries(entries: Pointer, size: Val, precedes: Precedes = by_key) -> Pointer:
    """The list must be followed by room for as many again. The result is in one of the two."""
    with block():
        run, current = Var(1), Var(0)  # `current` is where the list of sorted runs starts
        with repeat(lambda: run.value < size):
            other = ENTRY_WORDS * size - current.value
            with loop(0, size, 2 * run.value) as start:
                middle, stop = (smaller(start + n * run.value, size) for n in (1, 2))
                _merge(entries + current.value, entries + other, (start, middle, stop), precedes)
            run.value, current.value = 2 * run.value, other
        return entries + current.value


def _merge(src: Pointer, dst: Pointer, bounds: tuple[Val, Val, Val], precedes: Precedes) -> None:
    """Merge the runs on either side of the middle. On a tie the left one goes first."""
    start, middle, stop = bounds
    left, right = Var(start), Var(middle)
    with when(middle < stop), repeat(lambda: (left.value < middle) & (right.value < stop)):
        takes_right = precedes(KeyedEntry.load(src, right.value), KeyedEntry.load(src, left.value))
        step = takes_right.to(s64)
        first = left.value + ((right.value - left.value) & -step)  # a select would become a branch
        KeyedEntry.load(src, first).store(dst, left.value + right.value - middle)
        left.value += 1 - step
        right.value += step
    rest = select(left.value < middle, left.value, right.value)
    filled = left.value + right.value - middle
    with loop(filled, stop) as i:
        KeyedEntry.load(src, rest + i - filled).store(dst, i)
