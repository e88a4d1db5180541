"""Rules about shapes, some of whose sizes are unknown.

A rule that cannot be decided while compiling becomes an `Assumption`, which the program checks
against the real sizes before it runs.
"""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest

from opweld.errors import InvalidError
from opweld.tensor.dims import Atom, Dim, Shape, Symbol, at_most, atoms_of, is_computed, terms_of
from opweld.tensor.evaluation import resolve, substitute

HIGHEST_RANK = 32  # half of NumPy's limit, since some ops split every axis in two
MOST_BYTES = 1 << 47  # all that a process can address; it keeps every offset far inside 64 bits


@dataclass(frozen=True)
class Assumption:
    """`left == right`, or `left <= right` if not `exact`."""

    left: Dim
    right: Dim
    exact: bool
    origin: str = field(default="", compare=False)
    pin: str = ""  # if it is a guess or a hope: the name by which an import is told better

    def holds(self, sizes: Mapping[Atom, int]) -> bool:
        left, right = (resolve(side, sizes.__getitem__) for side in (self.left, self.right))
        return left == right if self.exact else left <= right

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.exact else '<='} {self.right}"


_assumptions: ContextVar[list[Assumption] | None] = ContextVar("assumptions", default=None)


@contextmanager
def assuming(origin: object, passes_on: bool = True) -> Iterator[list[Assumption]]:
    """Collect what the block assumes. With `passes_on`, an enclosing collection receives it too."""
    found: list[Assumption] = []
    token = _assumptions.set(found)
    try:
        yield found
    finally:
        _assumptions.reset(token)
    found[:] = [replace(a, origin=a.origin or str(origin)) for a in found]
    if passes_on:
        _assume(found)


def _assume(assumptions: Iterable[Assumption]) -> None:
    if (found := _assumptions.get()) is not None:
        found.extend(assumptions)


def may_equal(a: Dim, b: Dim) -> bool:
    """False if the sizes surely differ. Otherwise they are assumed equal from here on."""
    if isinstance(gap := a - b, int):
        return gap == 0
    _assume([Assumption(a, b, exact=True)])
    return True


def may_fit(a: Dim, b: Dim) -> bool:
    """False if surely `a > b`. Otherwise `a <= b` is assumed from here on."""
    if isinstance(gap := b - a, int):
        return gap >= 0
    if not at_most(a, b):
        _assume([Assumption(a, b, exact=False)])
    return True


def may_match(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(may_equal, a, b))


def may_stretch(shape: Shape, to: Shape) -> bool:
    """Whether `shape` broadcasts to `to` without enlarging it."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a == 1 or may_equal(a, b) for a, b in pairs)


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule. Of sizes assumed equal, the simplest stands for all."""
    result: list[Dim] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        real = sorted((size for size in sizes if size != 1), key=_complexity) or [1]
        if not all(may_equal(size, real[0]) for size in real[1:]):
            raise InvalidError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        result.append(real[0])
    return tuple(reversed(result))


def _complexity(size: Dim) -> int:
    if isinstance(size, int):
        return 0
    return len(size.key) + 1000 * (not isinstance(size, Atom)) + 2000 * is_computed(size)


def show(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def brief(argument: object) -> str:
    """A caller's argument for a message, however long it is."""
    try:
        return reprlib.repr(argument)
    except ValueError:
        return "a number with thousands of digits"


def solved(assumptions: Iterable[Assumption]) -> dict[Atom, Dim]:
    """What the equalities make of some symbols, in terms of the others.

    A symbol is only replaced by something that cannot be negative, so `total == past + new`
    replaces the total. What follows a guess may hold only if that does, and is left alone.
    """
    found: dict[Atom, Dim] = {}
    for rule in takewhile(lambda rule: not (rule.pin and rule.exact), assumptions):
        if not rule.exact or is_computed(rule.left - rule.right):
            continue
        gap = substitute(rule.left - rule.right, found)
        for symbol in reversed([atom for atom in atoms_of(gap) if isinstance(atom, Symbol)]):
            sign = terms_of(gap).get((symbol,))
            value = symbol - gap * sign if sign in (1, -1) else symbol
            if symbol not in atoms_of(value) and at_most(0, value):
                found = {s: substitute(dim, {symbol: value}) for s, dim in found.items()}
                found[symbol] = value
                break
    return found
