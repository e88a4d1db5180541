"""Guesses at sizes that are not known until run time.

A guess may choose among plans that are all correct, and nothing more. So an estimate is a `float`,
which is no `Dim`: the type checker refuses it as an extent, an address or a byte count. A size that
is known goes through `dims.static`, and a bound is proved by `dims.at_most`, assumed by
`shapes.may_fit`, or left as a `Dim` that is computed for each shape.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from opweld.tensor.dims import Atom, Dim, Sym, Symbol, atoms_of
from opweld.tensor.evaluation import resolve

TYPICAL_SIZE = 64  # of a symbol, unless that makes some tensor empty
LEAST_EXTENT = 2  # with an extent of 1, two strides would tie and hide the order of their axes
MOST_DOUBLINGS = 20  # enough for any window, and for strides that multiply to a million

_guesses: ContextVar[Mapping[Atom, int] | None] = ContextVar("guesses", default=None)


def estimate(dim: Dim) -> float:
    """A plausible magnitude of an extent or a stride. That of an unknown one is at least 1."""
    if isinstance(dim, int):
        return abs(dim)
    return max(abs(_guessed(dim, _guesses.get() or {})), 1)


@contextmanager
def guessing(extents: Iterable[Dim]) -> Iterator[None]:
    """Make the block's estimates with symbols that are large enough for all these extents.

    After a window of 256, an extent is `n - 255`, and the typical `n` would make it negative.
    """
    guesses: dict[Atom, int] = {}
    for extent in dict.fromkeys(extents):
        if isinstance(extent, Sym):
            guesses = _raised(guesses, extent)
    token = _guesses.set(guesses)
    try:
        yield
    finally:
        _guesses.reset(token)


def _raised(guesses: dict[Atom, int], extent: Sym) -> dict[Atom, int]:
    """The guesses, with the extent's symbols doubled as often as it needs, if that helps at all."""
    trial = guesses
    for _ in range(MOST_DOUBLINGS):
        if _guessed(extent, trial) >= min(LEAST_EXTENT, TYPICAL_SIZE):
            return trial
        symbols = {atom for atom in atoms_of(extent) if isinstance(atom, Symbol)}
        trial = trial | {symbol: 2 * _guessed(symbol, trial) for symbol in symbols}
    return guesses


def _guessed(dim: Sym, guesses: Mapping[Atom, int]) -> int:
    return resolve(dim, lambda atom: guesses.get(atom, TYPICAL_SIZE))
